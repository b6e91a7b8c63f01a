"""`ttn report`: judge a run and compute each figure, or compare several runs, in one HTML file."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.apps.report import charts, comparison, figures, topics
from ttn_fast.apps.report.drops import drops
from ttn_fast.apps.report.page import check_replaceable, write_page
from ttn_fast.apps.report.run import NotApplicable, Run, Sample, draw_sample
from ttn_fast.apps.report.searches import Searches
from ttn_fast.apps.report.training import Training
from ttn_fast.apps.report.verdict import HeldOut, judge
from ttn_fast.config import checked_seed
from ttn_fast.errors import InputError
from ttn_fast.index.model import new_encoder
from ttn_fast.models.factory import load_network
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.walk import REPORT

_MOST_PICTURES, _MOST_TEXTS = 20_000, 50
_COMPARISON = "comparison.html"
_NEED_A_MODEL = ["drops", "filters", "topics", "by_text", "by_layer", "units"]


def write_report(
    folder: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    texts: str | Iterable[str] = (),
    sample: int = 2000,
    device: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Say whether training worked, and draw its curves, topics and searches in one HTML file. Or compare several runs.

    Args:
        folder: What `ttn run` wrote, a MODEL or its name on Hugging Face, or an INDEX; or a list of those to compare.
        out: The file. By default, report.html in `folder` (or here, for a name), or comparison.html here. Only with
            `overwrite` may it replace another kind of file.
        texts: Queries to show the results of. By default, the model suggests some.
        sample, seed, device: How many pictures the figures choose from, which ones, and where they are embedded.
    Returns:
        The `report`'s path and its `bytes`; the `verdict`, its `outcome` and its `caveats`. For one run: its `held_out`
        figures, the numbers of `images` and in the `sample`, and why figures are `not_shown`. For several: each of the
        `runs`, and the `settings` that differ.
    Example:
        >>> ttn_fast.write_report("out", texts=["a boat in the harbour"])["verdict"]
    """
    folders = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    queries = [texts] if isinstance(texts, str) else list(texts)
    if not folders:
        raise InputError("Give the folder of a run, or several to compare.")
    if not 1 <= sample <= _MOST_PICTURES:
        raise InputError(f"--sample must be from 1 to {_MOST_PICTURES:,}, not {sample}.")
    if len(queries) > _MOST_TEXTS:
        raise InputError(f"A report takes up to {_MOST_TEXTS} texts, not {len(queries):,}.")
    seed = checked_seed(seed)
    if len(folders) > 1:
        if queries:
            raise InputError("--text is for the report of one run: a comparison shows no pictures.")
        return _compare(folders, Path(_COMPARISON if out is None else out), overwrite)

    training = Training.open(folders[0])
    path = (training.folder or Path()) / REPORT if out is None else Path(out)
    check_replaceable(path, overwrite)
    no_curves = NotApplicable(training.why_no_log or "The training log is empty.")
    shown: dict[str, Any] = {"curves": charts.of_one(training) or no_curves}
    if training.model:
        shown |= _figures(run := Run(training), queries, sample, device, seed)
        write = partial(write_page, path, "report.html", run=run)
    else:
        shown |= dict.fromkeys(_NEED_A_MODEL, NotApplicable("Training has not finished."))
        write = partial(write_page, path, "unfinished.html")
    verdict, drawn = judge(training), shown.pop("sample", None)
    return {
        **write(training=training, verdict=verdict, sample=drawn, **shown),
        **verdict.as_json(),
        "held_out": HeldOut.of(training.summary)._asdict(),
        "images": drawn.total if isinstance(drawn, Sample) else 0,
        "sample": len(drawn.pictures) if isinstance(drawn, Sample) else 0,
        "pretrained": training.summary.get("pretrained"),
        "not_shown": {name: str(why) for name, why in shown.items() if isinstance(why, NotApplicable)},
    }


def _figures(run: Run, texts: list[str], count: int, device: str, seed: int) -> dict[str, Any]:
    """Each figure or why there is none, and the `sample` that they choose from."""
    (searches := Searches(run, device)).check(texts)
    network = load_network(run.model)
    shown = {"drops": _or_why_not(drops, run), "filters": _or_why_not(figures.filters, run, network)}
    encoder = new_encoder(run.model, device, "auto", network)
    shown["sample"] = sample = _or_why_not(draw_sample, run, encoder, count, seed)
    of_the_sample: dict[str, Callable[[Sample], Any]] = {
        "topics": partial(topics.topics, run),
        "by_text": partial(searches.results, texts=texts),
        "by_layer": partial(figures.by_layer, run),
        "units": partial(figures.units, run, encoder=encoder),
    }
    for name, figure in of_the_sample.items():
        shown[name] = _or_why_not(figure, sample) if isinstance(sample, Sample) else sample
    return shown


def _compare(folders: list[PathLike], path: Path, overwrite: bool) -> dict[str, Any]:
    runs = comparison.open_runs(folders)
    check_replaceable(path, overwrite)
    verdict = comparison.winner(runs)
    table = {"runs": list(map(comparison.row, runs)), "settings": comparison.differing_settings(runs)}
    written = write_page(path, "comparison.html", verdict=verdict, curves=charts.overlaid(runs), **table)
    return written | verdict.as_json() | table


def _or_why_not(figure: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return figure(*arguments)
    except NotApplicable as why:
        return why
