from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared
from ttn_fast.threads import is_follower


@click.command("train")
@click.argument("targets")
@shared.output("MODEL")
@shared.recipe
@shared.device
@shared.seed
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Train the network. The same command resumes."""
    result = ttn_fast.train_model(**arguments)
    if not is_follower():
        shared.show(result, as_json, lines(result))


def lines(result: dict[str, Any]) -> Iterator[str]:
    figures = {"loss": "loss {:.3f}", "held_out_loss": "held-out loss {:.3f}", "images_per_second": "{:,.0f} images/s"}
    known = [form.format(result[key]) for key, form in figures.items() if result[key] is not None]
    yield f"Trained for {result['steps']:,} steps: {', '.join(known)}."
