"""What a report is about: a MODEL, whatever is at hand of its data, and a sample of its pictures.

Only the sample is embedded, however large the corpus.
"""

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
from PIL import Image

from ttn_fast.apps.report.training import Training, kind_of
from ttn_fast.config.settings import ModelSettings
from ttn_fast.corpus.store import IMAGE_COLUMNS, Corpus
from ttn_fast.errors import InputError
from ttn_fast.index.backends import backend
from ttn_fast.index.encoder import BATCH_SIZE, Encoder
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import refuse_unusable
from ttn_fast.index.originals import row_picture
from ttn_fast.index.readers import Entry
from ttn_fast.models import losses, published
from ttn_fast.sources.pictures import SIDE
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.targets import Targets
from ttn_fast.text.text_model import TextModel, has_text
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ahead


class NotApplicable(Exception):
    """Why this run has no such figure. The report prints it in the figure's place."""


class Run:
    """A finished training.

    `index` is its INDEX, if one is at hand. The sample comes from that if it was named, or if the corpus is gone.
    """

    def __init__(self, training: Training) -> None:
        assert training.model
        self.model = training.model
        self.text_model = TextModel.of(self.model) if has_text(self.model) else None
        self.backend = backend(losses.metric(self.model))
        self.topic_words = getattr(self.text_model.encoder, "topic_words", None) if self.text_model else None
        self.pretrained: str | None = self.model.summary.get("pretrained")
        self.network_settings = ModelSettings.stored(self.model.settings)
        self.targets, self.why_no_corpus = _training_data(self.model)
        self.index, is_index = None, False
        if folder := training.folder:
            is_index = kind_of(folder) == "index"
            self.index = OpenIndex(folder) if is_index else _index_of(self.model, folder / "index")
        self.samples_index = bool(self.index) and (is_index or not self.targets)

    def require_targets(self) -> Targets:
        if self.targets is None:
            raise NotApplicable(self.why_no_corpus)
        return self.targets

    def facts(self) -> dict[str, float]:
        summary, corpus = self.model.summary, self.targets.corpus.artefact.summary if self.targets else {}
        facts = {
            "articles": corpus.get("articles"),
            "pictures": corpus.get("images"),
            "known words": len(self.text_model.vocabulary.words) if self.text_model else None,
            "steps": summary.get("steps"),
            "images a second": summary.get("images_per_second"),
            "parameters": summary.get("parameters"),
        }
        return {name: value for name, value in facts.items() if value is not None}


def _index_of(model: Artefact, folder: Path) -> OpenIndex | None:
    """A run's folder may have no index yet, or one of an earlier model."""
    with suppress(InputError):
        if (index := OpenIndex(folder)).model.fingerprint == model.fingerprint:
            return index
    return None


def _training_data(model: Artefact) -> tuple[Targets | None, str]:
    """The targets that the model was trained on, or why they are missing: a MODEL is often copied alone."""
    if "targets" not in model.inputs:
        return None, "An imported model comes without its corpus."
    try:
        (targets := Targets(model.input("targets").path)).corpus.require_images()
    except InputError as why:
        return None, str(why)
    return targets, ""


@dataclass(frozen=True, eq=False)
class Picture:
    row: dict[str, Any]  # its name, article and licence
    jpeg: bytes

    @classmethod
    def of(cls, row: dict[str, Any], jpeg: bytes) -> Self:
        return cls(dict.fromkeys(IMAGE_COLUMNS, "") | row, jpeg)

    @property
    def title(self) -> str:
        """A table of captions gives its articles no titles but their pictures' names."""
        title = self.row["title"] if self.row["title"] != self.row["name"] else ""
        name = title or self.row["caption"].partition("\n")[0] or PurePath(self.row["name"]).name
        return f"{name} at {self.row['time']:g} s" if "time" in self.row else name

    def open(self) -> Image.Image:
        return Image.open(io.BytesIO(self.jpeg))


@dataclass(frozen=True)
class Sample:
    """In random order, so that the first few are a fair choice of examples."""

    pictures: list[Picture]
    total: int
    is_whole: bool
    unreadable: int
    features: dict[str, np.ndarray]

    def take(self, places: np.ndarray) -> list[Picture]:
        return [self.pictures[place] for place in places]


def draw_sample(run: Run, encoder: Encoder, count: int, seed: int) -> Sample:
    """A picture that several articles use is drawn once, or it would be its own nearest neighbour."""
    if run.index and run.samples_index:
        numbers = draw(total := run.index.count(), count, seed)
        rows = run.index.rows(numbers.tolist())
        jpegs = _indexed_jpegs(run.index, rows)
    elif run.targets:
        corpus = run.targets.corpus
        numbers = draw(total := len(corpus), count, seed)
        rows, jpegs = corpus.image_table.take(numbers.tolist()), corpus.jpegs(numbers)
    else:
        raise NotApplicable(f"{run.why_no_corpus} For pictures, run `ttn embed` and report on its INDEX.")
    if not (distinct := {jpeg: place for place, jpeg in enumerate(jpegs) if jpeg}):
        raise NotApplicable("None of the index's pictures can be read any more. Run `ttn embed` again.")
    pictures = [Picture.of(rows[place], jpeg) for jpeg, place in distinct.items()]
    features = _features(encoder, pictures, published.layers(run.model))
    return Sample(pictures, total, total <= count, jpegs.count(b""), features)


def from_corpus(corpus: Corpus, images: np.ndarray) -> list[Picture]:
    return list(map(Picture.of, corpus.image_table.take(images.tolist()), corpus.jpegs(images)))


def from_index(index: OpenIndex, rows: list[int]) -> list[Picture]:
    """Those that can still be read."""
    return [picture for row in index.rows(rows) if (picture := Picture.of(row, _indexed_jpeg(index, row))).jpeg]


def draw(total: int, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(total, min(count, total), replace=False)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:count]


def as_jpeg(square: Image.Image) -> bytes:
    """The image encoder reads JPEGs."""
    square.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()


def _indexed_jpeg(index: OpenIndex, row: dict[str, Any]) -> bytes:
    """Empty for a picture that is gone."""
    try:
        return as_jpeg(row_picture(index.path, row).resize((SIDE, SIDE)))
    except InputError:
        return b""


def _indexed_jpegs(index: OpenIndex, rows: list[dict[str, Any]]) -> list[bytes]:
    jpegs = []
    with Progress("read", len(rows)) as progress:
        for jpeg in map_ahead(partial(_indexed_jpeg, index), rows):
            jpegs.append(jpeg)
            progress.advance()
    return jpegs


def _features(encoder: Encoder, pictures: list[Picture], layers: list[str]) -> dict[str, np.ndarray]:
    entries = [Entry(picture.row, partial(bytes, picture.jpeg)) for picture in pictures]
    batches = []
    with Progress("embed", len(entries)) as progress:
        for batch, vectors in encoder.encode_layers(entries, layers, refuse_unusable, BATCH_SIZE):
            batches.append(vectors)
            progress.advance(len(batch))
    return {layer: np.concatenate([vectors[layer] for vectors in batches]) for layer in layers}
