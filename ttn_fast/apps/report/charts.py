"""Training curves, of one run or of several overlaid, as the numbers that the template draws."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from ttn_fast.apps.report.training import Training

_MOST_POINTS = 400  # of a curve
_GUESS = "guessing the mean"
Points = list[tuple[float, float]]


class Line(NamedTuple):
    label: str
    points: Points
    colour: int  # from 1; 0 is grey


class Level(NamedTuple):
    """A dashed line across the chart, for the curves to beat."""

    label: str
    value: float
    colour: int = 0


class Chart(NamedTuple):
    """Both axes run from their first tick to their last."""

    title: str
    lines: list[Line]
    levels: list[Level]
    kept: list[tuple[float, float, int]]  # where the kept weights lie on a line, and its colour
    x_label: str
    x_ticks: list[float]
    y_ticks: list[float]
    is_share: bool


def of_one(training: Training) -> list[Chart]:
    def line(key: str, label: str = "", colour: int = 1) -> Line:
        return Line(label, training.curve(key), colour)

    run, losses = {2: training}, [line("loss", "training"), line("held_out_loss", "held out", 2)]
    charts = [
        _chart(
            "Recall at 10",
            [line("held_out_recall", "held out", 2)],
            _levels(run, "chance_recall", "chance"),
            _kept(run, "held_out_recall"),
            is_share=True,
        ),
        _chart("Loss", losses, _levels(run, "baseline_loss", _GUESS), _kept(run, "held_out_loss"), from_zero=False),
        _chart("Images a second", [line("images_per_second")]),
        _chart("Learning rate", [line("learning_rate")]),
        _chart("Share of time waiting for data", [line("data_wait")], is_share=True),
    ]
    return list(filter(None, charts))


def overlaid(trainings: Sequence[Training]) -> list[Chart]:
    """Each run has one colour throughout."""
    runs = dict(enumerate(trainings, 1))

    def lines(key: str, along: str = "step") -> list[Line]:
        return [Line(run.name, run.curve(key, along), colour) for colour, run in runs.items()]

    recall, loss, chance = "held_out_recall", "held_out_loss", _levels(runs, "chance_recall", "chance")
    charts = [
        _chart("Held-out recall at 10", lines(recall), chance, _kept(runs, recall), is_share=True),
        _chart("Recall at 10 by time", lines(recall, "seconds"), chance, x_label="seconds of training", is_share=True),
        _chart(
            "Held-out loss", lines(loss), _levels(runs, "baseline_loss", _GUESS), _kept(runs, loss), from_zero=False
        ),
        _chart("Training loss", lines("loss"), from_zero=False),
        _chart("Images a second", lines("images_per_second")),
        _chart("Learning rate", lines("learning_rate")),
    ]
    return list(filter(None, charts))


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """A few round numbers that span both."""
    high = max(high, low + low / 100, low + 1e-9) if high else 1  # a flat line still needs an axis
    return np.round(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high), 12).tolist()


def _chart(
    title: str,
    lines: Iterable[Line],
    levels: Iterable[Level] = (),
    kept: Iterable[tuple[float, float, int]] = (),
    x_label: str = "step",
    from_zero: bool = True,
    is_share: bool = False,
) -> Chart | None:
    if not (drawn := [line._replace(points=_thinned(line.points)) for line in lines if line.points]):
        return None
    levels, kept = list(levels), list(kept)
    xs, ys = zip(*(point for line in drawn for point in line.points), *(point[:2] for point in kept), strict=True)
    ys += tuple(level.value for level in levels)
    x_ticks, y_ticks = ticks(0, max(xs), whole=x_label == "step"), ticks(0 if from_zero else min(ys), max(ys))
    return Chart(title, drawn, levels, kept, x_label, x_ticks, y_ticks, is_share)


def _levels(runs: dict[int, Training], key: str, label: str) -> list[Level]:
    """A level that all the runs share is drawn once, in grey."""
    levels = [Level(label, run.summary[key], colour) for colour, run in runs.items() if run.summary.get(key)]
    return [Level(label, levels[0].value)] if len({f"{level.value:.4g}" for level in levels}) == 1 else levels


def _kept(runs: dict[int, Training], key: str) -> list[tuple[float, float, int]]:
    return [
        (step, value, colour)
        for colour, run in runs.items()
        for step, value in run.curve(key)
        if step == run.summary.get("kept_step")
    ]


def _thinned(points: Points) -> Points:
    """A long log as the means of runs of its points."""
    runs = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    return [tuple(run.mean(axis=0).tolist()) for run in runs]
