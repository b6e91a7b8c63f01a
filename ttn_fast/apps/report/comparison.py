"""Several runs side by side: the settings that differ, which run did best, and what cannot be compared."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttn_fast.apps.report.training import Training
from ttn_fast.apps.report.verdict import HeldOut, Verdict, chose_the_weights, judge, percent
from ttn_fast.config.settings import ModelSettings
from ttn_fast.errors import InputError
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import counted

MOST_RUNS = 10  # as many as the charts have colours
_Z = 1.96  # standard errors, for 95%


def open_runs(folders: Sequence[PathLike]) -> list[Training]:
    """Runs of the same name are told apart by their paths."""
    if len(folders) > MOST_RUNS:
        raise InputError(f"A report compares up to {MOST_RUNS} runs, not {len(folders):,}.")
    for path, count in Counter(Path(folder).resolve() for folder in folders).items():
        if count > 1:
            raise InputError(f"{path} is given more than once. Give each run once.")
    runs = list(map(Training.open, folders))
    names = Counter(run.name for run in runs)
    return [
        replace(run, name=str(folder)) if names[run.name] > 1 else run
        for run, folder in zip(runs, folders, strict=True)
    ]


def differing_settings(runs: Sequence[Training]) -> dict[str, list[Any]]:
    """Each run's value, or None where it is not known, as for the topics of a MODEL that was copied alone."""
    own = [{"recipe": run.summary.get("recipe")} | run.settings for run in runs]
    values = {name: [each.get(name) for each in own] for settings in own for name in settings}
    return {name: row for name, row in values.items() if len({json.dumps(v) for v in row if v is not None}) > 1}


def winner(runs: Sequence[Training]) -> Verdict:
    """Only runs with the same held-out pictures are ranked, and by recall, which needs no common targets or loss."""
    caveats = tuple(_not_comparable(runs))
    scored = [run for run in runs if run.model and run.summary.get("held_out_recall") is not None]
    peers = max(_grouped(scored, _held_out_pictures), key=len, default=[])
    if len(peers) < 2:
        why = "no two of them have a final recall on the same held-out pictures"
        way_out = "measure each on the same pictures with `ttn eval pairs MODEL SOURCE`"
        return Verdict("unknown", "These runs cannot be ranked", f"{why}, so {way_out}", caveats)

    first, second, *_ = sorted(peers, key=lambda run: -run.summary["held_out_recall"])
    (best, next_best), images = (run.summary["held_out_recall"] for run in (first, second)), _held_out_count(first)
    among = "" if len(peers) == len(runs) else f" among {_listed(peers)}"
    figures = (
        f"on the same {counted(images, 'held-out picture')}, where chance gives a recall at 10 of "
        f"{percent(first.summary['chance_recall'])}, {first.name} reaches {percent(best)} and "
        f"{'the runner-up, ' * (len(peers) > 2)}{second.name}{',' * (len(peers) > 2)} {percent(next_best)}"
    )
    if any(chose_the_weights(run) > 1 for run in peers):
        caveats += ("The held-out pictures also chose the weights that were kept, which flatters those runs a little.",)
    variance = (best * (1 - best) + next_best * (1 - next_best)) / first.summary["articles_held_out"]
    if best - next_best > _Z * math.sqrt(variance):
        return Verdict("worked", f"{first.name} did best{among}", figures, caveats)
    return Verdict(
        "unknown", f"No run is clearly best{among}", f"{figures}, which is too close to tell from luck", caveats
    )


def row(run: Training) -> dict[str, Any]:
    """A run's line of the table, and of the JSON."""
    figures = {key: run.summary.get(key) for key in ("steps", "kept_step", "images_per_second", "device", "precision")}
    held_out = HeldOut.of(run.summary)._asdict()
    return {"name": run.name} | judge(run).as_json() | {"held_out": held_out, "seconds": run.seconds} | figures


def _not_comparable(runs: Sequence[Training]) -> Iterator[str]:
    scored = [run for run in runs if run.summary.get("held_out_loss") is not None]
    logged = [run for run in runs if run.log]
    timed = [run for run in runs if run.summary.get("device")]
    checks: list[tuple[Sequence[Training], Callable[[Training], Hashable], str]] = [
        (scored, _held_out_pictures, "Recall and loss are not comparable between {}: they held out other pictures."),
        (scored, lambda run: run.inputs["targets"], "Losses are not comparable between {}: they had other targets."),
        (scored, _is_kl, "Losses are not comparable between {}: they used other loss functions."),
        (logged, _has_mixup, "Training losses are not comparable between {}: mixup raises them."),
        (timed, _machine, "Speeds are not comparable between {}: they ran on other devices or numbers of processes."),
    ]
    for among, key, sentence in checks:
        if len(groups := _grouped(among, key)) > 1:
            yield sentence.format(_joined([g[0].name if len(g) == 1 else f"({_listed(g)})" for g in groups]))
    lacking = {
        "Unfinished, with the figures of the latest evaluation: {}.": [run for run in runs if not run.model],
        "No held-out recall is recorded for {}.": [run for run in runs if run.summary.get("held_out_recall") is None],
        "With a frozen backbone, speed and time leave out computing its features: {}.": [
            run for run in timed if ModelSettings.stored(run.settings).is_frozen
        ],
    }
    yield from (sentence.format(_listed(some)) for sentence, some in lacking.items() if some)


def _held_out_pictures(run: Training) -> Hashable:
    """The seed puts a corpus's articles in an order, and the first ones are held out."""
    return run.inputs.get("corpus") or run.inputs["targets"], run.settings["seed"], _held_out_count(run)


def _held_out_count(run: Training) -> int:
    return run.summary.get("images_held_out", 0)


def _is_kl(run: Training) -> bool:
    """With `joint`, the logged loss is still the topics' sigmoid cross-entropy."""
    return run.settings["train.loss"] == "kl"


def _has_mixup(run: Training) -> bool:
    return run.settings["train.mixup"]


def _machine(run: Training) -> Hashable:
    return run.summary["device"], run.summary.get("processes", 1)


def _grouped(runs: Sequence[Training], key: Callable[[Training], Hashable]) -> list[list[Training]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _listed(runs: Sequence[Training]) -> str:
    return _joined([run.name for run in runs])


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
