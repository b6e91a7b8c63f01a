from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("embed")
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@shared.output("INDEX")
@click.option("--layer", default="prob", help="pool5, fc6, fc7, or prob, which texts can search.")
@click.option("--batch-size", default=64, help="Images at a time.")
@click.option("--precision", default="auto", help="auto, fp32, bf16 or fp16.")
@click.option("--loader", default="auto", help="What decodes the pictures: auto, dali, nvjpeg or cpu.")
@shared.device
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Embed pictures into an INDEX.

    An INPUT is an image, a folder or a CORPUS.
    """
    result = ttn_fast.build_index(**arguments)
    shared.show(result, as_json, lines(result, Path(arguments["out"])))


def lines(result: dict[str, Any], index: Path) -> Iterator[str]:
    yield f"{index}: {result['rows']:,} images as {result['dimensions']:,} numbers each, from {result['layer']}."
    if result["skipped"]:
        yield f"Skipped as unreadable: {result['skipped']:,}; see {index / 'skipped.jsonl'}."
    if result["other_files"]:
        yield f"Passed over, as not pictures by their suffix: {result['other_files']:,} files."
