"""A MODEL's list of the pictures that it was trained on, by content, so that an evaluation can leave them out."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.artefact import Artefact

_FILE = "trained_on.npz"


class TrainedOn(NamedTuple):
    hashes: np.ndarray  # each picture's `jpeg_hash`, as a corpus stores it
    quality: int  # of those JPEGs, which is the only setting that changes them

    @classmethod
    def of(cls, corpus: Corpus, images: np.ndarray) -> Self:
        return cls(np.unique(corpus.hashes_of(images)), corpus.quality)


def save_trained_on(corpus: Corpus, images: np.ndarray, folder: Path) -> None:
    np.savez(folder / _FILE, **TrainedOn.of(corpus, images)._asdict())


def load_trained_on(model: Artefact) -> TrainedOn | None:
    """None for a model of format 1, or an imported one."""
    if _FILE not in model.files:
        return None
    with np.load(model.checked_file(_FILE)) as stored:
        return TrainedOn(stored["hashes"], int(stored["quality"]))
