"""Which pictures of an evaluation the model was trained on. They are found by content, whatever their names."""

import numpy as np

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.store import Corpus, hash_at_quality
from ttn_fast.data.sampler import split
from ttn_fast.errors import InputError
from ttn_fast.evaluate.features import Pictures
from ttn_fast.models.factory import TrainedOn, load_trained_on
from ttn_fast.models.published import is_published, name_of
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.targets import Targets
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.parallel import map_ahead

_UNKNOWN = 0  # in the place of a hash


class Overlap:
    """Its methods add to `notes` what they found. `unchecked` counts the pictures that they could not check."""

    def __init__(self, model: Artefact) -> None:
        self._model, self._trained_on = model, load_trained_on(model) or _from_targets(model)
        self.quality = self._trained_on.quality if self._trained_on else IngestSettings().quality
        self.notes: list[str] = []
        self.unchecked = 0

    def unseen_images(self, corpus: Corpus) -> np.ndarray:
        """The numbers of the corpus's images that the model was not trained on."""
        if not self._trained_on:
            return self._without(self._cannot_check(len(corpus)))
        if corpus.quality == self.quality:
            hashes = corpus.hashes_of(np.arange(len(corpus)))
        else:
            hashes = _from_originals(corpus, self.quality)
            if unknown := int((hashes == _UNKNOWN).sum()):
                why = f"the corpus has another quality, and their files are gone. Set ingest.quality={self.quality}"
                self._cannot_check(unknown, why)
        return self._without(np.isin(hashes, self._trained_on.hashes))

    def unseen_pictures(self, pictures: Pictures, cache: PathLike | None) -> np.ndarray:
        """The numbers of the pictures that the model was not trained on."""
        return self._without(self._find(pictures, cache))

    def count(self, pictures: Pictures, cache: PathLike | None) -> list[str]:
        """Notes on the overlap, for a task that scores every picture because pre-training never saw their labels."""
        if seen := int(self._find(pictures, cache).sum()):
            self.notes.append(
                f"{name_of(self._model)} was trained on {seen:,} of these {len(pictures):,} pictures, with their texts "
                "but not their labels."
            )
        return self.notes

    def _find(self, pictures: Pictures, cache: PathLike | None) -> np.ndarray:
        if not self._trained_on:
            return self._cannot_check(len(pictures))
        return np.isin(pictures.hashes(self.quality, cache), self._trained_on.hashes)

    def _cannot_check(self, count: int, why: str = "") -> np.ndarray:
        lost = "the model has no list of those, and its targets or corpus are not at hand"
        why = why or ("it is a published model" if is_published(self._model) else lost)
        self.unchecked = count
        self.notes.append(f"Not checked against what the model was trained on: {count:,} pictures, as {why}.")
        return np.zeros(count, bool)

    def _without(self, is_seen: np.ndarray) -> np.ndarray:
        if is_seen.all():
            raise InputError(
                f"{name_of(self._model)} was trained on all {len(is_seen):,} pictures of this data, so a score "
                "would only flatter it. Give pairs that it has not seen."
            )
        if seen := int(is_seen.sum()):
            self.notes.append(f"Left out, as the model was trained on them: {seen:,} pictures.")
        return np.flatnonzero(~is_seen)


def _from_targets(model: Artefact) -> TrainedOn | None:
    """A model of format 1 has no list, but its split can be drawn again."""
    try:
        targets = Targets(model.input("targets").path)
        images, held_out = split(targets, model.settings["feed.held_out"], model.settings["seed"])
        if len(images) != model.summary["images"]:  # format 1 drew another split, so any picture may be a seen one
            images = np.concatenate([images, held_out])
        return TrainedOn.of(targets.corpus, images)
    except InputError:
        return None


def _from_originals(corpus: Corpus, quality: int) -> np.ndarray:
    originals = enumerate(row["path"] for row in corpus.images())
    hashes = map_ahead(lambda image: hash_at_quality(corpus, *image, quality) or _UNKNOWN, originals)
    return np.fromiter(hashes, np.uint64)
