import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from backbones import HEAD, MEAN, STD, saved
from browsing import serving
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import picture, read_jsonl

import ttn_fast
from ttn_fast import errors
from ttn_fast.models import hub
from ttn_fast.models.plain import Backbone
from ttn_fast.storage.artefact import Artefact


@pytest.fixture
def folder(tmp_path):
    saved("dinov2", tmp_path / "backbone")
    return tmp_path / "backbone"


@pytest.fixture
def embedded(monkeypatch):
    """How many images each call of a backbone took."""
    counts, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, rgb: counts.append(len(rgb)) or forward(self, rgb))
    return counts


def train(work, out, backbone, overwrite=False, **changes):
    settings = HEAD | {"model.backbone": str(backbone)} | {name.replace("__", "."): v for name, v in changes.items()}
    return ttn_fast.train_model(work / "targets", out, settings=settings, device="cpu", overwrite=overwrite)


def tokens(output):
    return torch.cat([output.last_hidden_state[:, 0], output.last_hidden_state[:, 1:].mean(1)], 1)


@pytest.mark.parametrize(
    ("kind", "side", "reference"),
    [
        ("dinov2", 70, lambda model, x: tokens(model(x))),
        ("vit-classifier", 70, lambda model, x: tokens(model.vit(x, interpolate_pos_encoding=True))),
        ("clip", 70, lambda model, x: model.get_image_features(x, interpolate_pos_encoding=True).pooler_output),
        ("resnet", 70, lambda model, x: model(x).pooler_output.flatten(1)),
        ("timm-resnet", 70, lambda model, x: model.forward_head(model.forward_features(x), pre_logits=True)),
        ("timm-vit", 160, lambda model, x: model.forward_head(model.forward_features(x), pre_logits=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pool5_is_the_librarys_own_output_with_the_folder_gone(work, tmp_path, kind, side, reference):
    theirs, photo = saved(kind, tmp_path / kind), picture(tmp_path / "a.png")
    train(work, tmp_path / "model", tmp_path / kind, model__image_size=side, model__crop_size=side)
    shutil.rmtree(tmp_path / kind)
    pixels = np.array(Image.open(photo).resize((side, side), Image.Resampling.BICUBIC))
    with torch.no_grad():
        x = ((torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)
        expected = reference(theirs, x[None]).numpy()
    ours = ttn_fast.load(tmp_path / "model", device="cpu", precision="fp32").embed_images(photo, "pool5")
    assert np.abs(ours - expected).max() < 2e-3 * np.abs(expected).max()  # torch and Pillow round a few pixels apart


def test_the_head_learns_and_every_result_names_the_backbone(ttn, pretrained, source):
    losses = [line["loss"] for line in read_jsonl(pretrained / "model/metrics.jsonl")]
    assert losses[-1] < 0.9 * losses[0]
    name = Artefact.open(pretrained / "model", "model").settings["model.backbone"]
    assert json.loads((pretrained / "model/backbone.json").read_text())["name"] == f".../{Path(name).name}"
    photo = next(source.parent.rglob("*.jpg"))
    word = (pretrained / "model/words.txt").read_text().split()[0]
    for command in [
        ("search", pretrained / "index", "--text", word),
        ("annotate", pretrained / "model", photo),
        ("eval", "pairs", pretrained / "model", pretrained / "corpus"),
        ("embed", pretrained / "model", pretrained / "corpus", "--out", pretrained / "index"),
    ]:
        assert ttn(*command, "--json").json["pretrained"] == name
        assert f"pretrained backbone {name}" in ttn(*command).out


def test_a_text_search_needs_none_of_the_libraries(pretrained):
    word = (pretrained / "model/words.txt").read_text().split()[0]
    code = f"import sys, ttn_fast; ttn_fast.search(sys.argv[1], text={word!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, pretrained / "index"], text=True).split()
    assert not {"torch", "timm", "transformers"} & set(modules)


def test_features_are_computed_once_and_resume_after_a_kill(work, tmp_path, folder, embedded):
    out = tmp_path / "model"
    assert train(work, out, folder, train__steps=20)["recipe"] == "pretrained"
    assert embedded == [1, 64]  # a trial of the size, and one batch
    (file,) = (out / "features").glob("*.bin")
    whole, weights = file.read_bytes(), (out / "model.safetensors").read_bytes()

    file.write_bytes(whole[: len(whole) // 2 + 5])
    (out / "manifest.json").unlink()
    shutil.rmtree(out / "checkpoints")
    train(work, out, folder, train__steps=20)
    assert (file.read_bytes(), (out / "model.safetensors").read_bytes()) == (whole, weights)

    embedded.clear()
    train(work, out, folder, overwrite=True, model__hidden=16)
    assert embedded == [1]


def test_embedding_the_training_corpus_reuses_its_features(pretrained, tmp_path, embedded):
    layers, vectors = ["pool5", "prob"], {}
    shutil.copytree(pretrained / "model", tmp_path / "model")
    for name, batches in [("reused", []), ("computed", [64])]:
        ttn_fast.build_index(tmp_path / "model", pretrained / "corpus", tmp_path / name, layer=layers, device="cpu")
        assert embedded == batches
        vectors[name] = [np.load(file) for file in sorted((tmp_path / name).glob("images*.npy"))]
        shutil.rmtree(tmp_path / "model/features", ignore_errors=True)
    assert len(vectors["reused"]) == len(layers)
    for reused, computed in zip(*vectors.values(), strict=True):
        np.testing.assert_allclose(reused, computed, rtol=1e-4, atol=1e-6)


def test_a_flipped_bit_in_the_features_is_never_used(work, tmp_path, folder, embedded):
    train(work, out := tmp_path / "model", folder)
    (file,) = (out / "features").glob("*.bin")
    whole, weights = file.read_bytes(), (out / "model.safetensors").read_bytes()
    ttn_fast.build_index(out, work / "corpus", tmp_path / "right", layer="pool5", device="cpu")
    file.write_bytes(whole[:3] + bytes([whole[3] ^ 0x40]) + whole[4:])  # in the first value's exponent

    ttn_fast.build_index(out, work / "corpus", tmp_path / "index", layer="pool5", device="cpu")
    found, right = (np.load(tmp_path / name / "images-pool5-00000.npy") for name in ("index", "right"))
    np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-6)
    (out / "manifest.json").unlink()
    shutil.rmtree(out / "checkpoints")
    train(work, out, folder)
    assert (file.read_bytes(), (out / "model.safetensors").read_bytes()) == (whole, weights)


def test_the_page_and_the_report_work_and_profile_needs_fine_tuning(ttn, pretrained, source, tmp_path, folder):
    photo = next(source.parent.rglob("*.jpg"))
    with serving(pretrained / "index") as client:
        answer = client.post("api/search", content=photo.read_bytes()).json()
    assert answer["results"][0]["name"].endswith(photo.name)
    assert answer["pretrained"]

    report = ttn("report", pretrained, "--out", tmp_path / "report.html", "--sample=8", "--json").json
    assert set(report["not_shown"]) == {"filters", "units"}

    flags = [f"--set={name}={value}" for name, value in (HEAD | {"model.backbone": folder}).items()]
    refused = ttn("profile", pretrained / "targets", "--out", tmp_path / "profile", *flags)
    assert (refused.status, "model.finetune=true" in refused.err) == (2, True)


def test_other_weights_in_the_same_folder_get_features_of_their_own(work, tmp_path, folder):
    train(work, tmp_path / "model", folder)
    (before,) = [file.read_bytes() for file in (tmp_path / "model/features").glob("*.bin")]
    save_file({name: 2 * t for name, t in load_file(folder / "model.safetensors").items()}, tmp_path / "doubled")
    (tmp_path / "doubled").replace(folder / "model.safetensors")
    with pytest.raises(ttn_fast.InputError, match="its backbone changed"):
        train(work, tmp_path / "model", folder)
    train(work, tmp_path / "model", folder, overwrite=True)
    (after,) = [file.read_bytes() for file in (tmp_path / "model/features").glob("*.bin")]
    assert after != before


@pytest.mark.parametrize(("kind", "optimizer"), [("dinov2", "muon"), ("timm-resnet", "muon"), ("timm-vit", "sgd")])
def test_fine_tuning_moves_the_backbone_gently(work, tmp_path, kind, optimizer):
    saved(kind, tmp_path / kind)
    train(work, tmp_path / "frozen", tmp_path / kind)
    heads = {"model__joint": 0} if optimizer == "sgd" else {}  # SGD's step grows with the loss
    train(work, tmp_path / "tuned", tmp_path / kind, model__finetune=True, train__optimizer=optimizer, **heads)
    frozen, tuned = (load_file(tmp_path / name / "model.safetensors") for name in ("frozen", "tuned"))
    moved = {name: (tuned[name] - frozen[name]).abs().max() for name in tuned if name.startswith("backbone.")}
    assert 0 < max(moved.values()) < 2e-4
    assert not any(moved[name] for name in moved if "running_" in name or "mask_token" in name)
    assert not (tmp_path / "tuned/features").exists()


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"<html>"), "cannot be used"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be used"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (edit_config(model_type="mine", auto_map={"AutoModel": "mine.Model"}), "own code is never run"),
        (edit_config(num_hidden_layers=2), "its weights lack"),
        (lambda folder: saved("bert", folder), "does not embed a picture"),
        (shutil.rmtree, "is not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_is_refused_with_the_cause(work, tmp_path, folder, damage, message):
    damage(folder)
    with pytest.raises(ttn_fast.InputError, match=message):
        train(work, tmp_path / "model", folder)
    assert not (tmp_path / "model").exists()


def test_code_that_comes_with_a_known_architecture_is_not_run(work, tmp_path, folder):
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(auto_map={"AutoModel": "mine.Model", "AutoConfig": "mine.Config"})(folder)
    train(work, tmp_path / "model", folder)
    assert not (tmp_path / "ran").exists()


def test_names_become_hub_names(monkeypatch, folder):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or folder)
    for name in ("resnet18", "resnet18.tv_in1k", "hf-hub:timm/resnet50.a1_in1k", "facebook/dinov2-small"):
        assert hub.find_backbone(name) == folder
    expected = ["timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small"]
    assert list(dict.fromkeys(asked)) == expected


def test_run_refuses_a_slip_or_a_missing_extra_before_it_ingests(ttn, source, tmp_path, monkeypatch):
    refused = ttn("run", source, "--out", tmp_path / "out", "--set=model.backbone=caffenet_bn")
    assert (refused.status, "Did you mean caffenet-bn?" in refused.err) == (2, True)
    monkeypatch.setattr(errors, "is_installed", lambda module: module != "timm")
    refused = ttn("run", source, "--out", tmp_path / "out", "--recipe=pretrained")
    assert (refused.status, 'pip install ".[pretrained]"' in refused.err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_masked_autoencoder_sees_the_whole_picture(work, tmp_path):
    saved("mae", tmp_path / "mae")
    train(work, tmp_path / "model", tmp_path / "mae")
    model = ttn_fast.load(tmp_path / "model", device="cpu", precision="fp32")
    np.testing.assert_allclose(*model.embed_images([picture(tmp_path / "a.png")] * 2, "pool5"), atol=1e-4)
