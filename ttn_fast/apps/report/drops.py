"""What ingest and embed left out, by reason."""

import itertools
import json
from typing import NamedTuple

from ttn_fast.apps.report.run import NotApplicable, Run
from ttn_fast.corpus.drops import REASONS
from ttn_fast.corpus.store import DROP_LOG
from ttn_fast.index.format import SKIP_LOG
from ttn_fast.storage.artefact import Artefact

_EXAMPLES, _LINES_FOR_EXAMPLES = 3, 200_000


class Drop(NamedTuple):
    reason: str
    total: int
    examples: list[dict[str, str]]

    @property
    def words(self) -> str:
        return REASONS.get(self.reason, self.reason)  # a later release, or a user's reader, may have other reasons


class Stage(NamedTuple):
    name: str
    kept: str
    log: str
    drops: list[Drop]


def drops(run: Run) -> list[Stage]:
    stages = []
    if run.targets:
        corpus = run.targets.corpus.artefact
        kept = "{images:,} pictures of {articles:,} articles".format(**corpus.summary)
        stages.append(Stage("Ingest", kept, f"The corpus’s {DROP_LOG}", _drops(corpus, DROP_LOG, "dropped")))
    if run.index and ((skipped := _drops(run.index.artefact, SKIP_LOG, "skipped_by_reason")) or run.samples_index):
        stages.append(Stage("Embed", f"{run.index.count():,} pictures", f"The index’s {SKIP_LOG}", skipped))
    if not stages:
        raise NotApplicable(run.why_no_corpus)
    return stages


def _drops(artefact: Artefact, log: str, key: str) -> list[Drop]:
    """The largest first. Examples come from the start of the log, which may have millions of lines.

    The summary has the totals, but for what embed passed over, and all in an index of format 1: the log gives those.
    """
    totals, counted = artefact.summary.get(key, {}), dict[str, int]()
    examples: dict[str, list[dict[str, str]]] = {}
    with artefact.checked_file(log).open("rb") as lines:
        for item in map(json.loads, itertools.islice(lines, _LINES_FOR_EXAMPLES if log == DROP_LOG else None)):
            counted[item["reason"]] = counted.get(item["reason"], 0) + 1
            if counted[item["reason"]] <= _EXAMPLES:
                examples.setdefault(item["reason"], []).append(item)
    found = [Drop(reason, total, examples.get(reason, [])) for reason, total in (counted | totals).items()]
    return sorted(found, key=lambda drop: -drop.total)
