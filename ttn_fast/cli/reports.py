"""The commands that describe a run or this machine."""

import sys
from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.command("report")
@click.argument("folder", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="By default, DIR/report.html, or comparison.html for several.")
@click.option("--overwrite", is_flag=True, help="Replace a file that is not a report.")
@click.option("--text", "texts", multiple=True, help="A text query to show. Repeatable.")
@click.option("--sample", default=2000, help="How many pictures the figures choose among.")
@shared.device
@shared.seed
@shared.usual
def report(as_json: bool, **arguments: Any) -> None:
    """Say whether training worked, or compare runs, in one HTML file.

    DIR is what `ttn run` wrote, a MODEL, or an INDEX, whose pictures it then shows. Several are compared.
    """
    result = ttn_fast.write_report(**arguments)
    shared.show(result, as_json, report_lines(result))


def report_lines(result: dict[str, Any]) -> Iterator[str]:
    yield result["verdict"]
    if "runs" in result:
        yield from result["caveats"]
    chosen_from = f", drawn from {result['sample']:,} of {result['images']:,} images" if result.get("images") else ""
    yield f"{result['report']}: {result['bytes'] / 1e6:.1f} MB{chosen_from}."
    yield from (f"Not shown: {figure}. {why}" for figure, why in result.get("not_shown", {}).items())


@click.command("profile")
@click.argument("targets")
@shared.output("DIR", default="ttn-profile")
@click.option("--seconds", default=60.0, help="About how long to take. A slow step needs longer.")
@shared.recipe
@shared.device
@shared.seed
@shared.usual
def profile(as_json: bool, **arguments: Any) -> None:
    """Find what limits training here, and the flags to use."""
    from ttn_fast.apps.profile import table

    result = ttn_fast.profile_training(**arguments)
    files = f"{arguments['out']} has profile.txt, profile.json, profile.png, and trace.json for Perfetto."
    shared.show(result, as_json, [*table.lines(result), files])


@click.command("doctor")
@shared.device
@shared.usual
def doctor(as_json: bool, device: str) -> None:
    """Show what is installed and used, and check it."""
    result = ttn_fast.doctor(device=device)
    shared.show(result, as_json, doctor_lines(result))
    sys.exit(0 if result["ok"] else 1)


def doctor_lines(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"{name:<13}{version or 'not installed'}" for name, version in result["versions"].items())
    yield ""
    for name, check in result["checks"].items():
        yield f"{name:<13}{'ok' if check['ok'] else 'FAILED':<8}{check['detail']}"
    if result["missing"]:
        yield "\nNot installed, and of use only with a GPU:"
        yield from (f"{name:<13}{advice}" for name, advice in result["missing"].items())
