import io
import itertools

import numpy as np
import torch
from PIL import Image
from tiny import TINY, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.config.settings import ModelSettings
from ttn_fast.data.sampler import Sampler, split
from ttn_fast.text.targets import Targets


def test_a_batch_is_the_papers_preprocessing_of_its_ids(work):
    batch = next(ttn_fast.batches(work / "targets", recipe="paper", device="cpu", seed=3, start=2))
    targets = Targets(work / "targets")
    ids, crops, *_ = Sampler(split(targets, 0.02, 3)[0], 128, ModelSettings(), 3).at(2)
    assert batch.ids.tolist() == ids.tolist()
    np.testing.assert_array_equal(batch.targets, np.load(work / "targets/targets.npy")[ids])
    for image, row, (top, left, flipped) in zip(batch.images, ids, crops, strict=True):
        crop = np.asarray(Image.open(io.BytesIO(targets.corpus.jpeg(row))))[top : top + 227, left : left + 227, ::-1]
        expected = (crop[:, ::-1] if flipped else crop) - [104.007, 116.669, 122.679]
        np.testing.assert_allclose(image.permute(1, 2, 0), expected, atol=1e-4)


def test_a_later_start_joins_the_same_stream(work):
    walked = next(itertools.islice(ttn_fast.batches(work / "targets", settings=TINY), 5, None))
    jumped = next(ttn_fast.batches(work / "targets", settings=TINY, loader="cpu", start=5))
    assert all(torch.equal(getattr(walked, name), getattr(jumped, name)) for name in ("images", "targets", "ids"))


def test_whole_articles_are_held_out_and_wordless_ones_left_out(source, tmp_path):
    records = read_jsonl(source)
    paths = [str(source.parent / record["image"]) for record in records]
    rows = [
        {"text": records[i]["text"] if i else "zzyzx of the", "images": paths[2 * i : 2 * i + 2]} for i in range(21)
    ]
    ttn_fast.ingest(write_jsonl(tmp_path / "t.jsonl", rows), tmp_path / "corpus")
    summary = ttn_fast.fit_topics(tmp_path / "corpus", tmp_path / "targets")
    targets = Targets(tmp_path / "targets")
    trained, held_out = split(targets, 0.25, seed=0)
    assert (summary["articles_without_known_words"], len(targets.rows), len(held_out)) == (1, 21, 10)
    assert sorted([*trained, *held_out]) == list(range(2, 42))
    assert not set(trained // 2) & set(held_out // 2)


def test_a_picture_in_two_articles_is_on_one_side_of_the_split(source, tmp_path):
    records = read_jsonl(source)[:20]
    paths = [str(source.parent / record["image"]) for record in records]
    rows = [{"id": i, "text": record["text"], "images": [paths[i], paths[i - 1]]} for i, record in enumerate(records)]
    settings = TINY | {"feed.held_out": 0.5}
    result = ttn_fast.run(write_jsonl(tmp_path / "t.jsonl", rows), tmp_path, settings=settings)["train"]
    targets = Targets(tmp_path / "targets")
    trained, held_out = (targets.corpus.jpegs(side) for side in split(targets, 0.5, seed=0))
    assert held_out and not set(trained) & set(held_out)
    assert (result["images"], result["images_held_out"], result["images_without_known_words"]) == (20, len(held_out), 0)
