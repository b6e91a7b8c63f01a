import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import rel_entr
from tiny import TINY, read_jsonl

import ttn_fast
from ttn_fast.index import format


def found(index, **query):
    results = ttn_fast.search(index, **query)["results"]
    return [hit["name"] for hit in results], [hit["distance"] for hit in results]


def assert_ranked(hits, names, distances):
    order = np.argsort(distances, kind="stable")[: len(hits[0])]
    assert hits[0] == [names[row] for row in order]
    np.testing.assert_allclose(hits[1], distances[order], atol=1e-5)


@pytest.mark.parametrize(
    ("query", "subject"), [("Sailing boats", "sea"), ("telescopes", "space"), ("a rose", "garden")]
)
def test_words_find_their_pictures(work, query, subject):
    names, _ = found(work / "index", text=query, k=5)
    assert [name.split("-")[0] for name in names] == [f"images/{subject}"] * 5


def test_a_result_leaves_out_the_indexs_bookkeeping(work):
    (hit,) = ttn_fast.search(work / "index", text="boat", k=1)["results"]
    assert set(hit) == {"name", "distance", "row", "path", "title", "source", "excerpt"}


def test_each_direction_ranks_by_its_own_kl(work, source):
    model, records = ttn_fast.load(work / "model"), read_jsonl(source)
    names, titles, texts = ([record[key] for record in records] for key in ("image", "title", "text"))
    images, articles = (
        np.load(work / "index/images-prob-00000.npy").astype(float),
        model.embed_texts(texts).astype(float),
    )
    photo = source.parent / names[7]
    text, image = model.embed_texts("snow and pines").astype(float), model.embed_images(photo).astype(float)
    assert_ranked(found(work / "index", text="snow and pines", by="topics"), names, rel_entr(text, images).sum(1))
    assert_ranked(found(work / "index", image=photo), names, rel_entr(image, images).sum(1))
    assert_ranked(found(work / "index", image=photo, find="articles"), titles, rel_entr(articles, image).sum(1))
    assert_ranked(
        found(work / "index", text="snow and pines", by="topics", find="articles"),
        titles,
        rel_entr(text, articles).sum(1),
    )


def test_a_named_gpu_searches_by_the_cuda_kernel(work, host_gpu, monkeypatch):
    def answers(device):
        opened = ttn_fast.Searcher(work / "index", device=device)
        return opened.by_text("snow and pines", by="topics")["results"] + opened.by_row(7, find="articles")["results"]

    expected, launches = answers("cpu"), host_gpu.launches
    stand_in, upload = Mock(type="cuda"), Mock(side_effect=lambda values, device: torch.from_numpy(values.copy()))
    monkeypatch.setattr("ttn_fast.utils.devices.choose_device", lambda name: stand_in)
    monkeypatch.setattr(torch, "tensor", upload)
    assert (answers("auto"), upload.called) == (expected, False)
    host_gpu.install(monkeypatch)
    assert answers("cuda") == [hit | {"distance": pytest.approx(hit["distance"], abs=1e-6)} for hit in expected]
    assert [call.kwargs["device"] for call in upload.mock_calls] == [stand_in] * 2
    assert host_gpu.launches >= launches + 2


def test_other_layers_rank_by_cosine_across_shards(work, source, tmp_path, monkeypatch):
    monkeypatch.setattr(format, "SHARD_BYTES", 1)
    monkeypatch.setattr(format, "_GROUP_ROWS", 7)
    ttn_fast.build_index(
        work / "model", source.parent / "images", tmp_path, layer="pool5", batch_size=9, precision="fp32"
    )
    paths = sorted(source.parent.glob("images/*"))
    vectors = ttn_fast.load(work / "model", precision="fp32").embed_images(paths, "pool5")
    hits = found(tmp_path, image=paths[40], k=1000)
    assert len(hits[0]) == 60
    assert_ranked(hits, list(map(str, paths)), cdist(vectors[40:41], vectors, "cosine")[0])
    with pytest.raises(ttn_fast.InputError, match="--layer prob"):
        found(tmp_path, text="boat")
    with pytest.raises(ttn_fast.InputError, match="holds no articles"):
        found(tmp_path, image=paths[0], find="articles")


@pytest.mark.parametrize(
    ("query", "cause"),
    [("the Quokka xylophones", "does not know quokka, xylophones"), ("of the 12", "stop words"), ("", "no letters")],
)
@pytest.mark.parametrize("by", ["topics", "joint"])
def test_a_query_with_no_word_that_the_model_knows(work, query, cause, by):
    with pytest.raises(ttn_fast.InputError, match=cause):
        found(work / "index", text=query, by=by)


def test_a_work_folder_can_move_but_a_retrained_model_is_refused(work, tmp_path):
    moved = shutil.copytree(work, tmp_path / "moved")
    assert found(moved / "index", text="boat") == found(work / "index", text="boat")
    ttn_fast.train_model(moved / "targets", moved / "model", settings=TINY, overwrite=True)
    with pytest.raises(ttn_fast.InputError, match="Run `ttn embed` again"):
        found(moved / "index", text="boat")


def test_a_text_search_imports_neither_torch_nor_gensim(work):
    command = [sys.executable, "-X", "importtime", "-m", "ttn_fast", "search", work / "index", "--text", "sailed boats"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in finished.stderr.splitlines()}
    assert "images/sea" in finished.stdout
    assert "numba" in imported
    assert not imported & {"torch", "gensim", "sklearn"}


def test_annotate(work, source):
    (image,) = ttn_fast.annotate(work / "model", source.parent / "images/space-005.jpg")["images"]
    assert {"planet", "comet"} <= set(image["words"])
    assert image["topics"][0]["topic"] == ttn_fast.load(work / "model").embed_texts("planet").argmax()


def test_embedding_again_follows_a_renamed_model(work, tmp_path):
    moved = shutil.copytree(work, tmp_path / "moved")
    ttn_fast.build_index((moved / "model").rename(moved / "best"), moved / "corpus", moved / "index")
    assert found(moved / "index", text="boat") == found(work / "index", text="boat")


def test_ignored_words_are_named(work, capsys):
    assert found(work / "index", text="quokka boat") == found(work / "index", text="boat")
    assert "does not know them: quokka." in capsys.readouterr().err
