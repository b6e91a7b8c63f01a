"""A result is up to date when all that it was made from is the same, and only then."""

import dataclasses
import json
import shutil

import pytest
from backbones import HEAD, saved
from format1.readings import train_on, unpacked
from tiny import TINY, contents, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast import InputError
from ttn_fast.apps.demo import draw_corpus
from ttn_fast.config import setting
from ttn_fast.config.settings import IngestSettings, ModelSettings, TopicSettings, TrainSettings
from ttn_fast.index.build import IndexSettings
from ttn_fast.sources import base
from ttn_fast.storage.artefact import Artefact, read_sealed, write_sealed
from ttn_fast.storage.checksums import ends_checksum
from ttn_fast.storage.output import Plan, open_output

TOPICS = {"topics.count": 4}


@pytest.fixture
def root(tmp_path):
    """What format 1 left on users' disks."""
    return unpacked(tmp_path / "root")


@pytest.fixture
def table(tmp_path):
    return draw_corpus(tmp_path / "source", 12)


def run(table, **options):
    ttn_fast.run(table, out := table.parents[1] / "out", settings=TINY, device="cpu", **options)
    return (out / "model/model.safetensors").read_bytes()


def republish(folder, kind, plan=None, **changed_files):
    """The same files, as a command would publish them again."""
    stored = Artefact.read_manifest(folder)
    with open_output(folder, kind, True, reads=[]) as output:
        for name in stored.files:
            shutil.copyfile(stored.path / name, output.staging / name)
        for name, content in changed_files.items():
            (output.staging / name).write_text(content)
        return output.publish(plan or Plan.of(stored), stored.summary)


def same_topics_of(corpus, root):
    """Refitting gives the very same bytes only on the machine that first fitted them."""
    settings = Artefact.read_manifest(root / "lda/targets").settings
    plan = Plan(settings, {"corpus": corpus.fingerprint}, {"corpus": corpus.path})
    republish(root / "lda/targets", "targets", plan)


def test_other_pictures_under_the_same_texts_train_again(table):
    before, rows = run(table), read_jsonl(table)
    write_jsonl(table, [row | {"image": other["image"]} for row, other in zip(rows, rows[::-1], strict=True)])
    assert run(table, overwrite=True) != before


def test_a_source_that_is_only_touched_trains_nothing(table, capsys):
    run(table)
    (table.parent / read_jsonl(table)[0]["image"]).touch()
    capsys.readouterr()
    run(table, overwrite=True)
    assert capsys.readouterr().err.count("is up to date") == 3


def test_format_1_is_up_to_date_and_gains_only_what_an_upload_needs(root, capsys):
    before = contents(root)
    ttn_fast.fit_topics(root / "corpus", root / "lda/targets", settings=TOPICS)
    train_on(root, "lda/model")
    ttn_fast.export_model(root / "lda/model", root / "export", format="torch")
    assert capsys.readouterr().err.count("is up to date") == 3
    for name in "README.md", ".gitignore":
        (root / "lda/model" / name).unlink()
    assert contents(root) == before


def test_a_run_on_the_first_releases_defaults_is_up_to_date(root, capsys):
    few = {"train.steps": 1, "train.batch_size": 2}
    first = {"model.channels": [48, 96, 128, 128, 128], "feed.held_out": 0.02}
    for settings in few | first, few:
        ttn_fast.train_model(root / "lda/targets", root / "new", settings=settings, device="cpu")
    assert capsys.readouterr().err.count("is up to date") == 1


def embed_again(root):
    ttn_fast.build_index(root / "lda/model", root / "corpus", root / "lda/index", layer="prob,fc7", precision="fp32")


@pytest.mark.parametrize("name", ["targets", "index"])
def test_format_1_gains_the_fast_checksums_once_it_is_checked_whole(name, root):
    before, files = Artefact.open(folder := root / "lda" / name, name), contents(folder)
    ttn_fast.fit_topics(root / "corpus", root / "lda/targets", settings=TOPICS, overwrite=True)
    embed_again(root)
    after = Artefact.open(folder, name, "fast")
    assert not before.sums_crc32 and after.sums_crc32.keys() == after.files.keys()
    assert dataclasses.replace(after, sums_crc32={}) == before
    assert {file.name for file, _ in contents(folder).items() ^ files.items()} == {"manifest.json"}
    assert ttn_fast.search(root / "lda/index", text="boat")["results"]


def test_damage_is_not_sealed_into_the_fast_checksums(root, monkeypatch):
    """In the middle of a large file, where the quick check does not look."""
    monkeypatch.setattr("ttn_fast.storage.artefact.SMALL_FILE", 0)
    (shard := root / "lda/index/images-prob-00000.npy").write_bytes(shard.read_bytes()[:-4] + b"1234")
    manifest = read_sealed(shard.with_name("manifest.json"), "")
    manifest["ends_crc32"][shard.name] = ends_checksum(shard)
    write_sealed(shard.with_name("manifest.json"), manifest)
    with pytest.raises(InputError, match=r"images-prob-00000\.npy is damaged"):
        embed_again(root)
    assert not Artefact.read_manifest(root / "lda/index").sums_crc32


def test_format_1_targets_that_are_mended_keep_their_model(root, capsys):
    same_topics_of(Artefact.open(root / "corpus", "corpus"), root)
    train_on(root, "lda/model")
    assert "is up to date" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["lda/model", "stopped"])
def test_a_format_1_run_notices_other_pictures(name, root):
    same_topics_of(republish(root / "corpus", "corpus", other="pictures"), root)
    with pytest.raises(InputError, match="its targets changed"):
        train_on(root, name)


@pytest.mark.parametrize("name", ["lda/model", "new"])
def test_format_1_targets_of_two_corpora_are_told_apart(name, root, tmp_path):
    """Their texts are the same, and so are the fingerprints that format 1 gave them."""
    twin, settings = unpacked(tmp_path / "twin"), json.loads((root / "settings.json").read_text())["lda/model"]
    manifest = read_sealed(twin / "lda/targets/manifest.json", "")
    manifest["inputs"]["corpus"]["fingerprint"] = republish(twin / "corpus", "corpus", other="pictures").fingerprint
    write_sealed(twin / "lda/targets/manifest.json", manifest)
    ttn_fast.train_model(root / "lda/targets", root / name, settings=settings, device="cpu")
    with pytest.raises(InputError, match="its corpus changed"):
        ttn_fast.train_model(twin / "lda/targets", root / name, settings=settings, device="cpu")


def test_a_backbone_counts_by_its_files_and_not_by_its_folder(root, capsys):
    def train(backbone):
        settings = HEAD | {"model.backbone": str(root / backbone), "train.steps": 2, "feed.held_out": 0.0}
        ttn_fast.train_model(root / "lda/targets", root / "new", settings=settings, device="cpu")

    saved("dinov2", root / "here")
    train("here")
    (root / "here").rename(root / "there")
    train("there")
    assert "is up to date" in capsys.readouterr().err
    (root / "there/config.json").write_text((root / "there/config.json").read_text() + " ")
    with pytest.raises(InputError, match="its backbone changed"):
        train("there")


@pytest.fixture
def add_setting(monkeypatch):
    """As a later release would, with one more line in the class."""

    def add(section, field):
        grown = dataclasses.make_dataclass("Grown", [("added", int, field)], bases=(section,), frozen=True)
        for name in ("added", "__init__", "__dataclass_fields__"):
            monkeypatch.setattr(section, name, getattr(grown, name), raising=False)

    return add


def test_finished_and_stopped_runs_outlive_a_new_setting(root, add_setting, capsys):
    for section in (TopicSettings, ModelSettings, TrainSettings):
        add_setting(section, setting(1, "A new one."))
    ttn_fast.fit_topics(root / "corpus", root / "lda/targets", settings=TOPICS)
    train_on(root, "lda/model")
    assert capsys.readouterr().err.count("is up to date") == 2
    with pytest.raises(InputError, match=r"train\.added was 1 and is now 2"):
        train_on(root, "stopped", {"train.added": 2})
    train_on(root, "stopped")
    assert "Resuming at step 4" in capsys.readouterr().err


def test_a_new_default_is_not_taken_for_what_an_old_model_had(root, add_setting, capsys):
    add_setting(ModelSettings, setting(1, "A new one, which changes what the default does.", before=0))
    assert ttn_fast.load(root / "lda/model", device="cpu").network.settings.added == 0
    with pytest.raises(InputError, match=r"model\.added was 0 and is now 1"):
        train_on(root, "lda/model", {"model.added": 1})
    train_on(root, "lda/model")
    assert "is up to date" in capsys.readouterr().err


def test_an_unfinished_ingest_outlives_a_new_setting(table, add_setting, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PIECE_RECORDS", 4)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert ttn_fast.ingest(table, tmp_path / "corpus")["unfinished"]
    add_setting(IngestSettings, setting(1, "A new one."))
    monkeypatch.setenv("RANK", "1")
    assert ttn_fast.ingest(table, tmp_path / "corpus")["images"] == 12
    assert not (tmp_path / "corpus/.ttn-ingest").exists()


def test_an_index_outlives_a_new_setting(root, add_setting, capsys):
    add_setting(IndexSettings, setting(1, "A new one."))
    inputs, options = [root / "corpus", picture(root / "new.jpg")], {"layer": "prob,fc7", "precision": "fp32"}
    ttn_fast.build_index(root / "lda/model", inputs, root / "lda/index", **options)
    assert "Embedding 1 picture " in capsys.readouterr().err
