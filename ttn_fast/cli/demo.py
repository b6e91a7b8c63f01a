from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import run, search, shared


@click.command("demo")
@shared.output("DIR", default="ttn-demo")
@shared.device
@shared.seed
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Run the whole flow offline, on a synthetic corpus."""
    result = ttn_fast.demo(**arguments)
    shared.show(result, as_json, lines(result, Path(arguments["out"])))


def lines(result: dict[str, Any], out: Path) -> Iterator[str]:
    *report, next_step = run.lines(result, out)
    yield from report
    for query, results in result["searches"].items():
        yield f'\n"{query}" finds:'
        yield from search.lines(results)
    yield f"\nThese pictures are synthetic, and lie in {out / 'synthetic'}."
    yield next_step
