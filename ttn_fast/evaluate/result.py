"""What an evaluation reports: one JSON object, and the table that is printed from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ttn_fast.storage.artefact import FORMAT_1

Scores = Mapping[str, float]  # a column, such as a layer → percent

_METRICS = {"map": "mAP", "accuracy": "accuracy"}


@dataclass(frozen=True, kw_only=True)
class Result:
    task: str
    metric: Literal["map", "accuracy"]  # the key of `scores` in JSON
    scores: Scores
    protocol: str
    data: Mapping[str, int]  # what was counted, in the plural → how many
    untrained: Scores | None = None  # the same network, from its starting weights
    per_class: Mapping[str, Scores] = field(default_factory=dict)  # class → its scores
    paper: Mapping[str, Scores] = field(default_factory=dict)  # one of the paper's models → its scores
    is_official: bool = False  # the data is the full official set; `paper` is left out on any other
    shortened: str | None = None  # how, such as "300 of the protocol's 120,000 steps"
    notes: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # further keys, for JSON only

    def as_json(self) -> dict[str, Any]:
        paper = {model: {c: s for c, s in row.items() if c in self.scores} for model, row in self.paper.items()}
        return {
            "format": FORMAT_1,
            "task": self.task,
            self.metric: _rounded(self.scores),
            "untrained": self.untrained and _rounded(self.untrained),
            "per_class": {name: _rounded(row) for name, row in self.per_class.items()},
            "paper": {model: row for model, row in paper.items() if row and self.is_official},
            "official_data": self.is_official,
            "data": dict(self.data),
            "protocol": self.protocol,
            "shortened": self.shortened,
            "notes": list(self.notes),
            **self.details,
        }


def table(result: Mapping[str, Any]) -> Iterator[str]:
    """A result's JSON as lines for the terminal."""
    metric = next(key for key in _METRICS if key in result)
    rows = [*result["per_class"].items(), ("this model", result[metric])]
    rows += [("untrained", result["untrained"])] if result["untrained"] else []
    rows += [(f"the paper's, {model}", row) for model, row in result["paper"].items()]
    yield from grid(f"{result['task']}, {_METRICS[metric]} %", list(result[metric]), rows)
    yield from footnotes(result)


def footnotes(result: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    yield f"Data: {', '.join(f'{count:,} {what}' for what, count in result['data'].items())}."
    yield f"Protocol: {result['protocol']}"
    if result["shortened"]:
        yield f"Shortened: {result['shortened']}."
    if not result["official_data"] and result["task"] != "folder":
        yield "This is not the full official set, so the scores don't compare with the paper's."
    yield from result["notes"]


def grid(title: str, columns: Sequence[str], rows: Sequence[tuple[str, Mapping[str, float | None]]]) -> Iterator[str]:
    cells = [[title, *columns]]
    cells += [[name, *("-" if row.get(c) is None else f"{row[c]:.1f}" for c in columns)] for name, row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *values in cells:
        yield name.ljust(first) + "".join(v.rjust(max(width, 5) + 2) for v, width in zip(values, widths, strict=True))


def _rounded(scores: Scores) -> dict[str, float | None]:
    """JSON has no NaN, which is the score of a class without examples."""
    return {column: None if math.isnan(score) else round(float(score), 2) for column, score in scores.items()}
