from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("annotate")
@click.argument("model")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@shared.device
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Show an image's topics and likeliest words."""
    result = ttn_fast.annotate(**arguments)
    shared.show(result, as_json, lines(result))


def lines(result: dict[str, Any]) -> Iterator[str]:
    style = "4.0%" if result["measure"] == "kl" else "+.2f"  # only LDA's weights are shares
    for image in result["images"]:
        yield f"{image['name']}: {' '.join(image['words'])}"
        for topic in image["topics"]:
            yield f"  {topic['weight']:{style}}  topic {topic['topic']:>2}  {' '.join(topic['words'])}"
