import json
import socket
import subprocess
import sys
from fnmatch import fnmatch

import pytest

from ttn_fast import InputError
from ttn_fast.models import hub
from ttn_fast.storage.artefact import content_hash, digest

COMMIT = "0123456789" * 4
CONFIG, STEPS, OPEN_CLIP = "config.json", "preprocessor_config.json", "open_clip_config.json"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "sizes"),
    [
        ({STEPS: {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}}, (256, 224)),
        ({STEPS: {"size": 256, "crop_size": 224, "do_center_crop": False}}, (256, 256)),
        ({STEPS: {"size": {"height": 384, "width": 384}}}, (384, 384)),
        ({STEPS: {"size": 224, "crop_pct": 0.875}}, (256, 224)),
        ({STEPS: {"size": {"shortest_edge": 384}, "crop_pct": 0.875}}, (384, 384)),
        ({"processor_config.json": {"image_processor": {"size": 336}}}, (336, 336)),
        ({CONFIG: {"image_size": 518}}, (518, 518)),
        ({CONFIG: {"image_size": 32}}, (67, 67)),
        ({CONFIG: {"vision_config": {"image_size": 336}}}, (336, 336)),
        (
            {CONFIG: {"architecture": "a", "pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": 0.95}}},
            (235, 224),
        ),
        ({OPEN_CLIP: {"model_cfg": {"vision_cfg": {"image_size": 240}}}, "open_clip_model.safetensors": 0}, (240, 240)),
    ],
)
def test_own_size(tmp_path, files, sizes):
    assert hub.own_size(write(tmp_path, files)) == sizes


@pytest.mark.parametrize("read", [hub.own_size, hub.has_text_tower])
def test_a_broken_configuration_is_refused(tmp_path, read):
    (tmp_path / CONFIG).write_text("{")
    with pytest.raises(InputError, match="cannot be used"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ([OPEN_CLIP, "open_clip_model.safetensors", CONFIG, "tokenizer.json"], ["model.safetensors"]),
        ([OPEN_CLIP, CONFIG, "model.safetensors"], ["open_clip_pytorch_model.bin"]),
        ([CONFIG, "model.safetensors", "modules.json", "1_Pooling/config.json"], ["onnx/config.json"]),
    ],
)
def test_only_one_set_of_weights_is_fetched_and_no_pickle_or_code(tmp_path, monkeypatch, wanted, others):
    def download(_, allow_patterns, **__):
        there = [*wanted, *others, "pytorch_model.bin", "model.py"]
        return write(tmp_path, {name: {} for name in there if any(fnmatch(name, one) for one in allow_patterns)})

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    folder = hub.find_backbone("owner/model")
    assert {file.relative_to(folder).as_posix() for file in folder.rglob("*.*")} == set(wanted)


def test_a_pinned_name_resolves_from_the_cache(tmp_path, monkeypatch):
    folder = write(tmp_path / "models--owner--a-model/snapshots" / COMMIT, {CONFIG: {}, "model.safetensors": 0})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("It asked the network."))
    name = hub.pinned("hf-hub:owner/a-model@main", folder)
    assert (name, hub.find_backbone(name)) == (f"owner/a-model@{COMMIT}", folder)
    assert hub.pinned(str(folder), folder) == str(folder)


def test_a_tokenizer_counts_only_in_a_sentence_encoders_fingerprint(tmp_path):
    write(tmp_path, {CONFIG: 1, "model.safetensors": 2, "tokenizer.json": 3})
    as_stored = digest([content_hash(tmp_path / CONFIG), content_hash(tmp_path / "model.safetensors")])
    assert hub.folder_fingerprint(tmp_path) == as_stored
    before = hub.folder_fingerprint(write(tmp_path, {"modules.json": 4}))
    assert hub.folder_fingerprint(write(tmp_path, {"tokenizer.json": 5})) != before


def test_messages_call_the_name_as_asked(tmp_path):
    write(tmp_path, {OPEN_CLIP: {}, "open_clip_pytorch_model.bin": 0})
    with pytest.raises(InputError, match=r"^The model .* has no open_clip_model.safetensors. Pickled"):
        hub.find_backbone(str(tmp_path), called="The model")


def test_it_imports_no_torch(tmp_path):
    write(tmp_path, {CONFIG: {"model_type": "clip"}, "model.safetensors": 0})
    code = "import sys; from ttn_fast.models.hub import *; assert has_text_tower(find_backbone(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", tmp_path], check=True)
