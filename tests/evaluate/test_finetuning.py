import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn_voc import draw_voc
from filelock import FileLock
from safetensors.torch import load_file

import ttn_fast
from ttn_fast.config import completed
from ttn_fast.evaluate import finetune, tuner
from ttn_fast.kernels.crop_flip_normalise import unpack
from ttn_fast.train.trainer import Trainer

FAST = {"train.optimizer": "muon", "train.learning_rate": 0.02, "train.schedule": "linear", "train.batch_size": 16}


@pytest.fixture
def voc(tmp_path):
    return draw_voc(tmp_path / "voc")


@pytest.fixture
def stl(tmp_path):
    """Class n has its own colour in the upper half, and the lower half is black. Written value by value."""
    (root := tmp_path / "stl10_binary").mkdir()
    colours = [(r, g, b) for r in (0, 255) for g in (0, 128, 255) for b in (0, 255)][1:]
    for split, labels in ("train", [*range(1, 11)] * 2), ("test", [*range(10, 0, -1)]):
        (root / f"{split}_y.bin").write_bytes(bytes(labels))
        columns = (bytes([value] * 48 + [0] * 48) * 96 for label in labels for value in colours[label - 1])
        (root / f"{split}_X.bin").write_bytes(b"".join(columns))
    (root / "fold_indices.txt").write_text("0 1 2 10 11 12\n5 6 7 8 9 15 16 17 18 19\n")
    return root


@pytest.fixture
def tune(ttn, work, tmp_path):
    def run(task, data, *flags, steps=2, cache="cache", model=work / "model"):
        settings = [f"--set={name}={value}" for name, value in (FAST | {"train.steps": steps}).items()]
        return ttn("eval", task, model, data, "--cache", tmp_path / cache, "--device=cpu", *settings, *flags)

    return run


def weights(result, name):
    return load_file(Path(result["runs"][name]["folder"], "tuned.safetensors"))


def test_a_difficult_class_adds_nothing_to_the_loss():
    logits = torch.tensor([[0.0, 5.0, math.log(3)], [0.0, -5.0, 0.0]], requires_grad=True)
    loss = finetune.voc_loss(lambda _: logits, None, torch.tensor([[1, 0, -1], [0, 0, 1]], dtype=torch.int8))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2 * 4 * 2) / 2)
    assert logits.grad.ne(0).tolist() == [[True, False, True], [False, False, True]]


def test_voc_is_learned_and_the_table_says_what_was_changed(tune, voc):
    result = tune("voc-finetune", voc, "--json", steps=60).json
    assert result["map"]["fine-tuned"] > 95 and list(result["per_class"]) == ["blue", "green", "red"]
    again = tune("voc-finetune", voc, steps=60)
    assert "already trained" in again.err and f"{result['map']['fine-tuned']:.1f}" in again.out
    assert "Shortened: 60 of the protocol's 120,000 steps" in again.out and "train.optimizer=muon" in again.out
    assert "61.0" not in again.out


def test_it_starts_from_the_model_and_untrained_does_not(tune, voc, work):
    result = tune("voc-finetune", voc, "--json", "--untrained", "--set=train.learning_rate=0").json
    model = load_file(work / "model/model.safetensors")
    for name in "conv1.weight", "conv5.weight", "fc7.weight":
        assert torch.equal(weights(result, "voc-finetune")[name], model[name])
        assert not torch.allclose(weights(result, "voc-finetune, untrained")[name], model[name], atol=1e-3)


def test_stl10_is_learned_upright_with_each_fold_alone(tune, stl, monkeypatch):
    seen, loss = [], finetune.class_loss
    monkeypatch.setattr(finetune, "class_loss", lambda network, *batch: seen.append(batch) or loss(network, *batch))
    result = tune("stl10-finetune", stl.parent, "--json", steps=120).json
    assert result["accuracy"] == {"all": 100, "folds": 40}  # the folds hold 3 and 5 of the 10 classes
    assert result["folds"] == [30, 50]
    images, labels = map(torch.cat, zip(*seen[:3], strict=True))
    blue = unpack(images[labels == 0], 67).float()[:, 0]  # the first class is blue, and BGR starts with it
    assert len(blue) and blue[:, :20].min() > 100 and blue[:, -20:].max() < -50


def test_stl10_without_folds(tune, stl):
    assert list(tune("stl10-finetune", stl, "--json", "--folds=0").json["accuracy"]) == ["all"]
    assert "from 0 to the set's 2" in tune("stl10-finetune", stl, "--folds=3").err


@pytest.mark.parametrize("task", ["voc-finetune", "voc-detect"])
def test_a_stopped_run_resumes_to_the_same_weights(tune, voc, monkeypatch, task):
    flags = ["--proposals", voc / "proposals", "--set=detect.short_side=64"] if task == "voc-detect" else []
    unbroken, step = tune(task, voc, "--json", *flags, steps=6, cache="other").json, Trainer.step

    def stopping(trainer, *batch, learning_rate):
        if trainer.network.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *batch, learning_rate=learning_rate)

    monkeypatch.setattr(Trainer, "step", stopping)
    assert "Stopped by SIGTERM at step 3" in tune(task, voc, *flags, steps=6).err
    resumed = tune(task, voc, "--json", "--set=train.checkpoint_every=2", *flags, steps=6)
    assert "resuming at step 3 of 6" in resumed.err and resumed.json["map"] == unbroken["map"]
    torch.testing.assert_close(weights(resumed.json, task), weights(unbroken, task), rtol=0, atol=0)


def test_other_labels_seeds_or_settings_never_meet_an_earlier_run(tune, voc):
    def folder(*flags):
        return tune("voc-finetune", voc, "--json", *flags).json["runs"]["voc-finetune"]["folder"]

    folders = {first := folder(), folder("--seed=1"), folder("--set=train.momentum=0.5")}
    with FileLock(Path(first, ".lock")):
        assert "Another run is training" in tune("voc-finetune", voc).err
    Path(first, "tuned.safetensors").write_bytes(b"cut off")
    assert "is damaged" in tune("voc-finetune", voc).err
    listing = voc / "ImageSets/Main/red_trainval.txt"
    listing.write_text(listing.read_text().replace("-1", " 0", 1))
    assert len(folders | {folder()}) == 4


def test_a_new_setting_renames_a_runs_folder_only_once_it_is_changed(monkeypatch):
    protocol = finetune.PROTOCOL.by_name()
    of_format_1 = "steps batch_size optimizer learning_rate backbone_rate schedule drop_every warmup momentum"
    stored = {f"train.{key}": protocol[f"train.{key}"] for key in f"{of_format_1} weight_decay mixup precision".split()}
    monkeypatch.setattr(tuner, "completed", lambda values: completed(values) | {"train.clip": 0})
    assert tuner.digested_settings(protocol | {"train.clip": 0, "train.log_every": 7}) == stored
    assert tuner.digested_settings(protocol | {"train.clip": 1}) == stored | {"train.clip": 1}


def test_a_pretrained_backbone_is_tuned_too_and_cannot_detect(tune, voc, pretrained):
    result = tune("voc-finetune", voc, "--json", model=pretrained / "model").json
    before, after = load_file(pretrained / "model/model.safetensors"), weights(result, "voc-finetune")
    assert result["pretrained"]
    assert any(not torch.equal(before[name], after[name]) for name in before if name.startswith("backbone."))
    refused = tune("voc-detect", voc, model=pretrained / "model")
    assert refused.status == 2 and "pretrained backbone" in refused.err


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--set=train.step=5", "Did you mean train.steps?"),
        ("--set=train.mixup=true", "no setting train.mixup"),
        ("--set=train.loss=kl", "no setting train.loss"),
        ("--set=train.crop_scale=0.5", "no setting train.crop_scale"),
        ("--set=train.keep=best", "no setting train.keep"),
        ("--set=model.hidden=8", "no setting model.hidden"),
        ("--set=train.steps=0", "at least 1"),
    ],
)
def test_wrong_settings(tune, voc, flag, words):
    refused = tune("voc-finetune", voc, flag)
    assert refused.status == 2 and words in refused.err


def test_every_unreadable_picture_is_named_before_training(work, voc, tmp_path):
    for id in "000003", "000104":
        (voc / f"JPEGImages/{id}.jpg").write_bytes(np.arange(99).tobytes())
    with pytest.raises(ttn_fast.InputError, match=r"Cannot read 2 of the 36 .*000003.*000104"):
        ttn_fast.evaluate_voc_finetune(work / "model", voc, cache=tmp_path / "cache", device="cpu")
    assert not list(tmp_path.glob("cache/*"))
