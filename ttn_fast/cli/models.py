"""The commands that convert a model."""

from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("export")
@click.argument("model")
@click.option(
    "--format", type=click.Choice(["onnx", "torch"]), default="onnx", help="onnx is one file, and torch a folder."
)
@click.option("--out", metavar="PATH", required=True, help="The file or folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace what is in --out.")
@shared.usual
def export(as_json: bool, **arguments: Any) -> None:
    """Write the network for use without ttn-fast."""
    result = ttn_fast.export_model(**arguments)
    shared.show(result, as_json, export_lines(result))


def export_lines(result: dict[str, Any]) -> Iterator[str]:
    outputs = ", ".join(f"{name} ({width:,})" for name, width in result["outputs"].items())
    yield f"{result['path']}: from pixels to {outputs}."
    yield result["preprocessing"]
    if result["format"] == "torch":
        yield f"Load it with torch.hub.load({result['path']!r}, 'model', source='local'). Its preprocess does that."


@click.command("import")
@click.argument("file", metavar="FILE.caffemodel")
@shared.output("MODEL")
@shared.usual
def import_(as_json: bool, **arguments: Any) -> None:
    """Make a MODEL of a CaffeNet that Caffe trained.

    It embeds images and searches by them. It has no text side.
    """
    result = ttn_fast.import_model(**arguments)
    shared.show(result, as_json, import_lines(result, arguments["out"]))


def import_lines(result: dict[str, Any], out: str) -> Iterator[str]:
    yield f"{out}: a CaffeNet with {result['parameters']:,} parameters and {result['outputs']:,} outputs."
    yield from (f"Its {theirs} is {ours} here." for ours, theirs in result["layers"].items() if ours != theirs)
    yield "It embeds images and searches by them. It has no text side."
