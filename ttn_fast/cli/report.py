from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("report")
@click.argument("folder", metavar="DIR")
@click.option("--out", metavar="FILE", help="By default, DIR/report.html.")
@click.option("--overwrite", is_flag=True, help="Replace a file that is not a report.")
@click.option("--text", "texts", multiple=True, help="A text query to show. Repeatable.")
@click.option("--sample", default=2000, help="How many pictures the figures choose among.")
@shared.device
@shared.seed
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Draw a run's figures in one HTML file.

    DIR is what `ttn run` wrote, a MODEL, or an INDEX, whose pictures it then shows.
    """
    result = ttn_fast.write_report(**arguments)
    shared.show(result, as_json, lines(result))


def lines(result: dict[str, Any]) -> Iterator[str]:
    chosen_from = f", drawn from {result['sample']:,} of {result['images']:,} images" if result["images"] else ""
    yield f"{result['report']}: {result['bytes'] / 1e6:.1f} MB{chosen_from}."
    yield from (f"Not shown: {figure}. {why}" for figure, why in result["not_shown"].items())
