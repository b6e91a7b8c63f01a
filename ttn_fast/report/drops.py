"""What ingest dropped."""

import itertools
import json
from typing import NamedTuple

from ttn_fast.corpus.store import DROP_LOG
from ttn_fast.report.run import Run

_EXAMPLES, _LINES_FOR_EXAMPLES = 3, 200_000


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
