import warnings
from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared

# openpyxl names each style and extension that it passes over. Only the command line may change the process's filters.
warnings.filterwarnings("ignore", module="openpyxl")


@click.command("ingest")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@shared.output("CORPUS")
@click.option("--text-only", is_flag=True, help="Keep no pictures: a corpus for `topics` alone.")
@shared.source
@shared.download
@shared.recipe
@shared.usual
def command(as_json: bool, **arguments: Any) -> None:
    """Pack illustrated articles into a CORPUS.

    A SOURCE is a table (CSV, TSV, Excel, JSONL or Parquet), a folder of HTML or Markdown pages, a folder of image and
    text pairs, a Kiwix ZIM, a MediaWiki XML dump, WebDataset tars, WIT's Parquet, or one of the paper's sets.

    The same command resumes. Under torchrun or in a SLURM array, each process takes a share.
    """
    from ttn_fast.corpus.ingest import describe

    result = ttn_fast.ingest(**arguments)
    shared.show(result, as_json, [describe(result, Path(arguments["out"]))])
