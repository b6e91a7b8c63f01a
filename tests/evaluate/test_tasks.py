import layouts
import numpy as np
import pytest

import ttn_fast
from ttn_fast.evaluate import datasets, svm
from ttn_fast.evaluate.result import Result, table

LAYERS = ["max5", "pool5", "fc6", "fc7"]


def npy(path, rows):
    np.save(path, rows)
    return path


@pytest.mark.parametrize(
    ("task", "metric"), [("voc-svm", "map"), ("sun397", "accuracy"), ("stl10", "accuracy"), ("folder", "accuracy")]
)
def test_a_model_tells_the_scenes_apart(ttn, work, tmp_path, task, metric):
    root = getattr(layouts, task.removesuffix("-svm"))(tmp_path / "data")
    result = ttn("eval", task, work / "model", root, "--json").json
    assert list(result[metric]) == LAYERS
    assert min(result[metric].values()) > 90
    assert (result["task"], result["paper"], result["official_data"], result["shortened"]) == (task, {}, False, None)


def test_the_table_has_classes_the_untrained_network_and_the_protocol(ttn, work, tmp_path):
    out = ttn("eval", "voc-svm", work / "model", layouts.voc(tmp_path), "--layer=fc7", "--untrained").out
    assert [line.split()[0] for line in out.splitlines()[1:6]] == [*layouts.CLASSES, "this", "untrained"]
    assert "11-point AP" in out and "not the full official set" in out and "the paper's," not in out


def test_the_papers_figures_appear_only_on_the_official_set(ttn, work, tmp_path, monkeypatch):
    arguments = "eval", "voc-svm", work / "model", layouts.voc(tmp_path), "--layer=fc7", "--layer=max5"
    monkeypatch.setattr(datasets, "_VOC_CLASSES", 3)
    monkeypatch.setattr(datasets, "_VOC_SIZES", {"train": 12, "val": 12, "test": 13})
    assert ttn(*arguments, "--json").json["paper"] == {}
    datasets._VOC_SIZES["test"] = 12
    assert ttn(*arguments, "--json").json["paper"]["Wikipedia"] == {"fc7": 55.8}
    assert "the paper's, Wikipedia 55.8 -" in " ".join(ttn(*arguments).out.split())


def test_voc_by_hand_with_a_difficult_object(tmp_path):
    """Of four seas in test, one looks like a city. Unless it is marked difficult, it ties with four real cities."""
    features = np.eye(3)[np.arange(36) // 3 % 3]
    features[5] = [1, 0, 0]
    arguments = npy(tmp_path / "own.npy", features), layouts.voc(tmp_path / "voc")
    assert ttn_fast.evaluate_voc_svm(*arguments)["per_class"]["city"] == {"features": 80}
    listing = tmp_path / "voc/ImageSets/Main/city_test.txt"
    listing.write_text(listing.read_text().replace("000005 -1", "000005  0"))
    assert ttn_fast.evaluate_voc_svm(*arguments)["per_class"]["city"] == {"features": 100}


def test_joined_features_know_what_neither_does_alone(tmp_path):
    labels, root = np.repeat(np.arange(4), 5), layouts.folder(tmp_path / "data")
    for number in range(5):
        layouts.saved(root / f"woods/{number}.jpg", "forest", number)
    high, low = npy(tmp_path / "high.npy", labels[:, None] // 2), npy(tmp_path / "low.npy", labels[:, None] % 2)
    assert ttn_fast.evaluate_folder(high, root)["accuracy"]["features"] <= 50
    assert ttn_fast.evaluate_folder(high, root, join=low)["accuracy"] == {"features": 100}


def test_two_models_are_joined_layer_by_layer(work, vector_work, tmp_path, monkeypatch):
    widths, costs = set(), svm.costs
    monkeypatch.setattr(svm, "costs", lambda width: widths.add(width) or costs(width))
    join = [vector_work / "model", npy(tmp_path / "own.npy", np.ones((15, 7)))]
    result = ttn_fast.evaluate_folder(work / "model", layouts.folder(tmp_path / "data"), layers="fc7", join=join)
    assert 32 + 32 + 7 in widths
    assert sum("Joined" in note for note in result["notes"]) == 2


def test_noise_scores_near_chance_so_no_test_picture_is_fitted(tmp_path):
    random = np.random.default_rng(0)
    for evaluate, root, pictures in [
        (ttn_fast.evaluate_folder, layouts.folder(tmp_path / "folder", each=10), 30),
        (ttn_fast.evaluate_sun397, layouts.sun397(tmp_path / "sun"), 27),
        (ttn_fast.evaluate_stl10, layouts.stl10(tmp_path / "stl"), 30),
        (ttn_fast.evaluate_voc_svm, layouts.voc(tmp_path / "voc"), 36),
    ]:
        result = evaluate(npy(tmp_path / "noise.npy", random.normal(size=(pictures, 4096))), root)
        assert result.get("map", result.get("accuracy"))["features"] < 70


def test_sun397_fits_on_two_fifths_and_says_when_it_is_shortened(tmp_path, monkeypatch):
    sizes, decisions = [], svm.decisions
    monkeypatch.setattr(svm, "decisions", lambda *given: sizes.append(len(given[0])) or decisions(*given))
    features = npy(tmp_path / "own.npy", np.eye(3).repeat(9, axis=0))
    result = ttn_fast.evaluate_sun397(features, layouts.sun397(tmp_path / "sun"), partitions=2)
    assert (sizes, result["partitions"]) == ([6, 6], {"features": [100, 100]})
    assert "Shortened: 2 of the protocol's 3 partitions." in table(result)


def test_each_stl10_fold_fits_on_its_own_pictures(tmp_path):
    features = np.eye(3)[np.arange(30) % 3]
    features[9:18] = np.roll(features[9:18], 1, axis=1)  # the second fold learns every class wrongly
    result = ttn_fast.evaluate_stl10(npy(tmp_path / "own.npy", features), layouts.stl10(tmp_path / "stl"))
    assert result["folds"] == {"features": [100, 0]}


def test_two_pictures_a_class_are_enough(work, tmp_path):
    result = ttn_fast.evaluate_folder(work / "model", layouts.folder(tmp_path / "data", each=2), layers="fc7")
    assert result["accuracy"]["fc7"] > 80


def test_wikipedia_retrieval_beats_the_untrained_network(ttn, work, tmp_path):
    result = ttn("eval", "wikipedia", work / "model", layouts.wikipedia(tmp_path), "--untrained", "--json").json
    assert list(result["map"]) == ["image_query", "text_query"]
    assert min(result["map"].values()) > 85
    assert max(result["untrained"].values()) < 60


def test_wikipedia_directions_by_hand(work, tmp_path, monkeypatch):
    """Texts of two classes, and images that are all nearer to the first. Only a text query can order them."""
    root = layouts.wikipedia(tmp_path, each=1)
    listing = root / "testset_txt_img_cat.list"
    layouts.write_lines(listing, listing.read_text().splitlines()[:2])
    texts = ttn_fast.load(work / "model").embed_texts(["boat sail harbour wave", "tree pine timber moss"])
    images = np.array([[0.9, 0.1], [0.7, 0.3]]) @ texts
    monkeypatch.setattr("ttn_fast.evaluate.retrieval.extract", lambda *_: {"prob": images})
    assert ttn_fast.evaluate_wikipedia(work / "model", root)["map"] == {"image_query": 75, "text_query": 100}


def test_word_vectors_retrieve_by_cosine(vector_work, tmp_path):
    assert "by cosine" in ttn_fast.evaluate_wikipedia(vector_work / "model", layouts.wikipedia(tmp_path))["protocol"]


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        (np.ones((14, 2)), "each of the 15 pictures. Found float64 [14, 2]"),
        (np.full((15, 2), "a"), "Found <U1"),
        (np.full((15, 2), None), "Found other content"),  # a pickle
        (np.where(np.eye(15, 1, -4), np.nan, 1), "in the rows 4"),
    ],
)
def test_unusable_features_are_refused(ttn, work, tmp_path, rows, told):
    root = layouts.folder(tmp_path / "data")
    status, _, err = ttn("eval", "folder", work / "model", root, "--join", npy(tmp_path / "own.npy", rows))
    assert status == 2 and told in err


@pytest.mark.parametrize(
    ("flag", "told"), [("--layer=conv9", "max5, pool5"), ("--seed=-1", "seed"), ("--join=gone.npy", "does not exist")]
)
def test_wrong_options_are_refused(ttn, work, tmp_path, flag, told):
    status, _, err = ttn("eval", "folder", work / "model", layouts.folder(tmp_path), flag)
    assert status == 2 and told in err


def test_an_undefined_score_is_null():
    result = Result(task="t", metric="map", scores={"a": 1}, per_class={"cat": {"a": np.nan}}, protocol="", data={})
    assert result.as_json()["per_class"] == {"cat": {"a": None}}
    assert list(table(result.as_json()))[1].split() == ["cat", "-"]
