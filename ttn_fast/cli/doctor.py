import sys
from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("doctor")
@shared.device
@shared.usual
def command(as_json: bool, device: str) -> None:
    """Show what is installed and used, and check it."""
    result = ttn_fast.doctor(device=device)
    shared.show(result, as_json, lines(result))
    sys.exit(0 if result["ok"] else 1)


def lines(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"{name:<13}{version or 'not installed'}" for name, version in result["versions"].items())
    yield ""
    for name, check in result["checks"].items():
        yield f"{name:<13}{'ok' if check['ok'] else 'FAILED':<8}{check['detail']}"
    if result["missing"]:
        yield "\nNot installed, and of use only with a GPU:"
        yield from (f"{name:<13}{advice}" for name, advice in result["missing"].items())
