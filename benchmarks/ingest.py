"""Photographs a second, from large JPEGs to 256×256 ones: `ttn ingest` against Pillow in a process pool.

    python benchmarks/ingest.py PHOTOGRAPHS [--out benchmarks/results/ingest.json]

The folder's JPEGs of a megapixel or more are linked under new names until there are `--count`, and every name is
decoded. The contenders take turns, each in a new process whose start and imports count.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

SIZE = (256, 256)


def ours(table: Path, out: Path, cores: int) -> None:
    import ttn_fast

    if dropped := ttn_fast.ingest(table, out / "corpus")["dropped"]:
        sys.exit(f"Ingest dropped {dropped}.")


def shrink(out: Path, draft: bool, path: Path) -> None:
    with Image.open(path) as image:
        if draft:
            image.draft("RGB", SIZE)
        image.resize(SIZE, Image.Resampling.BICUBIC).convert("RGB").save(out / path.name, quality=90)


def stock(table: Path, out: Path, cores: int, draft: bool) -> None:
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.map(partial(shrink, out, draft), sorted(table.parent.glob("*.jpg")), chunksize=8)


def in_new_process(job: Callable[[], object]) -> float:
    process, started = multiprocessing.get_context("spawn").Process(target=job), time.perf_counter()
    process.start()
    process.join()
    if process.exitcode:
        sys.exit("A contender failed.")
    return time.perf_counter() - started


def main() -> None:
    import torch

    from ttn_fast.devices import describe_device
    from ttn_fast.threads import thread_count

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", type=Path, help="a folder of JPEGs")
    parser.add_argument("--count", type=int, default=1200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="write the result here too")
    arguments = parser.parse_args()

    megapixels, progressive = {}, 0
    for path in sorted(arguments.photographs.glob("*.jpg")):
        with Image.open(path) as image:
            if image.width * image.height >= 1e6:
                megapixels[path.absolute()] = image.width * image.height / 1e6
                progressive += "progressive" in image.info
    if not megapixels:
        sys.exit(f"{arguments.photographs} has no .jpg of a megapixel or more.")

    contenders = {
        "ttn-fast": ours,
        "Pillow": partial(stock, draft=False),
        "Pillow with draft": partial(stock, draft=True),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with TemporaryDirectory() as work:
        with (table := Path(work, "table.jsonl")).open("w") as rows:
            for number, path in zip(range(arguments.count), itertools.cycle(megapixels)):
                Path(work, f"{number}.jpg").symlink_to(path)
                print(json.dumps({"text": f"Photograph {number}", "image": f"{number}.jpg"}), file=rows)
        for _, (name, contender) in itertools.product(range(arguments.rounds), contenders.items()):
            with TemporaryDirectory() as out:
                seconds = in_new_process(partial(contender, table, Path(out), thread_count()))
            rates[name].append(round(arguments.count / seconds, 1))
            print(f"{name}: {seconds:.1f} s", file=sys.stderr)

    our_rate, *stock_rates = map(statistics.median, rates.values())
    record = {
        "ratio": round(our_rate / stock_rates[0], 2),
        "ratio_to_draft": round(our_rate / stock_rates[1], 2),
        "results": {
            name: {"images_per_second": statistics.median(each), "rounds": each} for name, each in rates.items()
        },
        "hardware": describe_device(torch.device("cpu")),
        "cores": thread_count(),
        "images": arguments.count,
        "distinct_photographs": len(megapixels),
        "progressive": progressive,
        "mean_megapixels": round(statistics.mean(megapixels.values()), 1),
        "versions": {"pillow": metadata.version("pillow")},
    }
    print(text := json.dumps(record, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
