from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("import")
@click.argument("file", metavar="FILE.caffemodel")
@shared.output("MODEL")
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Make a MODEL of a CaffeNet that Caffe trained.

    It embeds images and searches by them. It has no text side.
    """
    result = ttn_fast.import_model(**arguments)
    shared.show(result, as_json, lines(result, arguments["out"]))


def lines(result: dict[str, Any], out: str) -> Iterator[str]:
    yield f"{out}: a CaffeNet with {result['parameters']:,} parameters and {result['outputs']:,} outputs."
    yield from (f"Its {theirs} is {ours} here." for ours, theirs in result["layers"].items() if ours != theirs)
    yield "It embeds images and searches by them. It has no text side."
