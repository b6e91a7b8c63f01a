"""Example searches: what `ttn search` finds by default, beside what the network finds from the pixels alone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from ttn_fast.apps.report.run import NotApplicable, Picture, Run, Sample, from_index
from ttn_fast.errors import InputError
from ttn_fast.index.backends import backend
from ttn_fast.index.model import text_side
from ttn_fast.index.searcher import Searcher
from ttn_fast.models import losses, published
from ttn_fast.text.text_model import require_text, warn_of_ignored, why_no_text

_EXAMPLES, _RESULTS, _OPENING_WORDS = 4, 12, 6


class Search(NamedTuple):
    """Either row is None if there is no such search here, and empty if it cannot read the text."""

    text: str
    by_default: list[Picture] | None  # only where words take part, as it is otherwise the network's
    by_network: list[Picture] | None


class Results(NamedTuple):
    searches: list[Search]
    layer: str | None  # that the network's row is found in
    is_indexed: bool  # whether that row comes from the index, and not from the sample


class Searches:
    """It searches the run's index. Without one, the network alone searches the sample."""

    def __init__(self, run: Run, device: str) -> None:
        self._run, self._side = run, cache(partial(text_side, run.model, device=device))
        self._searcher = Searcher(run.index, device=device) if run.index else None
        self._has_words = bool(run.index and run.index.keywords)
        readable = published.text_layers(run.model)
        indexed = [layer for layer in readable if run.index and layer in run.index.layers]
        self._layer, self._is_indexed = next(iter(indexed or readable), None), bool(indexed)

    def check(self, texts: Sequence[str]) -> None:
        """Refuses a query now, and not after the pictures are embedded."""
        for text in texts:
            if self._searcher and (self._has_words or self._is_indexed):
                warn_of_ignored(self._searcher.by_text(text, k=1)["ignored"])
            elif self._layer:
                self._side(self._layer).embed_queries([text])
                warn_of_ignored(self._side(self._layer).ignored(text))
            else:
                require_text(self._run.model)

    def results(self, sample: Sample, texts: Sequence[str]) -> Results:
        if not self._layer and not self._has_words:
            raise NotApplicable(why_no_text(self._run.model))
        count = _RESULTS // 2 if self._layer and self._has_words else _RESULTS
        searches = [
            Search(
                text,
                self._in_index(text, "auto", count) if self._has_words else None,
                self._by_network(text, self._layer, sample, count) if self._layer else None,
            )
            for text in texts or self._examples(sample)
        ]
        return Results(searches, self._layer, self._is_indexed)

    def _examples(self, sample: Sample) -> list[str]:
        """Two words that the network gives a random picture, and if those are few, the openings of titles."""
        text_model = self._run.text_model
        words = text_model.example_queries(sample.features["prob"], _EXAMPLES) if text_model else []
        openings = (" ".join(picture.title.split()[:_OPENING_WORDS]) for picture in sample.pictures)
        return list(dict.fromkeys([*words, *openings]))[:_EXAMPLES]

    def _by_network(self, text: str, layer: str, sample: Sample, count: int) -> list[Picture]:
        if not self._side(layer).can_embed(text):
            return []
        if self._is_indexed:
            return self._in_index(text, "topics" if layer == "prob" else layer, count)
        rows = backend(losses.metric(self._run.model, layer))(sample.features[layer])
        return sample.take(rows.search(self._side(layer).embed_queries([text]), count)[1][0])

    def _in_index(self, text: str, by: str, count: int) -> list[Picture]:
        assert self._searcher and self._run.index
        hits = []
        with suppress(InputError):  # an example with no known word. The user's own texts have been checked
            hits = self._searcher.by_text(text, k=count, by=by)["results"]
        return from_index(self._run.index, [hit["row"] for hit in hits])
