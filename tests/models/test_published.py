"""A published model in the place of a MODEL."""

import numpy as np
import pytest
from backbones import JOINT, saved

import ttn_fast


@pytest.fixture
def photos(source):
    return sorted(source.parent.glob("images/*"))[::10]


@pytest.mark.parametrize("kind", JOINT)
def test_a_clip_searches_bare_pictures_by_words(kind, photos, tmp_path, ttn):
    saved(kind, folder := tmp_path / "clip")
    embedded = ttn("embed", folder, *photos, "--out", tmp_path / "index", "--precision", "fp32", "--json").json
    assert (embedded["layers"], embedded["pretrained"]) == ({"joint": 16}, str(folder))
    model, answer = ttn_fast.load(folder, precision="fp32"), ttn_fast.search(tmp_path / "index", text="a red boat")
    distances = 1 - model.embed_images(photos, "joint") @ model.embed_texts("a red boat", "joint")[0]
    assert [hit["row"] for hit in answer["results"]] == distances.argsort().tolist()
    assert [hit["distance"] for hit in answer["results"]] == pytest.approx(np.sort(distances), abs=1e-5)


def test_a_clip_fuses_with_a_corpuss_words_and_has_no_topics(work, source, tmp_path):
    saved("clip", folder := tmp_path / "clip")
    assert ttn_fast.build_index(folder, work / "corpus", tmp_path / "index")["articles"] == 60
    searcher = ttn_fast.Searcher(tmp_path / "index")
    answer = searcher.by_text("sailing boats in the harbour", k=1)
    assert (answer["measure"], answer["results"][0]["name"][:10]) == ("fused", "images/sea")
    assert searcher.by_row(0, find="articles")["measure"] == "cosine"
    assert ttn_fast.evaluate_pairs(folder, source)["layer"] == "joint"
    with pytest.raises(ttn_fast.InputError, match="no run to report on"):
        ttn_fast.write_report(tmp_path / "index", tmp_path / "report.html")
    with pytest.raises(ttn_fast.InputError, match="is a published model"):
        ttn_fast.export_model(folder, tmp_path / "model.onnx")
    with pytest.raises(ttn_fast.InputError, match="has no topics"):
        searcher.by_text("boat", by="topics")
    with pytest.raises(ttn_fast.InputError, match="has no layer fc7, only pool5, joint"):
        ttn_fast.build_index(folder, work / "corpus", tmp_path / "other", layer="fc7")


def test_an_image_model_searches_by_picture_and_its_folder_may_move_but_not_change(photos, tmp_path):
    saved("registers", tmp_path / "a/backbone")
    assert list(ttn_fast.build_index(tmp_path / "a/backbone", photos, tmp_path / "a/index")["layers"]) == ["pool5"]
    index = (tmp_path / "a").rename(tmp_path / "b") / "index"
    assert ttn_fast.search(index, image=photos[3])["results"][0]["row"] == 3
    with pytest.raises(ttn_fast.InputError, match="has no text side"):
        ttn_fast.search(index, text="boat")
    saved("dinov2", tmp_path / "b/backbone")
    with pytest.raises(ttn_fast.InputError, match="has changed"):
        ttn_fast.search(index, image=photos[3])
