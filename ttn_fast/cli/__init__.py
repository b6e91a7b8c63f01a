"""The `ttn` command. Each command parses, calls its library function and prints. Nothing heavy loads here."""

import atexit
import gc
from collections.abc import Sequence

import click

from ttn_fast.cli import models, reports, search, stages
from ttn_fast.cli.evaluate import command as evaluate
from ttn_fast.cli.shared import ExplainsErrors


class _Commands(ExplainsErrors, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In order of use."""
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        *(stages.demo, stages.run, stages.ingest, stages.topics, stages.targets, stages.train, stages.embed),
        *(search.search, search.serve, search.duplicates, search.annotate, evaluate),
        *(reports.report, reports.profile, models.export, models.import_, reports.doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(package_name="ttn-fast")
def ttn() -> None:
    """Learn visual features from illustrated articles, then search pictures with words.

    \b
    SOURCE -ingest-> CORPUS -topics-> TARGETS -train-> MODEL -embed-> INDEX -search-> results

    A MODEL to read is a folder, or a name on Hugging Face as owner/name or owner/name@revision.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(50_000)  # imports make millions of objects that stay, which it would search again and again
    atexit.register(gc.freeze)  # or Python spends most of a second at exit collecting Numba's and PyTorch's objects
    ttn(arguments, prog_name="ttn")
