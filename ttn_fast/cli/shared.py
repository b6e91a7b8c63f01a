"""What the commands share: options, printing, and how one ends when it cannot finish."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from ttn_fast.config import parse_assignment
from ttn_fast.errors import InputError, TrainingError
from ttn_fast.utils.log import logger, printable
from ttn_fast.utils.parallel import set_threads

Decorator = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _limit_threads(_context: click.Context, _option: click.Parameter, count: int | None) -> None:
    set_threads(count)


def output(what: str, default: str | None = None) -> Decorator:
    given: dict[str, Any] = {"default": default} if default else {"required": True}
    return together(
        click.option("--out", metavar=what, help="The folder to write.", **given),
        click.option("--overwrite", is_flag=True, help="Replace a different result in --out."),
    )


settings = click.option(
    "--set",
    "settings",
    metavar="SECTION.KEY=VALUE",
    multiple=True,
    callback=lambda _context, _option, texts: dict(map(parse_assignment, texts)),
    help="Change one setting, such as train.steps=1000. Repeatable.",
)
recipe = together(
    click.option(
        "--recipe",
        metavar="NAME|FILE.toml",
        help="paper, paper-network, large-batch, six-layer, small, pretrained or a file. By default the data decide.",
    ),
    settings,
)
source = together(
    click.option("--format", metavar="NAME", help="Such as csv, zim or html. By default it is recognised."),
    click.option("--text-column", metavar="NAME", help="A table's column of text, if not `text` or `caption`."),
    click.option("--image-column", metavar="NAME", help="A table's column of pictures, if not `image` or `images`."),
    click.option("--encoding", metavar="NAME", help="Such as cp1252, if the text is not UTF-8."),
    click.option("--images", metavar="FOLDER", help="Where the pictures of a table, a MediaWiki dump or COCO are."),
)
download = click.option(
    "--download", metavar="YOUR-EMAIL", help="Fetch a dump's pictures into --images. Wikimedia asks for your contact."
)
device = click.option("--device", metavar="NAME", default="auto", help="auto, cpu, cuda or cuda:N.")
seed = click.option("--seed", default=0, help="Decides every random choice.")
threads = click.option(
    "--threads", type=int, callback=_limit_threads, expose_value=False, help="Cores to use. By default, all."
)
usual = together(threads, click.option("--json", "as_json", is_flag=True, help="Print one JSON object."))


def show(result: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    if backbone := result.get("pretrained"):
        lines = [*lines, f"The model uses the pretrained backbone {backbone}."]
    click.echo(json.dumps(result) if as_json else printable("\n".join(lines)))


class ExplainsErrors(click.Command):
    """A failure that has a cause to name ends in its message and an exit status, with no traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except (InputError, TrainingError, OSError) as error:
            logger.error(f"Error: {error}")
            is_the_users = isinstance(error, InputError | PermissionError | FileNotFoundError | NotADirectoryError)
            sys.exit(2 if is_the_users else 1)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            logger.info("\nStopped. What was finished is kept, and the same command goes on from there.")
            ctx.exit(1)
