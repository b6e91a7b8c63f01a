from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("profile")
@click.argument("targets")
@shared.output("DIR", default="ttn-profile")
@click.option("--seconds", default=60.0, help="About how long to take. A slow step needs longer.")
@shared.recipe
@shared.device
@shared.seed
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Find what limits training here, and the flags to use."""
    from ttn_fast.profile.table import lines

    result = ttn_fast.profile_training(**arguments)
    files = f"{arguments['out']} has profile.txt, profile.json, profile.png, and trace.json for Perfetto."
    shared.show(result, as_json, [*lines(result), files])
