"""Small inputs that many tests share."""

import json
import pickle
import struct
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import ttn_fast
from ttn_fast.corpus.store import Corpus
from ttn_fast.sources import open_source
from ttn_fast.sources.base import ReadOptions
from ttn_fast.storage.artefact import Artefact

TINY = {
    "topics.count": 6,
    "model.channels": [16, 16, 16, 16, 32],
    "model.hidden": 32,
    "model.dropout": 0.1,
    "model.crop_size": 67,
    "model.image_size": 80,
    "train.batch_size": 16,
    "train.steps": 4,
    "train.warmup": 2,
}
TIMM = TINY | {
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.image_size": 96,
    "model.crop_size": 80,
}
TINY_FLAGS = [f"--set={name}={value}" for name, value in TINY.items()]


def picture(path, seed=0, size=(40, 30), **options):
    """A smooth picture of random colours."""
    path.parent.mkdir(parents=True, exist_ok=True)
    colours = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(path, **options)
    return path


def vast_png(path, side=60_000):
    """Only its header says so."""
    png = picture(path).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    return path


def lay_out(root, files):
    """Text files, and pictures where the text is None."""
    for seed, (name, text) in enumerate(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(root / name, seed) if text is None else (root / name).write_bytes(text.encode())
    return root


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def items(path, **options):
    """All that a reader gives for `path`, pickled there and back as for a worker process."""

    def sent(value):
        return pickle.loads(pickle.dumps(value))

    with TemporaryDirectory() as scratch:
        source = open_source(path, ReadOptions(**options), Path(scratch))
        return [sent(item) for piece in source.pieces for item in sent(source.read or iter)(sent(piece))]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ingested(source, out, **options):
    """Each article's name and text, each image's JPEG, and the drop log."""
    ttn_fast.ingest(source, out, **options)
    corpus = Corpus(Artefact.open(out, "corpus"))
    return (
        [(article["name"], article["text"]) for article in corpus.articles("name", "text")],
        [corpus.jpeg(image) for image in range(len(corpus))],
        [(line["name"], line["reason"]) for line in read_jsonl(out / "dropped.jsonl")],
    )
