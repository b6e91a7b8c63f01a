"""What a run's logs say: the training curves, and what ingest dropped."""

import itertools
import json
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from ttn_fast.apps.report.run import NotApplicable, Run
from ttn_fast.corpus.store import DROP_LOG
from ttn_fast.errors import InputError
from ttn_fast.models.bundle import RUN
from ttn_fast.storage.artefact import read_sealed
from ttn_fast.storage.output import Plan

_MOST_POINTS = 400
_EXAMPLES, _LINES_FOR_EXAMPLES = 3, 200_000
_CHARTS = {
    "Loss": {"loss": "training", "held_out_loss": "held out"},
    "Images a second": {"images_per_second": ""},
    "Learning rate": {"learning_rate": ""},
    "Share of time waiting for data": {"data_wait": ""},
}


class Chart(NamedTuple):
    """Both axes run from their first tick to their last."""

    title: str
    lines: dict[str, list[list[float]]]
    x_ticks: list[float]
    y_ticks: list[float]


def curves(run: Run) -> list[Chart]:
    if not (path := run.model.path / "metrics.jsonl").exists():
        raise NotApplicable("The model's folder holds no training log.")
    if (record_file := run.model.path / RUN).exists():
        started = read_sealed(record_file, "Restore it, or delete it.")
        if Plan(started["settings"], started["inputs"]).differences(Plan.of(run.model)):
            raise NotApplicable(
                "The curves are not available: the folder's training log is of a later, unfinished run."
            )
    points: dict[str, list[tuple[float, float]]] = {key: [] for keys in _CHARTS.values() for key in keys}
    with path.open("rb") as lines:
        try:
            for record in map(json.loads, lines):
                for key in points.keys() & record.keys():
                    points[key].append((float(record["step"]), float(record[key])))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged. Copy it again, or delete it for a report without curves.") from None
    if not any(points.values()):
        raise NotApplicable("The training log is empty.")
    charts = []
    for title, labels in _CHARTS.items():
        if drawn := {label: _thinned(points[key]) for key, label in labels.items() if points[key]}:
            steps, values = zip(*itertools.chain(*drawn.values()), strict=True)
            lowest = min(values) if title == "Loss" else 0
            charts.append(Chart(title, drawn, ticks(0, max(steps)), ticks(lowest, max(values))))
    return charts


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers that span both."""
    high = max(high, low + low / 100, low + 1e-9) if high else 1  # a flat line still needs an axis
    return np.round(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high), 12).tolist()


def _thinned(points: list[tuple[float, float]]) -> list[list[float]]:
    """A long log as the means of runs of its points."""
    return [run.mean(axis=0).tolist() for run in np.array_split(np.array(points), min(len(points), _MOST_POINTS))]


class Drop(NamedTuple):
    reason: str
    total: int
    examples: list[dict[str, str]]


def drops(run: Run) -> list[Drop]:
    """The counts are complete. The examples come from the start of the log, which may have millions of lines."""
    corpus = run.require_targets().corpus.artefact
    found = {reason: Drop(reason, total, []) for reason, total in corpus.summary["dropped"].items()}
    with corpus.checked_file(DROP_LOG).open("rb") as lines:
        for item in map(json.loads, itertools.islice(lines, _LINES_FOR_EXAMPLES)):
            if len(examples := found[item["reason"]].examples) < _EXAMPLES:
                examples.append(item)
    return sorted(found.values(), key=lambda drop: -drop.total)
