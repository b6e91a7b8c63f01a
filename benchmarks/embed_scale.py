"""`ttn embed` at scale. Each measurement adds its part to the record.

    python benchmarks/embed_scale.py memory MODEL PHOTOGRAPHS --work DIR [--out benchmarks/results/embed_scale.json]
    python benchmarks/embed_scale.py resume MODEL PHOTOGRAPHS --work DIR

memory  The peak of embedding 5,000 and 50,000 distinct crops. A small MODEL shows growth best.
resume  The 50,000 again, killed when half are done. Is every file of the index the same?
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

import numpy as np
import pyarrow.parquet as pq
from PIL import Image
from scale import measure

import ttn_fast
from ttn_fast.index.format import INPUTS, Vectors
from ttn_fast.storage.artefact import Artefact
from ttn_fast.utils.parallel import thread_count

TTN = [sys.executable, "-m", "ttn_fast"]
FEW, MANY = 5_000, 50_000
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


def main() -> None:
    import torch

    from ttn_fast.utils.devices import describe_device

    measurements = {each.__name__: each for each in (memory, resume)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=measurements)
    parser.add_argument("model", type=Path)
    parser.add_argument("photographs", type=Path, help=f"a folder of JPEGs, of which {PHOTOGRAPHS:,} are used")
    parser.add_argument("--work", type=Path, required=True, help="keeps the crops and indexes")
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
