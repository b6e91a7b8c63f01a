"""No score rests on pictures that the model trained on, or says nothing of it."""

import shutil

import layouts
import numpy as np
import pytest
from format1.readings import unpacked
from tiny import TINY, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.apps.demo import draw_corpus
from ttn_fast.data.sampler import split
from ttn_fast.models.factory import save_trained_on
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text.targets import Targets

HELD_OUT, TRAINED = 6, 54


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    """Its corpus has another quality than the usual."""
    settings = TINY | {"feed.held_out": 0.1, "ingest.quality": 70}
    ttn_fast.run(source, out := tmp_path_factory.mktemp("run"), settings=settings, device="cpu")
    return out


def copied(run, out, with_list):
    """Its model in `out`: with the list of what it trained on, or as format 1 has it."""
    model, targets = Artefact.open(run / "model", "model"), Targets(run / "targets")
    with open_output(out, "model", False, []) as output:
        for name in model.files.keys() - {"trained_on.npz"}:
            shutil.copy(model.path / name, output.staging)
        if with_list:
            save_trained_on(targets.corpus, split(targets, 0.1, 0)[0], output.staging)
        links = {"targets": out.with_name("targets")}
        return output.publish(Plan(model.settings, Plan.of(model).inputs, links), model.summary).path


@pytest.fixture(params=["alone", "through its targets"])
def model(request, run, tmp_path):
    if request.param != "alone":
        for name in ("corpus", "targets"):
            shutil.copytree(run / name, tmp_path / "own" / name)
    return copied(run, tmp_path / "own/model", request.param == "alone")


@pytest.fixture
def renamed(source, tmp_path):
    """All but one of the training pairs, under other names and in another order."""
    rows = read_jsonl(source)[:0:-1]
    for number, row in enumerate(rows):
        row["image"] = shutil.copy(source.parent / row["image"], tmp_path / f"{number}.jpeg").name
    return write_jsonl(tmp_path / "renamed.jsonl", rows)


def test_only_held_out_and_new_pairs_are_scored(model, run, source, renamed, ttn, tmp_path):
    held_out = [read_jsonl(source)[image] for image in split(Targets(run / "targets"), 0.1, 0)[1] if image]
    fair = write_jsonl(tmp_path / "t.jsonl", [row | {"image": str(source.parent / row["image"])} for row in held_out])
    new = draw_corpus(tmp_path / "new", 12, seed=1)
    expected, left_out = ttn_fast.evaluate_pairs(model, [fair, new]), 59 - len(held_out)
    assert (expected["images"], expected["images_trained_on"], expected["notes"]) == (len(held_out) + 12, 0, [])
    result = ttn_fast.evaluate_pairs(model, [renamed, new])
    assert result | {"notes": []} == expected | {"images_trained_on": left_out}
    assert f"trained on them: {left_out} pictures" in ttn("eval", "pairs", model, renamed).out


def test_a_corpus_of_another_quality_is_checked_by_its_files_while_they_are_there(model, source, tmp_path):
    own = shutil.copytree(source.parent, tmp_path / "source")
    ttn_fast.ingest(own / source.name, tmp_path / "corpus")
    result = ttn_fast.evaluate_pairs(model, tmp_path / "corpus")
    assert (result["images"], result["images_trained_on"], result["images_unchecked"]) == (HELD_OUT, TRAINED, 0)
    shutil.rmtree(own)
    result = ttn_fast.evaluate_pairs(model, tmp_path / "corpus")
    assert (result["images"], result["images_unchecked"]) == (60, 60)
    assert "ingest.quality=70" in result["notes"][0]


def test_nothing_left_is_an_error(ttn, tmp_path):
    status, out, err = ttn("eval", "pairs", unpacked(tmp_path) / "lda/model", tmp_path / "corpus")
    assert (status, out) == (2, "")
    assert "trained on all 12 pictures" in err


def test_a_model_that_cannot_be_checked_says_so(run, source, ttn, tmp_path):
    model = copied(run, tmp_path / "model", with_list=False)
    assert ttn("eval", "pairs", model, source, "--json").json["images_unchecked"] == 60
    assert "Not checked" in ttn("eval", "pairs", model, source).out
    assert "Not checked" in ttn("eval", "folder", model, layouts.folder(tmp_path / "data"), "--layer=fc7").out


def test_wikipedia_leaves_out_what_was_trained_on(model, run, source, tmp_path):
    root, rows = layouts.wikipedia(tmp_path / "set"), read_jsonl(source)
    pictures = sorted(root.glob("images/*/*"))
    trained = [source.parent / rows[image]["image"] for image in split(Targets(run / "targets"), 0.1, 0)[0]]
    shutil.copy(trained[0], pictures[4])
    result = ttn_fast.evaluate_wikipedia(model, root)
    assert result["data"]["pairs"] == 17 and "trained on them: 1 pictures" in result["notes"][0]
    listing = root / "testset_txt_img_cat.list"
    layouts.write_lines(listing, [line for line in listing.read_text().splitlines() if pictures[4].stem not in line])
    assert ttn_fast.evaluate_wikipedia(model, root)["map"] == result["map"]
    list(map(shutil.copy, trained, pictures))
    with pytest.raises(ttn_fast.InputError, match="trained on all 17"):
        ttn_fast.evaluate_wikipedia(model, root)


def test_a_classification_counts_the_pictures_that_were_trained_on(model, source, tmp_path):
    for number, row in enumerate(read_jsonl(source)):
        (folder := tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(source.parent / row["image"], folder)
    notes = ttn_fast.evaluate_folder(model, tmp_path / "data", layers="fc7")["notes"]
    assert any(f"trained on {TRAINED} of these 60 pictures" in note for note in notes)


def test_a_copy_in_a_folder_is_not_both_fitted_and_scored(tmp_path):
    """The features are noise, and each picture is there three times."""
    root = layouts.folder(tmp_path / "data", each=10)
    for file in list(root.glob("*/*")):
        for copy in "ab":
            shutil.copy(file, file.with_stem(file.stem + copy))
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(30, 4096)).repeat(3, axis=0))
    result = ttn_fast.evaluate_folder(tmp_path / "noise.npy", root)
    assert result["accuracy"]["features"] < 70
    assert result["data"]["pictures"] == 30 and any("60 pictures" in note for note in result["notes"])
