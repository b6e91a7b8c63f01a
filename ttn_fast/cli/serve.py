from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("serve")
@click.argument("index")
@click.option("--port", default=8000, help="0 takes any free one.")
@click.option("--host", default="127.0.0.1", help="The address to listen on. 0.0.0.0 lets other machines in.")
@click.option("--allow-host", "allow_hosts", metavar="NAME", multiple=True, help="A name to answer to. Repeatable.")
@shared.device
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Search an INDEX from a web page, or through a JSON API."""

    def announce(started: dict[str, Any]) -> None:
        shared.show(started, as_json, [f"Search {started['images']:,} images at {started['url']} (Ctrl-C stops)."])

    ttn_fast.serve_index(**arguments, on_ready=announce)
