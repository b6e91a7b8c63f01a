import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn_voc import HEIGHT, WIDTH, annotation, draw_voc, save_proposals
from scipy.io import savemat

from ttn_fast.evaluate.datasets import Voc
from ttn_fast.evaluate.detection.boxes import proposal_recall
from ttn_fast.evaluate.detection.scenes import from_mat, read_objects, read_scenes, searched

SHORT = ["--set=detect.short_side=96", "--set=train.optimizer=muon", "--set=train.learning_rate=0.02"]


@pytest.fixture
def voc(tmp_path):
    return draw_voc(tmp_path / "voc")


@pytest.fixture
def detect(ttn, work, voc, tmp_path):
    def run(*flags, steps=2):
        usual = "--cache", tmp_path / "cache", "--device=cpu", f"--set=train.steps={steps}", *SHORT
        return ttn("eval", "voc-detect", work / "model", voc, "--proposals", voc / "proposals", *usual, *flags)

    return run


def scenes_of(root):
    voc = Voc(root)
    return read_scenes(voc.split("test"), root / "Annotations", voc.classes)


def test_it_learns_to_find_objects_in_pictures_it_has_not_seen(detect):
    result = detect("--json", "--set=train.schedule=linear", steps=150).json
    assert result["map"]["detection"] > 80
    assert (list(result["per_class"]), result["proposal_recall"]) == (["blue", "green", "red"], 100)
    assert (result["shortened"], result["paper"]) == ("150 of the protocol's 40,000 steps", {})
    assert "detect.short_side=96" in result["notes"][0]


def test_the_truth_never_joins_the_test_proposals(detect, voc):
    save_proposals(voc / "proposals/voc_2007_test.mat", [[(1, 1, 9, 9)]] * 11 + [[]])
    result = detect("--json", "--untrained").json
    assert (result["map"], result["untrained"], result["proposal_recall"]) == ({"detection": 0}, {"detection": 0}, 0)


def test_a_picture_with_nothing_to_learn_is_counted_and_trains_a_new_run(detect, voc):
    first = detect("--json").json["runs"]
    (voc / "Annotations/000000.xml").write_text(annotation([("red", (1, 1, 9, 9), 1)]))
    (voc / "Annotations/000001.xml").write_text(annotation([]))
    result = detect("--json").json
    assert "only difficult objects or none: 2 pictures" in result["notes"][-1]
    assert result["runs"] != first


def test_annotations_as_they_are_saved(tmp_path):
    (file := tmp_path / "a.xml").write_text(
        """<?xml version="1.0" encoding="UTF-16"?><annotation><size><width>0</width><height>0</height></size>
        <object><name> person\n</name>
          <part><name>hand</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>6</xmax><ymax>6</ymax></bndbox></part>
          <bndbox><ymax>30</ymax><xmax>20.5</xmax><xmin> 1 </xmin><ymin>3</ymin></bndbox></object>
        <object><name>cat</name><difficult>1</difficult>
          <bndbox><xmin>0</xmin><ymin>7</ymin><xmax>41</xmax><ymax>7</ymax></bndbox></object></annotation>""",
        encoding="utf-16",
    )
    found = [each.tolist() for each in read_objects(file, ["cat", "person"], (40, 30))]
    assert found == [[[0, 2, 20.5, 30], [0, 6, 40, 7]], [1, 0], [False, True]]


def test_the_real_annotations_agree_with_the_class_lists(data):
    voc = Voc(data / "voc2007")
    split = voc.split("val")
    for scene, labels in zip(read_scenes(split, voc.root / "Annotations", voc.classes), split.labels, strict=True):
        assert set(scene.objects.classes[~scene.objects.difficult].tolist()) == set(np.flatnonzero(labels == 1))


def test_mat_files_count_from_one_with_y_first_and_follow_their_names(voc, tmp_path):
    scenes, cells = scenes_of(voc)[:2], np.empty((2, 1), object)
    cells[:, 0] = np.array([[2, 3, 50, 120], [1, 1, 1, 1]]), np.array([[1, 1, HEIGHT, WIDTH]])
    savemat(tmp_path / "a.mat", {"boxes": cells, "images": np.array(["000101", "000100"], object)})
    found = [boxes.tolist() for boxes in from_mat(tmp_path / "a.mat", scenes)]
    assert found == [[[0, 0, WIDTH, HEIGHT]], [[2, 1, 120, 50], [0, 0, 1, 1]]]


def test_selective_search_finds_the_objects_and_is_cached(voc, tmp_path, monkeypatch):
    pytest.importorskip("cv2.ximgproc", reason="the `detect` extra is not installed")
    monkeypatch.setattr("ttn_fast.evaluate.detection.scenes._LONGEST", 100)  # so that the boxes are scaled back
    scenes = scenes_of(voc)[:3]
    first = searched(scenes, tmp_path)
    assert proposal_recall(first, [scene.objects for scene in scenes]) == 100
    assert first[0].amax(0)[2:].tolist() == [WIDTH, HEIGHT]
    cut_off, flipped, _ = tmp_path.glob("proposals-*/*.npy")
    cut_off.write_bytes(b"cut off")
    flipped.write_bytes((content := flipped.read_bytes())[:139] + bytes([content[139] ^ 1]) + content[140:])
    assert all(map(torch.equal, searched(scenes, tmp_path), first))
    monkeypatch.setattr("ttn_fast.evaluate.detection.scenes._selective_search", None)
    assert all(map(torch.equal, searched(scenes, tmp_path), first))


def test_without_the_contrib_build_it_says_what_to_install(ttn, work, voc, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setitem(sys.modules, "cv2.ximgproc.segmentation", None)
    refused = ttn("eval", "voc-detect", work / "model", voc, "--cache", tmp_path / "cache")
    assert refused.status == 2 and '".[detect]"' in refused.err and "--proposals" in refused.err


def write(text):
    return lambda path: path.write_text(text)


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("Annotations", shutil.rmtree, ["lacks Annotations/", "Found ImageSets/, JPEGImages/"]),
        ("Annotations/000101.xml", Path.unlink, ["Missing: 1 of the 12", "000101.xml"]),
        ("Annotations/000101.xml", write("<annotation><obj"), ["000101.xml", "unclosed token"]),
        ("Annotations/000101.xml", write("<html/>"), ["holds <html>"]),
        ("Annotations/000101.xml", write(annotation([("cat", (1, 1, 9, 9), 0)])), ["'cat' has no list"]),
        ("Annotations/000101.xml", write(annotation([("red", (9, 1, 1, 9), 0)])), ["object 1 covers none"]),
        ("Annotations/000101.xml", write(annotation([("red", (1, 1, "nan", 9), 0)])), ["object 1 covers none"]),
        ("Annotations/000101.xml", write(annotation([("red", (1, 1, "", 9), 0)])), ["lacks xmax"]),
        ("Annotations/000101.xml", write(annotation([("red", (1, 1, 9, 9), "yes")])), ["not 0 or 1"]),
        ("Annotations/000101.xml", write(annotation([], (500, 300))), ["500×300", "160×96"]),
        ("JPEGImages/000101.jpg", write("no picture"), ["Cannot read 1 of the 12", "000101.jpg"]),
        ("proposals/voc_2007_test.mat", Path.unlink, ["lacks voc_2007_test.mat", "Found voc_2007_trainval.mat"]),
        ("proposals/voc_2007_test.mat", write("text"), ["Expected a MATLAB file"]),
        ("proposals/voc_2007_test.mat", lambda path: save_proposals(path, [[]] * 5), ["for 12 pictures", "Found 5"]),
        ("proposals/voc_2007_test.mat", lambda path: save_proposals(path, [[]], ["000100"]), ["none for 000101"]),
        ("proposals/voc_2007_test.mat", lambda path: save_proposals(path, [[(1, 1, 96, 160)]] * 12), ["y1, x1"]),
        ("proposals/voc_2007_test.mat", lambda path: save_proposals(path, [[(0, 0, 9, 9)]] * 12), ["from 0 to 9"]),
    ],
)
def test_wrong_data_is_refused_before_any_training(detect, voc, tmp_path, name, spoil, words):
    spoil(voc / name)
    refused = detect()
    assert refused.status == 2 and all(each in refused.err for each in words), refused.err
    assert not list(tmp_path.glob("cache/tuned-*"))
