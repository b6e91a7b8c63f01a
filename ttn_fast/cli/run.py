import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import embed, shared, topics, train


@click.command("run")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@shared.output("DIR")
@shared.source
@shared.download
@shared.recipe
@shared.device
@shared.seed
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Ingest, fit topics, train and embed.

    A SOURCE is a table of captions, a saved website, or anything else in `ttn ingest --help`. DIR gets corpus,
    targets, model and index. A stage that is up to date is skipped, and training resumes.
    """
    result = ttn_fast.run(**arguments)
    shared.show(result, as_json, lines(result, Path(arguments["out"])))


def lines(result: dict[str, Any], out: Path) -> Iterator[str]:
    from ttn_fast.corpus.ingest import describe

    yield from topics.lines(result["topics"])
    yield from train.lines(result["train"])
    yield from embed.lines(result["embed"], out / "index")
    if result["ingest"]["dropped"]:  # it was said long ago, and has scrolled away
        yield describe(result["ingest"], out / "corpus")
    example = " ".join(result["topics"]["topics"][0][:2])
    index = shlex.quote(str(out / "index"))
    yield f"Try: ttn search {index} --text {shlex.quote(example)}\n or: ttn serve {index}"
