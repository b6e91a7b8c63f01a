"""`ttn embed` and search at scale. Each measurement adds its part to the record.

    python benchmarks/embed_scale.py memory MODEL PHOTOGRAPHS --work DIR [--out benchmarks/results/embed_scale.json]
    python benchmarks/embed_scale.py resume MODEL PHOTOGRAPHS --work DIR
    python benchmarks/embed_scale.py serve  MODEL PHOTOGRAPHS --work DIR

memory  The peak of embedding 5,000 and 50,000 distinct crops. A small MODEL shows growth best.
resume  The 50,000 again, killed when half are done. Is every file of the index the same?
serve   Text queries over HTTP to `ttn serve` on 4.2M rows: the photographs' own vectors, each copy with its own noise.
"""

import argparse
import filecmp
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import pyarrow.parquet as pq
from PIL import Image
from scale import measure

import ttn_fast
from ttn_fast.index.build import Options
from ttn_fast.index.format import INPUTS, CollectionWriter, Vectors
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text.text_model import TextModel
from ttn_fast.utils.parallel import thread_count

TTN = [sys.executable, "-m", "ttn_fast"]
FEW, MANY, ROWS, QUERIES, CHECKED = 5_000, 50_000, 4_200_000, 200, 10
PHOTOGRAPHS = 1_000


def crops(photographs: list[Path], count: int, work: Path) -> Path:
    """One flat folder, which is the hardest to list in flat memory."""
    if not (folder := work / f"crops-{count}").exists():
        (partial := work / "partial").mkdir(exist_ok=True)
        for first, path in enumerate(photographs):
            with Image.open(path) as opened:
                photograph = opened.convert("RGB")
            x, y, numbers = photograph.width // 8, photograph.height // 8, range(first, count, len(photographs))
            for number, corner in zip(numbers, random.Random(first).sample(range(x * y), len(numbers)), strict=True):
                top, left = divmod(corner, x)
                photograph.crop((left, top, left + 7 * x, top + 7 * y)).save(partial / f"{number}.jpg", quality=85)
        partial.rename(folder)
    return folder


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def stored(index: Path) -> Vectors:
    return Vectors(index.iterdir(), "images", "prob")


def memory(model: Path, photographs: list[Path], work: Path) -> dict[str, Any]:
    measure(fresh(work / "warm-up"), "embed", model, photographs[0])  # Numba compiles once
    sizes = []
    for count in FEW, MANY:
        cost, result = measure(index := fresh(work / f"index-{count}"), "embed", model, crops(photographs, count, work))
        distinct = len(np.unique(np.concatenate(stored(index).shards), axis=0))
        sizes.append({"rows": result["rows"], "distinct_vectors": distinct, "peak_resident_mb": cost["resident_mb"]})
    return {"sizes": sizes, "ratio": round(sizes[1]["peak_resident_mb"] / sizes[0]["peak_resident_mb"], 3)}


def resume(model: Path, photographs: list[Path], work: Path) -> dict[str, Any]:
    unbroken, index = work / f"index-{MANY}", fresh(work / "resumed")
    command = [*TTN, "embed", str(model), str(folder := crops(photographs, MANY, work)), "--out", str(index)]
    ttn_fast.build_index(model, folder, unbroken)  # `memory` may have left it

    def done() -> int:
        return sum(pq.read_metadata(table).num_rows for table in index.glob(f".ttn-embed/parts-*/*/{INPUTS}"))

    with subprocess.Popen(command) as process:
        while process.poll() is None and done() < MANY // 2:
            time.sleep(1)
        process.kill()
    if process.returncode != -signal.SIGKILL:
        sys.exit("ttn embed ended before it could be killed.")
    kept = done()
    messages = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    names = sorted({file.name for folder in (index, unbroken) for file in folder.iterdir()})
    same, _, _ = filecmp.cmpfiles(index, unbroken, names, shallow=False)
    return {
        "rows_kept_at_the_kill": kept,
        "only_the_rest_was_embedded": f"Embedding {MANY - kept:,} pictures" in messages,
        "every_file_is_identical": same == names,
    }


def large_index(model: Path, photographs: list[Path], work: Path) -> Path:
    plan = Plan(Options().settings, {"model": Artefact.open(model, "model").fingerprint}, {"model": model})
    with open_output(index := work / "large", "index", True, []) as output:
        if output.up_to_date(plan):
            return index
        real, noise = ttn_fast.load(model).embed_images(photographs), np.random.default_rng(0)
        with CollectionWriter(output.staging, "images", ["prob"]) as images:
            for copy in range(ROWS // len(real)):
                vectors = real * noise.lognormal(0, 0.3, real.shape).astype(np.float32)
                rows = ({"name": f"{copy}/{path.name}"} for path in photographs)
                images.add(rows, {"prob": vectors / vectors.sum(1, keepdims=True)})
        output.publish(plan, {"rows": images.rows, "articles": 0})
    return index


def plain_search(query: np.ndarray, vectors: Vectors) -> np.ndarray:
    """The ten least distances, by NumPy in float64."""
    p = query.astype(float)
    distances = [p @ np.log(p) - np.log(np.maximum(shard, 1e-12), dtype=float) @ p for shard in vectors.shards]
    return np.sort(np.partition(np.concatenate(distances), 10)[:10])


def serve(model: Path, photographs: list[Path], work: Path) -> dict[str, Any]:
    index, draw = large_index(model, photographs, work), random.Random(0)
    text_model = TextModel.of(Artefact.open(model, "model"))
    vectors = stored(index)
    topics = vectors.shards[0].shape[1]
    texts = [" ".join(draw.sample(text_model.topic_words(n % topics, 50), 2)) for n in range(QUERIES)]
    started = time.perf_counter()
    with subprocess.Popen([*TTN, "serve", str(index), "--port=0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            url, start_up = json.loads(server.stdout.readline())["url"], time.perf_counter() - started
            milliseconds, answers = [], []
            with httpx.Client(base_url=url, trust_env=False) as client:
                for text in texts:
                    started = time.perf_counter()
                    answers.append(client.get("api/search", params={"text": text}).raise_for_status().json())
                    milliseconds.append(1000 * (time.perf_counter() - started))
            held = psutil.Process(server.pid).memory_info()
        finally:
            server.terminate()
    errors = [
        np.abs(plain_search(query, vectors) - [hit["distance"] for hit in answer["results"]]).max()
        for query, answer in zip(text_model.embed_queries(texts[:CHECKED]), answers, strict=False)
    ]
    return {
        "rows": len(vectors),
        "topics": topics,
        "queries": QUERIES,
        "k": 10,
        "milliseconds": {f"p{share}": round(np.percentile(milliseconds, share), 1) for share in (50, 95, 100)},
        "largest_error_against_numpy": float(f"{max(errors):.1e}"),
        "start_up_seconds": round(start_up, 1),
        "resident_mb": round(held.rss / 1e6),
        "of_which_mapped_mb": round(held.shared / 1e6),
    }


def main() -> None:
    import torch

    from ttn_fast.utils.devices import describe_device

    measurements = {each.__name__: each for each in (memory, resume, serve)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=measurements)
    parser.add_argument("model", type=Path)
    parser.add_argument("photographs", type=Path, help=f"a folder of JPEGs, of which {PHOTOGRAPHS:,} are used")
    parser.add_argument("--work", type=Path, required=True, help="keeps the crops and indexes, about 3 GB")
    parser.add_argument("--out", type=Path, help="add the result to this record")
    arguments = parser.parse_args()

    arguments.work.mkdir(parents=True, exist_ok=True)
    photographs = sorted(arguments.photographs.resolve().glob("*.jpg"))[:PHOTOGRAPHS]
    result = measurements[arguments.what](arguments.model, photographs, arguments.work)
    settings = Artefact.open(arguments.model, "model").settings
    result["model"] = {name: settings[f"model.{name}"] for name in ("backbone", "channels", "hidden", "crop_size")}
    result |= {"hardware": describe_device(torch.device("cpu")), "cores": thread_count()}
    print(json.dumps(result, indent=1))
    if out := arguments.out:
        record = json.loads(out.read_text()) if out.exists() else {}
        out.write_text(json.dumps(record | {arguments.what: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
