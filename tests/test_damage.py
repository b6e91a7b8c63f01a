"""A damaged artefact is named, never misread: each kind, each damage, each command that opens it."""

import json
import os
import random
import shutil
import struct
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import layouts
import pytest
import uvicorn
from format1.readings import train_on, unpacked
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from tiny import contents, read_jsonl

import ttn_fast
from ttn_fast import InputError
from ttn_fast.storage import artefact
from ttn_fast.storage.artefact import Artefact, read_sealed, write_sealed
from ttn_fast.storage.checksums import checksums, ends_checksum
from ttn_fast.storage.output import Plan, open_output

EVALUATIONS = {"folder": "folder", "wikipedia": "wikipedia", "sun397": "sun397", "stl10": "stl10"}
EVALUATIONS |= {"stl10-finetune": "stl10", "voc-svm": "voc", "voc-finetune": "voc", "voc-detect": "voc"}
TRAINING = ["train lda/targets --out new", "profile lda/targets --out new"]
SEARCHING = ["search lda/index --text boat", "search lda/index --image query.png", "serve lda/index --port 0"]
SEARCHING += ["report lda/index --out new"]
OPENED_BY = {
    "corpus": ["topics corpus --out new", "embed lda/model corpus --out new", "eval pairs lda/model corpus", *TRAINING],
    "lda/targets": TRAINING,
    "lda/model": [
        "embed lda/model query.png --out new",
        "annotate lda/model query.png",
        "export lda/model --out new",
        "report lda/model --out new",
        "eval pairs lda/model corpus",
        "eval folder glove/model {sets}/folder --join lda/model",
        *(f"eval {task} lda/model {{sets}}/{data} --cache new" for task, data in EVALUATIONS.items()),
        *SEARCHING,
    ],
    "imported/model": ["embed imported/model query.png --out new", "search imported/index --image query.png"],
    "lda/index": ["embed lda/model corpus query.png --out lda/index --layer prob,fc7 --precision fp32", *SEARCHING],
    "export": ["export lda/model --format torch --out export"],
}


def cut_off(file):
    os.truncate(file, file.stat().st_size // 2)


def zeros_at_the_end(file):
    """As a copy leaves it that reserved its space, and was stopped."""
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def edited(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DAMAGE = {  # which file, what happens to it, and what the message says
    "cut-off file": ("largest", cut_off, "is cut off"),
    "missing file": ("largest", Path.unlink, "is missing"),
    "unfinished copy": ("largest", zeros_at_the_end, "is damaged"),
    "cut-off manifest": ("manifest.json", cut_off, "is damaged"),
    "edited manifest": ("manifest.json", edited(settings={"layer": "fc6"}), "is damaged, edited"),
    "newer format": ("manifest.json", edited(format=3), "has format 3, and this ttn-fast reads up to 2"),
}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for name in set(EVALUATIONS.values()):
        getattr(layouts, name)(root / name)
    return root


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked(tmp_path))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)  # or a failure would be a hang
    return tmp_path


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("folder", OPENED_BY)
def test_every_command_names_it_and_changes_nothing(folder, damage, root, sets, ttn, monkeypatch):
    monkeypatch.setattr(artefact, "SMALL_FILE", 0)  # the harder case
    name, harm, message = DAMAGE[damage]
    sizes = Artefact.read_manifest(root / folder).files
    harm(file := Path(folder, max(sizes, key=sizes.get) if name == "largest" else name))
    before = contents(root)
    for command in OPENED_BY[folder]:
        finished = ttn(*(word.format(sets=sets) for word in command.split()))
        assert (finished.status, finished.out) == (2, ""), command
        assert f"{file} {message}" in finished.err, command
    assert contents(root) == before


@pytest.mark.parametrize("folder", [folder for folder in OPENED_BY if folder != "export"])
@pytest.mark.parametrize("has_marker", [True, False], ids=["as written", "copied without hidden files"])
def test_a_missing_manifest(folder, has_marker, root, ttn):
    for name in ["manifest.json"] + [".ttn-output"] * (not has_marker):
        Path(folder, name).unlink()
    for command in OPENED_BY[folder][1:3]:
        finished = ttn(*command.split())
        assert (finished.status, folder in finished.err, "no manifest.json" in finished.err) == (2, True, True), command


@given(st.data())
def test_any_changed_byte_of_a_small_file_is_found(whole, data):
    folder = whole / data.draw(st.sampled_from([*OPENED_BY, "fasttext/targets", "glove/model"]))
    stored = Artefact.read_manifest(folder)
    name = data.draw(st.sampled_from([name for name, size in stored.files.items() if size]))
    content = bytearray((folder / name).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    with TemporaryDirectory() as scratch:
        (shutil.copytree(folder, Path(scratch, "copy")) / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            Artefact.open(Path(scratch, "copy"), stored.kind)


@given(st.data())
def test_an_edited_manifest_is_refused_or_means_the_same(whole, data):
    folder = whole / data.draw(st.sampled_from(list(OPENED_BY)))
    content = (folder / "manifest.json").read_bytes()
    start, new = data.draw(st.integers(0, len(content))), data.draw(st.text('0129.-e",:{}[] \n', max_size=2))
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "manifest.json")
        file.write_bytes(content[:start] + new.encode() + content[start + data.draw(st.integers(0, 3)) :])
        try:
            assert read_sealed(file, "") == read_sealed(folder / file.name, "")
        except InputError as refusal:
            assert str(refusal).startswith(str(file))


@pytest.fixture
def large_files(monkeypatch):
    """Every file counts as large, and has a middle."""
    monkeypatch.setattr(artefact, "SMALL_FILE", 0)

    def flip_a_bit(file, place=-20):
        content = bytearray(Path(file).read_bytes())
        content[place] ^= 1
        Path(file).write_bytes(content)
        manifest = read_sealed(sealed := Path(file).with_name("manifest.json"), "")
        manifest["ends_crc32"][Path(file).name] = ends_checksum(Path(file))
        write_sealed(sealed, manifest)

    return flip_a_bit


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("lda/index/images-prob-00000.npy", "search lda/index --text boat"),
        ("lda/index/images-prob-00000.npy", "serve lda/index --port 0"),
        ("lda/index/images-fc7-00001.npy", "search lda/index --image query.png --layer fc7"),
        ("lda/index/articles-prob-00000.npy", "search lda/index --text boat --find articles"),
        ("lda/index/images.parquet", "search lda/index --text boat"),
        ("lda/model/word_weights.npy", "search lda/index --text boat"),
        ("lda/model/forms.tsv", "search lda/index --text boat"),
        ("fasttext/model/subword_vectors.npy", "annotate fasttext/model query.png"),
        ("lda/targets/has_words.npy", "train lda/targets --out new"),
    ],
)
@pytest.mark.parametrize("format", [1, 2])
def test_a_flipped_bit_in_a_large_file_is_found_when_it_is_read(format, file, command, root, ttn, large_files):
    if format == 2:
        manifest = read_sealed(sealed := Path(file).with_name("manifest.json"), "")
        sums = {name: checksums(sealed.with_name(name))[1] for name in manifest["files"]}
        write_sealed(sealed, manifest | {"sums_crc32": sums})
    content = Path(file).read_bytes()
    large_files(file, content.rindex(b"parquet-cpp") if "parquet" in file else -2)  # which no page's CRC covers
    finished = ttn(*command.split())
    assert (finished.status, f"{file} is damaged" in finished.err) == (2, True)


@given(st.integers(1, 3 * 2**20), st.data())
def test_the_checksum_of_sums_is_as_documented_and_finds_any_flipped_bit(size, data):
    content = bytearray(random.Random(size).randbytes(size))
    end = size - size % 4096
    sums = (sum(struct.unpack_from("<512Q", content, start)) % 2**64 for start in range(0, end, 4096))
    documented = zlib.crc32(b"".join(total.to_bytes(8, "little") for total in sums) + content[end:])
    with TemporaryDirectory() as folder:
        with open_output(folder, "index", False, reads=[]) as output:
            (output.staging / "shard").write_bytes(content)
            stored = output.publish(Plan({}, {}), {})
        assert stored.sums_crc32 == {"shard": documented}
        stored.check_content("shard", memoryview(content))
        content[data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
        with pytest.raises(InputError, match="shard is damaged"):
            stored.check_content("shard", memoryview(content))


def test_a_search_does_not_read_the_layers_that_it_does_not_search(root, ttn, large_files):
    large_files("lda/index/images-fc7-00000.npy"), large_files("lda/index/articles-prob-00000.npy")
    assert ttn("search", "lda/index", "--text", "boat").status == 0


def test_an_open_index_checks_the_files_that_it_opened(root, large_files):
    searcher = ttn_fast.Searcher("lda/index")
    ttn_fast.build_index("lda/model", "query.png", "lda/index", overwrite=True)
    assert len(searcher.by_text("boat", k=99)["results"]) == 12


def test_weights_are_checked_whole_however_large(root, ttn, monkeypatch):
    monkeypatch.setattr(artefact, "SMALL_FILE", 0)
    with Path("lda/model/model.safetensors").open("rb+") as file:
        file.seek(-4200, os.SEEK_END), file.write(b"\1")
    assert not Artefact.read_manifest(root / "lda/model").damage("quick")
    assert "model.safetensors is damaged" in ttn("annotate", "lda/model", "query.png").err


def test_what_a_later_release_adds_to_a_manifest(root):
    record = read_sealed(manifest := root / "corpus/manifest.json", "")
    write_sealed(manifest, record | {"later": 1})
    assert Artefact.open("corpus", "corpus").summary["articles"] == 12
    write_sealed(manifest, record | {"kind": "later"})
    with pytest.raises(InputError, match="Upgrade"):
        Artefact.open("corpus", "corpus")


def test_a_report_says_why_it_does_without_a_damaged_corpus(root, ttn):
    cut_off(Path("corpus/images-00000.bin"))
    assert ttn("report", "lda/model", "--out", "report.html").status == 0
    assert "images-00000.bin is cut off" in Path("report.html").read_text()


def newer_checkpoint(file):
    save_file(load_file(file), file, {"ttn-fast": "3"})


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("run.json", cut_off, "run.json is damaged"),
        ("run.json", Path.unlink, "run.json is missing"),
        ("run.json", edited(recipe="paper"), "run.json is damaged, edited"),
        ("run.json", edited(format=3), "run.json has format 3"),
        ("checkpoints/step-000000004.safetensors", newer_checkpoint, "4.safetensors has format 3"),
    ],
)
def test_an_unfinished_run_is_neither_resumed_nor_discarded(name, harm, message, root):
    harm(root / "stopped" / name)
    before = contents(root)
    with pytest.raises(InputError, match=message):
        train_on(root, "stopped")
    assert contents(root) == before


def test_a_damaged_log_costs_only_its_lines(root, capsys):
    zeros_at_the_end(log := root / "stopped/metrics.jsonl")
    assert train_on(root, "stopped")["steps"] == 6
    assert "metrics.jsonl is cut off or damaged" in capsys.readouterr().err
    assert [line["step"] for line in read_jsonl(log) if line["step"] != 2] == [1, 5, 6]


def test_training_again_mends_the_weights_from_the_checkpoint(root, capsys):
    before = (weights := root / "lda/model/model.safetensors").read_bytes()
    zeros_at_the_end(weights)
    train_on(root, "lda/model")
    assert "model.safetensors is damaged" in capsys.readouterr().err
    assert weights.read_bytes() == before
