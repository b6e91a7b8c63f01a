import importlib
import json
from pathlib import Path

import layouts
import pytest
from click.testing import CliRunner
from PIL import Image
from tiny import TINY_FLAGS

import ttn_fast
from ttn_fast.evaluate import datasets


@pytest.fixture
def script(work, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/paper")

    def run(name, *arguments, status=0):
        usual = [work / "corpus", "--out", tmp_path / "out", *TINY_FLAGS, "--set=topics.passes=1", "--device=cpu"]
        ended = CliRunner().invoke(
            importlib.import_module(name).main, list(map(str, [*usual, *arguments])), catch_exceptions=False
        )
        assert ended.exit_code == status, ended.output
        return ended.output

    return run


def test_table1_and_the_sweep_share_a_model_and_repeat_nothing(script, tmp_path, monkeypatch):
    voc, out, table1 = layouts.voc(tmp_path / "voc"), tmp_path / "out", importlib.import_module("table1")
    monkeypatch.setattr(table1, "PAPER", {each: table1.PAPER[each] for each in [("lda", 40), ("word2vec", 300)]})
    script("table1", voc, "--only=word2vec-300")
    assert [path.name for path in out.iterdir()] == ["word2vec-300"]
    assert ttn_fast.load(out / "word2vec-300/model").embed_texts("boat").shape == (1, 300)

    printed = script("table1", voc)
    assert "Shortened: 4 steps of 16 with the `small` recipe" in printed and "the paper's, " not in printed
    record, alone = json.loads((out / "table1.json").read_text()), ttn_fast.evaluate_voc_svm(out / "lda-40/model", voc)
    assert list(record["map"]) == ["lda-40", "word2vec-300"]
    assert record["map"]["lda-40"].items() < alone["map"].items()

    assert script("figure7", voc, "--topics=40", "--topics=3").count("Training for") == 1
    sweep = json.loads((out / "figure7.json").read_text())["map"]
    assert (list(sweep), sweep["40"]["val"]) == (["3", "40"], alone["val_map"]["fc7"])
    assert Image.open(out / "figure7.png").width > 500
    again = script("table1", voc)
    assert "Training" not in again and "Fitting" not in again

    monkeypatch.setattr(datasets, "_VOC_CLASSES", 3)
    monkeypatch.setattr(datasets, "_VOC_SIZES", dict.fromkeys(["train", "val", "test"], 12))
    (voc / "README").touch()  # other data, so a new process scores it again
    importlib.import_module("study")._fingerprint.cache_clear()
    assert "the paper's, lda-40 47.4 48.1 48.5" in " ".join(script("table1", voc).split())


def test_a_wrong_layout_is_refused_before_any_training(script, tmp_path):
    assert "lacks JPEGImages/" in script("table1", tmp_path, status=2)
    assert "lacks ClassName.txt" in script("all_tables", "--sun397", tmp_path, status=2)
    assert not (tmp_path / "out").exists()


def test_all_tables_runs_what_has_data_and_names_the_rest(script, tmp_path):
    sets = "--sun397", layouts.sun397(tmp_path / "sun"), "--wikipedia", layouts.wikipedia(tmp_path / "wikipedia")
    assert "without data: tables2and3, table5, " in script("all_tables", *sets)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.json")) == ["table4.json", "table8.json"]
    assert "untrained" in (tmp_path / "out/table8.txt").read_text()


def test_all_tables_fine_tunes_and_pre_trains_six_layers_with_the_given_recipe(script, tmp_path):
    sets = "--voc", layouts.voc(tmp_path / "voc"), "--stl10", layouts.stl10(tmp_path / "stl")
    assert "lacks Annotations/" in script("all_tables", *sets, status=2)
    skipped = [f"--skip={name}" for name in ("tables2and3", "table6-finetuned", "table7", "table1", "figure7")]
    script("all_tables", *sets, *skipped, "--recipe=small", "--set-tuning=train.steps=2")
    tuned, stl = (json.loads((tmp_path / f"out/{name}.json").read_text()) for name in ("table5", "table6-svm"))
    assert tuned["shortened"].startswith("4 steps of 16") and tuned["shortened"].endswith("120,000 steps")
    six = json.loads((tmp_path / "out/six-layer/lda-40/model/manifest.json").read_text())
    assert (six["settings"]["model.backbone"], stl["training"]["recipe"]) == ("caffenet-6", "small")
