"""What reading a source costs on one core, without its pictures: the basis for projecting a whole Wikipedia.

    python benchmarks/readers.py SOURCE... [--out benchmarks/results/readers.json]

`listing` is what every process does for the whole source, such as unpacking a dump. `parsing` is shared among cores.
Both are seconds of processor time, the median of five rounds.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from ttn_fast.sources import open_source
from ttn_fast.sources.base import Article, ReadOptions


def one_round(path: Path) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        started = time.process_time()
        source = open_source(path, ReadOptions(text_only=True), Path(scratch))
        pieces, listed = list(source.pieces), time.process_time()
        articles = [item for piece in pieces for item in (source.read or list)(piece) if isinstance(item, Article)]
        parsed = time.process_time()
    return {
        "listing": listed - started,
        "parsing": parsed - listed,
        "articles": len(articles),
        "text_mb": sum(len(article.text.encode()) for article in articles) / 1e6,
    }


def main() -> None:
    import torch

    from ttn_fast.utils.devices import describe_device

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", type=Path, nargs="+", help="files small enough to hold in memory")
    parser.add_argument("--out", type=Path, help="write the result here too")
    arguments = parser.parse_args()

    results = {}
    for path in arguments.sources:
        rounds = [one_round(path) for _ in range(5)]
        results[path.name] = {key: round(statistics.median(each[key] for each in rounds), 3) for key in rounds[0]}
    print(text := json.dumps({"results": results, "hardware": describe_device(torch.device("cpu"))}, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
