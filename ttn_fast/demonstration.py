"""`ttn demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.files import PathLike
from ttn_fast.pipeline import run
from ttn_fast.progress import say
from ttn_fast.retrieve.search import search
from ttn_fast.synthetic import SUBJECTS, draw_corpus

_ARTICLES = 300
_SETTINGS = {"topics.count": len(SUBJECTS), "train.steps": 100, "train.batch_size": 32, "train.warmup": 10}
_QUERIES = ["boats sailing into the harbour", "snow on a summit", "a planet with rings"]


def demo(out: PathLike = "ttn-demo", *, device: str = "auto", seed: int = 0, overwrite: bool = False) -> dict[str, Any]:
    """The whole flow, offline, on a synthetic corpus that it draws itself."""
    say(f"The demo's corpus is synthetic: {_ARTICLES} drawn pictures with made-up articles.")
    source = Path(out, "synthetic")
    if not source.exists():
        if Path(out).is_file() or (Path(out).is_dir() and any(Path(out).glob("[!.]*")) and not overwrite):
            raise InputError(f"{out} holds something else. Choose another --out, or add --overwrite.")
        Path(out).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=out) as scratch:
            draw_corpus(Path(scratch, source.name), _ARTICLES).parent.rename(source)
    results = run(
        source / "articles.jsonl",
        out,
        recipe="small",
        settings=_SETTINGS,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    searches = {query: search(Path(out, "index"), text=query, k=4)["results"] for query in _QUERIES}
    return {"synthetic": True, **results, "searches": searches}
