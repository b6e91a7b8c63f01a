"""How artefacts.zip and expected.json were made: `PYTHONPATH=tests python -m format1.make`.

They stand for what users have on their disks, so after the release that brought their format they never change.
"""

import io
import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import backbones
import caffe_files
import pyarrow as pa
import pyarrow.parquet as pq
from format1.readings import ARCHIVE, EXPECTED, METHODS, READINGS, unpacked
from PIL import Image
from tiny import read_jsonl

import ttn_fast
from ttn_fast.apps.demo import draw_corpus
from ttn_fast.config import recipes
from ttn_fast.corpus import store
from ttn_fast.index import format
from ttn_fast.train.trainer import Trainer

TINY = {"model.channels": [4, 4, 4, 4, 8], "model.hidden": 8, "model.image_size": 72, "model.crop_size": 67}
TINY |= {"train.steps": 20, "train.batch_size": 8, "train.warmup": 1, "train.precision": "fp32", "feed.held_out": 0.0}
NETWORKS = {  # with each text model, another network or optimiser
    "lda": {"train.optimizer": "sgd", "train.schedule": "step", "train.mixup": False, "train.log_every": 1},
    "word2vec": {"model.backbone": "caffenet", "model.average_flip": False},
    "doc2vec": {"model.backbone": "caffenet-6"},
    "fasttext": {},
    "glove": {"model.backbone": "backbone", "model.image_size": 70, "model.crop_size": 70},
}


def write_source():
    """The pictures are inside the table, so that no artefact holds a path of this machine."""
    rows = read_jsonl(draw_corpus(Path("drawn"), 13))
    Image.open(Path("drawn", rows.pop()["image"])).resize((48, 36)).save("query.png")
    for row in rows:
        Image.open(Path("drawn", row["image"])).resize((32, 32)).save(content := io.BytesIO(), "PNG")
        row["image"] = {"bytes": content.getvalue(), "path": Path(row["image"]).name}
    rows.append({"title": "No picture", "text": "This one is dropped.", "image": None})
    pq.write_table(pa.Table.from_pylist(rows), "articles.parquet")


def train(targets, out, changes):
    """Returns every setting, so that resuming does not depend on what a recipe will say."""
    recipe = recipes.resolve("small", TINY | changes)
    settings = recipe.model.by_name() | recipe.feed.by_name() | recipe.train.by_name()
    with suppress(KeyboardInterrupt):
        ttn_fast.train_model(targets, out, settings=settings, device="cpu")
    return settings


def train_and_stop(targets, out):
    def step(trainer, *batch, learning_rate, take=Trainer.step):
        if trainer.network.step == 4:
            raise KeyboardInterrupt
        return take(trainer, *batch, learning_rate=learning_rate)

    with mock.patch.object(Trainer, "step", step):
        return train(targets, out, {"train.steps": 6, "train.checkpoint_every": 2, "train.log_every": 1})


@mock.patch.object(store, "SHARD_BYTES", 20_000)
@mock.patch.object(format, "SHARD_BYTES", 300)
def write_artefacts():
    ttn_fast.ingest("articles.parquet", "corpus", settings={"ingest.quality": 50})
    backbones.saved("dinov2", Path("backbone"))
    settings = {}
    for method, network in NETWORKS.items():
        ttn_fast.fit_topics("corpus", f"{method}/targets", settings={"topics.method": method, "topics.count": 4})
        settings[f"{method}/model"] = train(f"{method}/targets", f"{method}/model", network)
        if method != "lda":
            shutil.rmtree(f"{method}/model/checkpoints")
    settings["stopped"] = train_and_stop("lda/targets", "stopped")
    Path("settings.json").write_text(json.dumps(settings))

    Path("tiny.caffemodel").write_bytes(caffe_files.caffemodel(caffe_files.caffenet((4, 4, 4, 4, 4), hidden=8)))
    ttn_fast.import_model("tiny.caffemodel", "imported/model")
    for name in [*METHODS, "imported"]:
        options = {"layer": ["prob", "fc7"], "float16": name == "word2vec", "precision": "fp32", "device": "cpu"}
        ttn_fast.build_index(f"{name}/model", "corpus", f"{name}/index", **options)
    ttn_fast.export_model("lda/model", "export", format="torch")


def main():
    if ARCHIVE.exists():
        sys.exit(f"{ARCHIVE} exists, and every later release must open it as it is.")
    with TemporaryDirectory() as folder, chdir(folder):
        write_source()
        write_artefacts()
        for left_out in ["drawn", "backbone", *Path().rglob("tensorboard")]:  # its files are named after the machine
            shutil.rmtree(left_out)
        Path("articles.parquet").unlink(), Path("tiny.caffemodel").unlink()
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip")
    lines = []
    for name, read in READINGS.items():
        with TemporaryDirectory() as folder:
            rounded = json.loads(json.dumps(read(unpacked(Path(folder)))), parse_float=lambda x: round(float(x), 5))
            lines.append(f"{json.dumps(name)}: {json.dumps(rounded)}")
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
