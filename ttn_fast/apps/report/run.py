"""What a report is about: a MODEL, whatever is at hand of its data, and a sample of its pictures.

Only the sample is read and embedded, however large the corpus.
"""

import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image

from ttn_fast.config.settings import LAYERS, ModelSettings
from ttn_fast.corpus.store import IMAGE_COLUMNS
from ttn_fast.errors import InputError
from ttn_fast.index.backends import backend
from ttn_fast.index.encoder import BATCH_SIZE, Encoder
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import refuse_unusable
from ttn_fast.index.originals import row_picture
from ttn_fast.index.readers import Entry
from ttn_fast.models import losses
from ttn_fast.models.published import is_published
from ttn_fast.sources.pictures import SIDE
from ttn_fast.storage.artefact import MANIFEST, Artefact, locate
from ttn_fast.text.targets import Targets
from ttn_fast.text.text_model import TextModel, has_text
from ttn_fast.utils.files import existing
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ahead


class NotApplicable(Exception):
    """Why this run has no such figure. The report prints it in the figure's place."""


class Run:
    """`folder` is what `ttn run` wrote, a MODEL or an INDEX. Where `index` is set, the pictures come from that."""

    def __init__(self, folder: Path) -> None:
        kind = Artefact.read_manifest(folder).kind if locate(existing(folder), MANIFEST).is_file() else None
        self.index = OpenIndex(folder) if kind == "index" else None
        model = folder / "model" if (folder / "model").is_dir() and not kind else folder
        self.model = self.index.model if self.index else Artefact.open(model, "model")
        if is_published(self.model):
            raise InputError(
                f"{folder} was made with a published model, so there is no run to report on. Try `ttn serve`."
            )
        self.name = folder.resolve().parent.name if folder.resolve().name == kind else folder.resolve().name
        self.text_model = TextModel.of(self.model) if has_text(self.model) else None
        self.backend = backend(losses.metric(self.model))
        self.topic_words = getattr(self.text_model.encoder, "topic_words", None) if self.text_model else None
        self.pretrained: str | None = self.model.summary.get("pretrained")
        self.is_caffenet = ModelSettings.stored(self.model.settings).is_caffenet
        self.targets, self.why_no_corpus = _training_data(self.model)
        if not self.targets and not kind and (folder / "index").is_dir():
            self.index = OpenIndex(folder / "index")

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
            "held-out loss": summary.get("held_out_loss"),
            "images a second": summary.get("images_per_second"),
            "parameters": summary.get("parameters"),
        }
        return {name: value for name, value in facts.items() if value is not None}

    def settings(self) -> dict[str, Any]:
        earlier = [self.targets.corpus.artefact, self.targets.artefact] if self.targets else []
        settings = {name: value for stage in earlier for name, value in stage.settings.items() if "." in name}
        return settings | self.model.settings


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

    @property
    def title(self) -> str:
        name = self.row["title"] or PurePath(self.row["name"]).name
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
    targets: np.ndarray | None  # of each picture's article
    features: dict[str, np.ndarray]

    def take(self, places: np.ndarray) -> list[Picture]:
        return [self.pictures[place] for place in places]


def draw_sample(run: Run, encoder: Encoder, count: int, seed: int) -> Sample:
    """A picture that several articles use is drawn once, or it would be its own nearest neighbour."""
    if run.index:
        numbers = draw(total := run.index.count(), count, seed)
        rows = run.index.rows(numbers.tolist())
        jpegs = _from_index(run.index, rows)
    elif run.targets:
        corpus = run.targets.corpus
        numbers = draw(total := len(corpus), count, seed)
        rows, jpegs = corpus.image_table.take(numbers.tolist()), corpus.jpegs(numbers)
    else:
        raise NotApplicable(f"{run.why_no_corpus} For pictures, run `ttn embed` and report on its INDEX.")
    if not (distinct := {jpeg: place for place, jpeg in enumerate(jpegs) if jpeg}):
        raise NotApplicable("None of the index's pictures can be read any more. Run `ttn embed` again.")
    pictures = [Picture(dict.fromkeys(IMAGE_COLUMNS, "") | rows[place], jpeg) for jpeg, place in distinct.items()]
    targets = run.targets.of_images(numbers[list(distinct.values())]) if run.targets and not run.index else None
    return Sample(pictures, total, total <= count, jpegs.count(b""), targets, _features(encoder, pictures))


def draw(total: int, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(total, min(count, total), replace=False)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:count]


def as_jpeg(square: Image.Image) -> bytes:
    """The image encoder reads JPEGs."""
    square.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()


def _from_index(index: OpenIndex, rows: list[dict[str, Any]]) -> list[bytes]:
    """Empty for a picture that is gone."""

    def read(row: dict[str, Any]) -> bytes:
        try:
            return as_jpeg(row_picture(index.path, row).resize((SIDE, SIDE)))
        except InputError:
            return b""

    jpegs = []
    with Progress("read", len(rows)) as progress:
        for jpeg in map_ahead(read, rows):
            jpegs.append(jpeg)
            progress.advance()
    return jpegs


def _features(encoder: Encoder, pictures: list[Picture]) -> dict[str, np.ndarray]:
    entries = [Entry(picture.row, partial(bytes, picture.jpeg)) for picture in pictures]
    batches = []
    with Progress("embed", len(entries)) as progress:
        for batch, vectors in encoder.encode_layers(entries, LAYERS, refuse_unusable, BATCH_SIZE):
            batches.append(vectors)
            progress.advance(len(batch))
    return {layer: np.concatenate([vectors[layer] for vectors in batches]) for layer in LAYERS}
