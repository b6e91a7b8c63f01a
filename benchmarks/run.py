"""Race every stage against its peers, and write the medians and every round as data. Run nothing else meanwhile.

    python benchmarks/run.py --pairs train.csv test.csv --articles articles.parquet --photographs photographs/

A stage whose data is not given is left out. Each stage's file in this folder opens with its method. The host's
is embed_host.py, timm's is train.py, and search.py has the cosine and approximate searches too.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

STAGES = (
    "train",
    "timm",
    "host",
    "embed",
    "backbones",
    "search",
    "cosine",
    "approximate",
    "topics",
    "ingest",
    "loss",
    "quality",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, nargs=2, metavar=("TRAIN", "TEST"), help="for the stages with pictures")
    parser.add_argument("--articles", type=Path, help="Parquet of title, subject and text, for topics and search")
    parser.add_argument("--photographs", type=Path, help="a folder of large JPEGs, for ingest")
    parser.add_argument("--vectors", type=Path, help="an index with the layers prob and fc7, which spares training one")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("peers.json"), help="a record of this machine is added to")
    return parser.parse_args()


def main() -> None:
    given = parse()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they can slow faiss and gensim
        os.environ.pop(name, None)

    # Not at the top: a process whose start is timed imports this file too.
    import limits

    from ttn_fast.errors import require
    from ttn_fast.utils.devices import choose_device
    from ttn_fast.utils.files import write_json

    require("bench", "The benchmarks", "faiss", "torchvision")
    device = choose_device(given.device)
    record = json.loads(given.out.read_bytes()) if given.out.exists() else {}
    if record.get("machine") != (machine := limits.machine(device)):
        if record:
            sys.exit(f"{given.out} is from another machine, or other versions. Remove it, or give another --out.")
        record = {"machine": machine, "limits": limits.measure(device), "races": {}}

    with TemporaryDirectory() as work:
        for stage, name, data, measure in _plan(given, device, Path(work)):
            if stage in given.only:
                print(f"\n{name}{'' if data else ': left out, for lack of its data'}", file=sys.stderr)
            if stage in given.only and data:
                (record if stage == "quality" else record["races"])[name] = measure()
                write_json(given.out, record)


def _plan(given: argparse.Namespace, device: Any, work: Path) -> list[tuple[str, str, object, Callable[[], Any]]]:
    """Each measurement's stage, name, data and function."""
    import backbones
    import embed
    import embed_host
    import ingest
    import quality
    import search
    import sigmoid_cross_entropy as loss
    import topics
    import train

    import ttn_fast

    @cache
    def targets(source: Path, text_only: bool = False) -> Path:
        ttn_fast.ingest(source, corpus := work / f"corpus-{text_only}", text_only=text_only)
        ttn_fast.fit_topics(corpus, out := work / f"targets-{text_only}", settings={"topics.count": 40})
        return out

    @cache
    def pictures() -> dict[str, Path]:
        if given.vectors:
            return search.stored_vectors(given.vectors)
        return search.picture_vectors(targets(pairs[0]), work, device)

    def cosine(count: int) -> dict[str, Any]:
        return search.compare(pictures()["fc7"], device, rounds, count, metric=search.COSINE)

    def backbone(name: str) -> dict[str, Any]:
        files = embed.corpus_files(targets(pairs[0]), backbones.FILES)
        return backbones.compare(backbones.MODELS[name], files, device, rounds)

    pairs, articles, rounds = given.pairs, given.articles, given.rounds
    return [
        ("train", "train", pairs, lambda: train.compare(targets(pairs[0]), device, rounds)),
        ("timm", "train, resnet18", pairs, lambda: train.compare_timm(targets(pairs[0]), device, rounds)),
        ("host", "host, files", pairs, lambda: embed_host.compare(targets(pairs[0]), device, rounds, "files")),
        ("host", "host, tars", pairs, lambda: embed_host.compare(targets(pairs[0]), device, rounds, "tars")),
        ("embed", "embed", pairs, lambda: embed.compare(targets(pairs[0]), device, rounds)),
        *(("backbones", f"embed, {name}", pairs, partial(backbone, name)) for name in backbones.MODELS),
        ("search", "search, 256", articles, lambda: search.compare(targets(articles, True), device, rounds, 256)),
        ("search", "search, 1", articles, lambda: search.compare(targets(articles, True), device, rounds, 1)),
        ("search", "search, pictures", pairs, lambda: search.compare(pictures()["prob"], device, rounds, 256)),
        ("cosine", "cosine, 256", pairs, lambda: cosine(256)),
        ("cosine", "cosine, 1", pairs, lambda: cosine(1)),
        ("approximate", "approximate", pairs, lambda: search.compare_approximate(pictures()["fc7"], rounds)),
        ("topics", "topics", articles, lambda: topics.compare(articles, rounds)),
        ("ingest", "ingest", given.photographs, lambda: ingest.compare(given.photographs, rounds)),
        ("loss", "loss", True, lambda: loss.compare(device, rounds, (65_536, 300))),
        ("loss", "loss, our allocator", True, lambda: loss.compare(device, rounds, (65_536, 300), our_allocator=True)),
        ("loss", "loss, small", True, lambda: loss.compare(device, rounds, (128, 40))),
        ("quality", "quality", pairs, lambda: quality.measure(*pairs, str(device))),
    ]


if __name__ == "__main__":
    main()
