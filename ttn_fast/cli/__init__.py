"""The `ttn` command. Each file parses one command, calls its library function and prints. Nothing heavy loads here."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from ttn_fast.cli import (
    annotate,
    demo,
    doctor,
    embed,
    evaluate,
    export,
    importing,
    ingest,
    profile,
    report,
    run,
    search,
    serve,
    topics,
    train,
)
from ttn_fast.errors import InputError, TrainingError
from ttn_fast.progress import say


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In order of use."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            say("\nStopped. What was finished is kept, and the same command goes on from there.")
            ctx.exit(1)


@click.group(
    cls=_Commands,
    commands=[
        module.command
        for module in (
            demo,
            run,
            ingest,
            topics,
            train,
            embed,
            search,
            serve,
            annotate,
            evaluate,
            report,
            profile,
            export,
            importing,
            doctor,
        )
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(package_name="ttn-fast")
def ttn() -> None:
    """Learn visual features from illustrated articles, then search pictures with words.

    \b
    SOURCE -ingest-> CORPUS -topics-> TARGETS -train-> MODEL -embed-> INDEX -search-> results
    """


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        ttn(arguments, prog_name="ttn")
    except (InputError, TrainingError, OSError) as error:
        say(f"Error: {error}")
        is_the_users = isinstance(error, InputError | PermissionError | FileNotFoundError | NotADirectoryError)
        sys.exit(2 if is_the_users else 1)
