import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import TINY_FLAGS, contents, read_jsonl

import ttn_fast
from ttn_fast.cli.stages import train_lines
from ttn_fast.corpus.ingest import describe


def test_each_stage_prints_one_json_object_with_its_keys(ttn, source, tmp_path):
    corpus, targets, model, index = (tmp_path / name for name in ("corpus", "targets", "model", "index"))
    photo = source.parent / "images/sea-000.jpg"
    for arguments, keys in [
        (["ingest", source, "--out", corpus, "--threads", 1], {"articles", "images", "dropped"}),
        (["topics", corpus, "--out", targets, "--seed", 1, *TINY_FLAGS], {"articles", "vocabulary", "topics"}),
        (["train", targets, "--out", model, "--device", "cpu", *TINY_FLAGS], {"steps", "loss", "images_per_second"}),
        (["embed", model, corpus, photo, "--out", index], {"rows", "dimensions", "skipped"}),
        (["search", index, "--image", photo, "-k", 3, "--find", "articles"], {"results"}),
        (["annotate", model, photo, photo], {"images"}),
        (["eval", "pairs", model, source], {"text_to_image", "image_to_text"}),
    ]:
        assert keys <= set(ttn(*arguments, "--json").json)
        plain = ttn(*arguments)
        assert (plain.status, bool(plain.out)) == (0, True)


def test_summaries_give_each_figure_beside_its_baseline():
    format_1 = {"steps": 200, "loss": 2.0, "images_per_second": None, "held_out_loss": 3.0, "images_held_out": 40}
    result = format_1 | {"kept_step": 120, "baseline_loss": 2.5, "held_out_recall": 0.5, "chance_recall": 0.25}
    assert list(train_lines(result))[1:] == [
        "Kept the weights of step 120, which did best on the held-out pictures.",
        "Held-out loss: 3.000, no better than the 2.500 of always guessing the mean target.",
        "Held-out recall: 50.0% of searches find their picture in the first 10 of 40. Chance would give 25.0%.",
    ]
    assert list(train_lines(format_1))[1:] == ["Kept the weights of step 200, the last.", "Held-out loss: 3.000."]
    assert describe({"articles": 1, "images": 2, "dropped": {}}, Path("c")).startswith("c: 1 article, 2 images.")


def test_run_says_its_recipe_and_skips_what_is_up_to_date(ttn, source, tmp_path):
    first = ttn("run", source, "--out", tmp_path, *TINY_FLAGS, "--json")
    assert "Recipe: small (the corpus has under" in first.err
    before = contents(tmp_path)
    again = ttn("run", source, "--out", tmp_path, *TINY_FLAGS, "--json")
    assert (again.json, again.err.count("is up to date"), contents(tmp_path)) == (first.json, 4, before)


def test_a_run_may_lie_inside_the_site_that_it_reads(ttn, source, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(source.parent / "images", tmp_path / "site"))
    for number, article in enumerate(read_jsonl(source)):
        Path(f"{number}.html").write_text(f'<img src="{Path(article["image"]).name}"><p>{article["text"]}')
    first = ttn("run", ".", "--out", "out", *TINY_FLAGS, "--json")
    assert ttn("report", "out", "--sample=1").status == 0
    again = ttn("run", ".", "--out", "out", *TINY_FLAGS, "--json")
    assert again.status == 0, again.err
    assert again.json["ingest"] == first.json["ingest"] == {"articles": 60, "images": 60, "dropped": {}}


def test_run_embeds_again_after_its_model_trains_on(ttn, source, tmp_path):
    command = ["run", source, "--out", tmp_path, *TINY_FLAGS, "--set", "train.schedule=step"]
    assert ttn(*command).status == ttn(*command, "--set", "train.steps=6").status == 0
    assert ttn("search", tmp_path / "index", "--text", "boat").status == 0


def test_run_keeps_an_index_that_the_user_made_otherwise(ttn, source, tmp_path):
    command = ["run", source, "--out", tmp_path, *TINY_FLAGS]
    ttn(*command)
    ttn(
        "embed", tmp_path / "model", tmp_path / "corpus", "--out", tmp_path / "index", "--precision=fp32", "--overwrite"
    )
    assert "precision was fp32" in ttn(*command).err


def test_the_demo_says_that_it_is_synthetic_and_finds_its_subjects(ttn, tmp_path):
    finished = ttn("demo", "--out", tmp_path, "--json")
    subjects = [{hit["title"].split()[0] for hit in hits} for hits in finished.json["searches"].values()]
    assert subjects == [{"Sea"}, {"Mountains"}, {"Space"}]
    assert "synthetic" in finished.err
    assert "synthetic" in ttn("demo", "--out", tmp_path).out


def test_doctor_reports_a_broken_part_and_checks_the_rest(ttn, monkeypatch):
    assert ttn("doctor", "--json").json["ok"]
    monkeypatch.setitem(sys.modules, "ttn_fast.text.fit", None)
    finished = ttn("doctor")
    assert (finished.status, finished.out.count("FAILED"), finished.out.count(" ok ")) == (1, 1, 5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ingest gone.csv --out new", "gone.csv does not exist"),
        ("ingest {source} --out new --text-column body", "no text column named 'body'"),
        ("ingest {source} --out new --format zip", "Choose from zim"),
        ("ingest {source} --out new --encoding klingon", "--encoding klingon is unknown"),
        ("ingest {source} --out new --threads 0", "threads must be 1 or more"),
        ("ingest {source} --out corpus --set ingest.min_words=5", "ingest.min_words was 1 and is now 5"),
        ("ingest {source} --out model", "holds the output of `ttn train`"),
        ("run {source} --out new --set train.stpes=5", "Did you mean train.steps?"),
        ("run {source} --out new --recipe smal", "Did you mean small?"),
        ("run {source} --out new --device cuda:99", "--device cpu"),
        ("run {source} --out new --seed -1", "seed must be from 0"),
        ("run {source} --out new --set topics.language=xx", "'xx' is unknown"),
        ("ingest {source} {source} --out new", "given twice"),
        ("ingest corpus --out new", "own output"),
        ("ingest https://site.invalid/ --out new", "is a web address"),
        ("topics . --out new", "Did you mean corpus?"),
        ("topics corpus --out corpus --overwrite", "holds the input"),
        ("topics corpus --out new --set topics.language=xx", "'xx' is unknown"),
        ("train corpus --out new", "Give the targets that `ttn topics` wrote"),
        ("embed model gone --out new", "gone does not exist"),
        ("embed model {source} --out new", "No usable image"),
        ("embed model corpus --out new --layer fc9", "Choose from pool5"),
        ("embed model corpus --out index --layer fc7", "layer was prob,joint and is now fc7"),
        ("search index", "exactly one of --text and --image"),
        ("search index --text quokka", "no caption or article has quokka"),
        ("search index --text boat -k 0", "-k must be 1 or more"),
        ("search index --image gone.jpg", "gone.jpg"),
        ("annotate model {source}", "unreadable image"),
        ("eval pairs model gone.csv", "gone.csv does not exist"),
        ("demo --out corpus", "holds something else"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_damages_nothing(
    ttn, work, source, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(shutil.copytree(work, tmp_path / "work"))
    before = contents(tmp_path)
    finished = ttn(*(word.format(source=source) for word in command.split()), "--json")
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err
    assert contents(tmp_path) == before
    assert not (tmp_path / "work/new").exists()


def test_only_topics_can_use_a_text_only_corpus(ttn, source, tmp_path):
    assert ttn("ingest", source, "--out", tmp_path / "corpus", "--text-only").status == 0
    assert ttn("topics", tmp_path / "corpus", "--out", tmp_path / "targets").status == 0
    finished = ttn("train", tmp_path / "targets", "--out", tmp_path / "model")
    assert (finished.status, "--text-only" in finished.err) == (2, True)


def test_a_name_cannot_drive_the_terminal(ttn):
    assert "gone\\x1b[2J.csv" in ttn("ingest", "gone\x1b[2J.csv", "--out", "new").err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ttn_fast", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "torch", "numba", "pyarrow", "PIL", "rich"}


def test_type_checkers_see_every_public_name_where_it_is():
    imports = re.findall(r"from (\S+) import \w+ as (\w+)", Path(ttn_fast.__file__ + "i").read_text())
    found = {(getattr(ttn_fast, name).__module__.removeprefix("ttn_fast"), name) for name in ttn_fast.__all__}
    assert set(imports) == found
