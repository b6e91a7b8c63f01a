"""Time and peak memory of `ttn ingest` and `ttn topics`, at one size and at ten times that.

    python benchmarks/scale.py TABLE.parquet PHOTOGRAPHS [--out benchmarks/results/scale.json]

The table has `subject` and `text`, and its length is the first size. Each source is a MediaWiki dump with a folder of
five images to four articles. No two are alike: an article is paragraphs drawn from its subject, and an image a crop.
Memory is summed over a command's processes 20 times a second. `heap` leaves out mapped files, which the system can
evict.
"""

import argparse
import json
import random
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
import psutil
import pyarrow.parquet as pq
from PIL import Image

from ttn_fast.utils.parallel import thread_count

FACTOR = 10
TOPICS = ["--set", "topics.count=40", "--set", "topics.passes=5"]
PAGE = "<page><title>Article {}</title><ns>0</ns><revision><text>{}</text></revision></page>\n"


def write_source(folder: Path, table: list[dict[str, str]], photographs: list[Path], times: int) -> None:
    draw, paragraphs, lengths = random.Random(times), defaultdict(list), []
    for row in table:
        own = [line for line in row["text"].splitlines() if line.strip()]
        paragraphs[row["subject"]] += own
        lengths.append(max(len(own), 5))
    articles = len(table) * times
    images = articles * 5 // 4
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for first, path in enumerate(photographs):
        with Image.open(path) as opened:
            photograph = opened.convert("RGB")
        x, y = photograph.width // 8, photograph.height // 8
        numbers = range(first, images, len(photographs))
        for number, corner in zip(numbers, draw.sample(range(x * y), len(numbers)), strict=True):
            top, left = divmod(corner, x)
            photograph.crop((left, top, left + 7 * x, top + 7 * y)).save(folder / f"images/{number}.jpg", quality=85)
    with (folder / "partial.xml").open("w", encoding="utf-8") as dump:
        dump.write("<mediawiki>\n")
        for number, row in enumerate(table * times):
            lines = draw.choices(paragraphs[row["subject"]], k=lengths[number % len(table)])
            lines += [f"[[File:{image}.jpg|thumb]]" for image in range(number, images, articles)]
            dump.write(PAGE.format(number, escape("\n".join(lines))))
        dump.write("</mediawiki>\n")
    (folder / "partial.xml").rename(folder / "dump.xml")


def measure(out: Path, *arguments: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a command cost, and its result."""
    with (log := out.with_suffix(".json")).open("w") as result:
        command = [sys.executable, "-m", "ttn_fast", *map(str, arguments), "--out", str(out), "--json"]
        started, process = time.perf_counter(), psutil.Popen(command, stdout=result)
        resident = heap = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                tree = [each.memory_info() for each in (process, *process.children(recursive=True))]
                resident = max(resident, sum(each.rss for each in tree))
                heap = max(heap, sum(each.rss - each.shared for each in tree))
            time.sleep(0.05)
        seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"ttn {arguments[0]} failed.")
    disk = sum(file.stat().st_size for file in out.iterdir())
    cost = {"seconds": seconds, "resident_mb": resident / 1e6, "heap_mb": heap / 1e6, "output_mb": disk / 1e6}
    return {name: round(value, 1) for name, value in cost.items()}, json.loads(log.read_text())


def at_size(source: Path) -> dict[str, Any]:
    with TemporaryDirectory(dir=source) as work:
        corpus = Path(work, "corpus")
        ingest, counts = measure(corpus, "ingest", source / "dump.xml", "--images", source / "images")
        topics, model = measure(Path(work, "targets"), "topics", corpus, *TOPICS)
        places = np.unique(np.load(corpus / "offsets.npy")[["shard", "start", "length"]])
        batches = pq.ParquetFile(corpus / "articles.parquet").iter_batches(256, columns=["text"])
        texts = {hash(text) for batch in batches for text in batch["text"].to_pylist()}
    return {
        "articles": counts["articles"],
        "distinct_texts": len(texts),
        "images": counts["images"],
        "distinct_images": len(places),
        "dump_mb": round((source / "dump.xml").stat().st_size / 1e6, 1),
        "packed_images_mb": round(places["length"].sum() / 1e6, 1),
        "vocabulary": model["vocabulary"],
        "ingest": ingest,
        "topics": topics,
    }


def main() -> None:
    import torch

    from ttn_fast.utils.devices import describe_device

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table of subject and text")
    parser.add_argument("photographs", type=Path, help="a folder of JPEGs")
    parser.add_argument("--sources", type=Path, help="keep the sources here, for another run")
    parser.add_argument("--out", type=Path, help="write the result here too")
    arguments = parser.parse_args()

    table = pq.read_table(arguments.table, columns=["subject", "text"]).to_pylist()
    photographs = sorted(arguments.photographs.glob("*.jpg"))
    with TemporaryDirectory() as scratch:
        sources = arguments.sources or Path(scratch)
        sizes = {"warm-up": (table[:100], 1), "small": (table, 1), "large": (table, FACTOR)}  # Numba compiles once
        for name, (rows, times) in sizes.items():
            if not (sources / name / "dump.xml").exists():
                write_source(sources / name, rows, photographs, times)
        _, small, large = (at_size(sources / name) for name in sizes)

    record = {
        "growth": {
            stage: {
                "times_the_seconds": round(large[stage]["seconds"] / small[stage]["seconds"], 2),
                "more_resident_mb": round(large[stage]["resident_mb"] - small[stage]["resident_mb"], 1),
                "more_heap_mb": round(large[stage]["heap_mb"] - small[stage]["heap_mb"], 1),
            }
            for stage in ("ingest", "topics")
        },
        "small": small,
        "large": large,
        "hardware": describe_device(torch.device("cpu")),
        "cores": thread_count(),
    }
    print(text := json.dumps(record, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
