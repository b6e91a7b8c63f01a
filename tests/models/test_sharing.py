"""Publishing a MODEL to a stand-in for Hugging Face, and using it by name; and sharing its log."""

import json
import os
import shutil
import socket
import sys
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from backbones import HEAD, saved
from huggingface_hub import HfApi, constants
from local_hub import LocalHub
from runs import ended, python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer
from tiny import contents

import ttn_fast
from ttn_fast import InputError
from ttn_fast.storage.artefact import Artefact, digest
from ttn_fast.train.metrics import Metrics

NAME = "ada/boats"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process and its children know no other Hub, cache or token."""
    server, home = LocalHub(), tmp_path / "huggingface"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    for name, value in {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.chdir(tmp_path)
    yield server
    stop(server)


@pytest.fixture
def photos(source):
    return sorted(source.parent.glob("images/*"))[::10]


def stop(hub):
    hub.shutdown()
    hub.server_close()


def upload(hub, folder):
    (api := HfApi(endpoint=hub.url)).create_repo(NAME, exist_ok=True)
    return api.upload_folder(repo_id=NAME, folder_path=folder, delete_patterns="*").oid


def files_of(folder):
    return {name.as_posix(): content for name, content in contents(folder).items()}


def with_manifest(files, change):
    manifest = json.loads(files["manifest.json"])
    version, _ = manifest.pop("format"), manifest.pop("checksum")
    change(manifest)
    return files | {"manifest.json": json.dumps(manifest | {"format": version, "checksum": digest(manifest)}).encode()}


def test_a_model_is_published_loaded_by_name_and_searched_with(hub, work, photos, ttn):
    model = shutil.copytree(work / "model", "out/model")
    Path(model, "report.html").write_text("private pictures")
    with python("-m", "huggingface_hub.cli.hf", "upload", NAME, model) as process:
        ended(process)
    listed = {*Artefact.open(model, "model").files, "manifest.json"}
    assert set(hub.files(NAME)) == listed | {"README.md", ".gitignore", ".gitattributes"}

    hub.commit(NAME, hub.files(NAME) | {"README.md": b"Edited on the Hub.", "hubconf.py": b"raise SystemExit"})
    local, named = ttn_fast.load(model), ttn_fast.load(NAME)
    assert sorted(hub.downloads) == sorted(listed)
    assert np.array_equal(named.embed_images(photos), local.embed_images(photos))
    assert np.array_equal(named.embed_texts("a boat", "joint"), local.embed_texts("a boat", "joint"))

    assert ttn("embed", NAME, work / "corpus", "--out", "index", "--json").json["rows"] == 60
    found = ttn("search", "index", "--text", "sailing boats in the harbour", "--by", "joint", "--json").json
    assert (
        found == ttn("search", work / "index", "--text", "sailing boats in the harbour", "--by", "joint", "--json").json
    )
    assert found["results"][0]["name"].startswith("images/sea")


def test_an_index_keeps_its_commit_when_the_repository_moves_on_and_needs_no_connection(hub, work, vector_work, photos):
    commit = upload(hub, work / "model")
    ttn_fast.build_index(NAME, photos, "index")
    before = ttn_fast.search("index", text="boat")
    upload(hub, vector_work / "model")
    with pytest.raises(InputError, match="its model changed"):
        ttn_fast.build_index(NAME, photos, "index")
    assert ttn_fast.build_index(f"{NAME}@{commit}", photos, "index")["rows"] == len(photos)

    shutil.rmtree(constants.HF_HUB_CACHE)  # as on another machine
    assert ttn_fast.search("index", text="boat") == before
    newest = ttn_fast.load(NAME).embed_texts("boat")
    hub.requests.clear()
    assert (ttn_fast.search("index", text="boat"), hub.requests) == (before, [])

    stop(hub)
    assert ttn_fast.search("index", image=photos[2])["results"][0]["row"] == 2
    assert np.array_equal(ttn_fast.load(NAME).embed_texts("boat"), newest)
    with pytest.raises(InputError, match=r"ada/other is no folder here, is not in the cache, .* the connection"):
        ttn_fast.load("ada/other")


def test_an_index_follows_its_model_from_a_folder_to_the_hub(hub, work, photos, capsys):
    ttn_fast.build_index(model := shutil.copytree(work / "model", "model"), photos, "index")
    upload(hub, model)
    shutil.rmtree(model)
    ttn_fast.build_index(NAME, photos, "index")
    assert "index is up to date" in capsys.readouterr().err
    assert ttn_fast.search("index", text="boat")["results"]


def test_the_other_commands_take_a_name(hub, work, photos, ttn):
    hub.commit(NAME, files_of(work / "model"), branch="refs/pr/1")
    name = f"{NAME}@refs/pr/1"
    assert ttn("annotate", name, photos[0], "--json").json == ttn("annotate", work / "model", photos[0], "--json").json
    assert ttn("export", name, "--format", "torch", "--out", "export", "--json").json["outputs"]["prob"] == 6
    report = ttn("report", name, "--json").json
    assert (report["report"], "from Hugging Face" in report["not_shown"]["topics"]) == ("report.html", True)
    assert [run["held_out"] for run in ttn("report", work, name, "--json").json["runs"]] == [report["held_out"]] * 2
    for number, photo in enumerate(sorted(photos[0].parent.iterdir())[:20]):
        (folder := Path("classes", str(number // 10))).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder)
    scores = ttn("eval", "folder", name, "classes", "--layer", "fc7", "--join", name, "--cache", "cache", "--json").json
    assert any(note.startswith(f"{NAME}@") and "was trained on" in note for note in scores["notes"])


def test_nothing_that_is_published_names_a_folder_of_this_machine(hub, work, tmp_path, photos):
    saved("clip", clip := tmp_path / "secret/clip")
    settings = HEAD | {"model.backbone": str(clip), "train.steps": 2}
    trained = ttn_fast.train_model(work / "targets", "model", settings=settings, device="cpu")
    upload(hub, "model")
    assert {"backbone.json", "text_tower.json"} < hub.files(NAME).keys()
    for name, content in hub.files(NAME).items():
        assert "/" not in name and b"secret" not in content and work.name.encode() not in content, name

    local = Artefact.open("model", "model")
    assert (local.summary["pretrained"], local.input("targets").path) == (str(clip), work / "targets")
    assert ttn_fast.train_model(work / "targets", "model", settings=settings, device="cpu") == trained
    assert ttn_fast.build_index(NAME, photos, "index")["pretrained"] == ".../clip"
    assert ttn_fast.search("index", text="boat")["results"]


def test_a_published_backbone_is_found_again_by_its_commit(hub, photos, tmp_path):
    saved("clip", tmp_path / "clip")
    hub.commit("ada/clip", files_of(tmp_path / "clip") | {"manifest.json": b'{"of": "another program"}'})
    ttn_fast.build_index("ada/clip", photos, "index")
    hub.commit("ada/clip", {"config.json": b"{}"})
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert ttn_fast.search("index", text="boat")["pretrained"] == "ada/clip"
    with pytest.raises(InputError, match="ada/clip is a published model"):
        ttn_fast.export_model("ada/clip", "model.onnx")


def test_a_path_comes_before_a_name_and_a_mistyped_one_is_not_sent(hub, work, vector_work):
    hub.commit(NAME, files_of(vector_work / "model"))
    shutil.copytree(work / "model", NAME)
    assert np.array_equal(ttn_fast.load(NAME).embed_texts("boat"), ttn_fast.load(work / "model").embed_texts("boat"))
    for mistyped in ("ada/baots", "./bob/boats", "oot/model", "a/b/c", "my models/one", Path("bob/boats")):
        with pytest.raises(InputError, match="does not exist"):
            ttn_fast.load(mistyped)
    assert not hub.requests
    assert ttn_fast.load(f"hf-hub:{NAME}").embed_texts("boat").min() < 0  # word vectors, where the folder has topics
    with pytest.raises(InputError, match="oot/modle does not exist, as a folder or on Hugging Face"):
        ttn_fast.load("oot/modle")
    with pytest.raises(InputError, match="no branch, tag or commit v2"):
        ttn_fast.load(f"hf-hub:{NAME}@v2")


def listing(name):
    return lambda manifest: [manifest[key].update({name: 1}) for key in ("files", "sha256", "ends_crc32")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *((listing(name), "not a file in its folder") for name in ("../up", "/etc/hostname", "..\\up", "C:up", "..")),
        (listing("*"), r"\* is missing"),
        (lambda manifest: manifest.pop("sha256"), "is incomplete"),
        (lambda manifest: manifest.update(kind="index"), "holds the output of `ttn embed`"),
        (lambda manifest: manifest["summary"].update(published="other/model"), "not written by ttn-fast"),
    ],
)
def test_a_manifest_that_is_not_a_models_is_refused(hub, work, change, message):
    hub.commit(NAME, with_manifest(files_of(work / "model"), change))
    with pytest.raises(InputError, match=message):
        ttn_fast.load(NAME)
    assert "run.json" not in hub.downloads


def test_a_damaged_or_misplaced_upload_is_named(hub, work, monkeypatch):
    monkeypatch.setattr("ttn_fast.storage.artefact.SMALL_FILE", 0)  # a large file's middle is checked too
    files = files_of(work / "model")
    (weights := bytearray(files["model.safetensors"]))[len(weights) // 2] ^= 1
    for content, message in [
        (files | {"model.safetensors": bytes(weights)}, r"model.safetensors is damaged.*hf cache rm model/ada/boats"),
        ({name: files[name] for name in files if name != "words.txt"}, "words.txt is missing"),
        ({f"model/{name}": files[name] for name in files}, "should upload the MODEL folder itself"),
    ]:
        hub.commit(NAME, content)
        with pytest.raises(InputError, match=message):
            ttn_fast.load(NAME)


def test_the_log_goes_where_wandb_looks_for_it(tmp_path, monkeypatch):
    """Its `sync_tensorboard` patches this class, and reads the files that are named for this host."""
    folders, writer = [], event_file_writer.EventFileWriter
    monkeypatch.setitem(sys.modules, "wandb", ModuleType("wandb"))
    monkeypatch.setattr(
        event_file_writer, "EventFileWriter", lambda folder, **rest: folders.append(folder) or writer(folder, **rest)
    )
    with Metrics(tmp_path, 0) as metrics:
        metrics.add(5, {"loss": 2.0}, durable=False)
    [file] = Path(*folders).iterdir()
    [logged] = EventAccumulator(str(file)).Reload().Scalars("loss")
    assert (socket.gethostname() in file.name, logged.step, logged.value) == (True, 5, 2)
