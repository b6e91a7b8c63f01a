"""Minutes from a table of captioned photographs to a `small` model whose topics have a recall at 10 of 18.

The learning rate falls over a run's whole length, so each length is a run of its own, from nothing, and they grow until
one is good enough. The clock covers all of `ttn run`: start, ingest, topics, training and the index.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import race

import ttn_fast

RECALL = 18
_STEPS = (400, 600, 900, 1400, 2100)


def run(source: Path, out: Path, steps: int, device: str) -> None:
    ttn_fast.run(source, out, recipe="small", settings={"train.steps": steps, "model.joint": 0}, device=device)


def measure(train: Path, test: Path, device: str) -> dict[str, Any]:
    runs = []
    for steps in _STEPS:
        with TemporaryDirectory() as out:
            minutes = race.seconds_from_cold(partial(run, train, Path(out), steps, device)) / 60
            scores = race.apart(ttn_fast.evaluate_pairs, Path(out, "model"), test, device=device)()
        runs.append({"steps": steps, "minutes": round(minutes, 2), "recall": scores["text_to_image"]["recall_at_10"]})
        print(runs[-1], file=sys.stderr)
        if runs[-1]["recall"] >= RECALL:
            break
    return {"wanted": RECALL, "runs": runs}
