"""Nothing here is held to a speed: the slow loader and the large network are slower by an order of magnitude."""

import json
import time
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from tiny import TIMM, TINY, TINY_FLAGS

import ttn_fast
from ttn_fast.apps.profile import layers, sweep, trials
from ttn_fast.config.recipes import PAPER
from ttn_fast.data import loaders
from ttn_fast.data.decoders import cpu
from ttn_fast.kernels import convolve
from ttn_fast.text.targets import Targets
from ttn_fast.train.run import RunConfig
from ttn_fast.train.trainer import Trainer


@pytest.fixture
def profile(work, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "_LOADERS", ("cpu", "nvjpeg", "resident"))
    monkeypatch.setattr(layers, "matrix_product_flops", lambda *_: 1e11)

    def run(settings):
        return ttn_fast.profile_training(work / "targets", tmp_path, settings=settings, device="cpu", seconds=1)

    return run


@pytest.fixture
def slow_decoding(monkeypatch):
    decode = cpu.Decoder.decode
    monkeypatch.setattr(cpu.Decoder, "decode", lambda *arguments: time.sleep(0.25) or decode(*arguments))


def test_a_slow_loader_is_blamed_and_replaced(profile, slow_decoding):
    result = profile(TINY | {"feed.loader": "cpu"})
    assert (result["limit"], result["advised"]["loader"]) == ("loader", "resident")
    assert "feed.loader=resident" in result["flags"]
    assert "--device cuda" in result["unavailable"]["nvjpeg"]


def test_a_large_network_is_blamed(profile):
    result = profile(TINY | {"feed.loader": "cpu", "model.channels": [32, 128, 256, 256, 256], "train.batch_size": 4})
    assert result["limit"] == "step"
    assert [trial["batch_size"] for trial in result["step_trials"]][-2:] == [2, 8]


def test_a_corpus_too_large_to_keep_is_not_advised_to_be_kept(profile, monkeypatch):
    monkeypatch.setattr(loaders, "free_memory", lambda device: 0)
    result = profile(TINY)
    assert (list(result["loaders"]), result["advised"]["loader"]) == (["cpu"], "cpu")


def test_a_learner_is_closed_even_when_its_trial_fails(profile, monkeypatch):
    made, closed, new_trainer = [], [], trials.new_trainer
    monkeypatch.setattr(trials, "new_trainer", lambda training: made.append(new_trainer(training)) or made[-1])
    monkeypatch.setattr(Trainer, "close", lambda trainer: closed.append(trainer))
    monkeypatch.setattr(trials, "step_alone", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(ttn_fast.InputError, match=r"Lower train\.batch_size"):
        profile(TINY)
    assert len(made) > 2
    assert closed == made


def test_the_papers_network_is_counted_layer_by_layer(work, monkeypatch):
    monkeypatch.setattr(convolve, "has_cpu_kernel", lambda *_: False)  # Winograd's method makes fewer products
    recipe = PAPER.changed({"train.batch_size": 2})
    training = RunConfig(
        Targets(work / "targets"), "paper", recipe.model, recipe.feed, recipe.train, torch.device("cpu"), 0
    )
    rows = {row["name"]: row for row in layers.time_layers(trials.new_trainer(training), 0)}
    assert " ".join(rows) == "conv1 pool1 conv2 pool2 conv3 conv4 conv5 pool5 fc6 fc7 prob loss optimiser"
    assert all(row["backward_ms"] > 0 for row in rows.values())
    multiply_adds = {"conv1": 2 * 55**2 * 96 * 9 * 48, "conv2": 3 * 27**2 * 256 * 25 * 48, "fc6": 3 * 9216 * 4096}
    assert {name: rows[name]["flop"] / 4 for name in multiply_adds} == multiply_adds


def test_a_timm_networks_trunk_is_one_stage_with_both_gradients(profile):
    rows = {row["name"]: row for row in profile(TIMM | {"model.backbone": "test_vit", "train.batch_size": 2})["layers"]}
    assert list(rows)[-8:] == ["mixup", "features", "pool5", "fc6", "fc7", "prob", "loss", "optimiser"]
    pictures, patches, width, blocks = 3, 25, 64, 6  # one picture is only mixed in
    dense = patches * 3 * 16**2 * width + blocks * (patches + 1) * 10 * width**2
    assert rows["features"]["flop"] == pytest.approx(3 * 2 * pictures * dense, rel=0.1)


def test_the_command_writes_its_files_and_its_flags_train(ttn, work, tmp_path):
    command = "profile", work / "targets", "--out", tmp_path / "profile", "--seconds=1", *TINY_FLAGS
    result = ttn(*command, "--json").json
    assert json.loads((tmp_path / "profile/profile.json").read_text()) == {"format": 1, **result}
    ending = (tmp_path / "profile/profile.txt").read_text().splitlines()
    assert [line.split()[0] for line in ending if line.split(":")[0].isalpha()][-3:] == ["Limit:", "Flags:", "Time:"]
    assert Image.open(tmp_path / "profile/profile.png").width > 1000
    events = json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
    assert {"load", "conv1", "fc7", "backward", "optimiser"} <= {event["name"] for event in events}
    assert ttn("train", work / "targets", "--out", tmp_path / "model", *TINY_FLAGS, *result["flags"]).status == 0
    assert "--overwrite" in ttn(*command, "--set=model.hidden=64").err
    assert ttn(*command, "--seconds=nan").status == 2
