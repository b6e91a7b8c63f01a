"""Each fault is caused for real."""

import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import pytest
from runs import EVERY_STEP, assert_same_run, ended, forked, train_arguments, wait_for_training
from safetensors.torch import load_file
from tiny import read_jsonl

import ttn_fast
from ttn_fast.train import checkpoints
from ttn_fast.utils import log


def saved_steps(model):
    return [int(path.stem[-9:]) for path in sorted(model.glob("checkpoints/*.safetensors"))]


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_checkpoints_and_stops(train, before_step, tmp_path, name):
    train("whole")
    number, handler = signal.Signals[name], signal.getsignal(signal.Signals[name])
    before_step(5, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(KeyboardInterrupt if name == "SIGINT" else ttn_fast.TrainingError):
        train()
    assert (saved_steps(tmp_path / "model"), signal.getsignal(number)) == ([3, 5], handler)
    train()
    assert_same_run(tmp_path / "whole", tmp_path / "model")


def test_a_second_ctrl_c_stops_at_once(train, before_step, tmp_path):
    before_step(5, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train()
    assert saved_steps(tmp_path / "model") == [3]


def test_steps_go_on_while_a_checkpoint_is_written_and_do_not_leak_into_it(train, before_step, tmp_path, monkeypatch):
    train("whole", steps=3)
    later_step, save, copies = threading.Event(), checkpoints.save_tensors, []

    def slow_save(tensors, path):
        assert later_step.wait(60)
        copies.append(tensors["fc8.weight"].clone())
        save(tensors, path)

    monkeypatch.setattr(checkpoints, "save_tensors", slow_save)
    before_step(6, lambda _: later_step.set())
    train()
    assert copies[0].equal(load_file(tmp_path / "whole/model.safetensors")["fc8.weight"])


def test_checkpoints_by_time_pass_over_those_that_come_too_soon(train, before_step, tmp_path, monkeypatch):
    clock = Mock(monotonic=lambda: 0)
    monkeypatch.setattr(checkpoints, "time", clock)
    before_step(4, lambda _: setattr(clock, "monotonic", lambda: 61))
    monkeypatch.setattr(checkpoints.Checkpoints, "keep_newest", lambda *_: None)
    train(steps=13, checkpoint_seconds=60)
    assert saved_steps(tmp_path / "model") == [6, 13]
    lines = read_jsonl(tmp_path / "model/metrics.jsonl")
    assert [line["step"] for line in lines if "held_out_loss" in line] == [3, 6, 9, 12, 13]


def test_by_time_no_step_waits_for_a_slow_disk(train, before_step, tmp_path, monkeypatch):
    last_step, save = threading.Event(), checkpoints.save_tensors
    monkeypatch.setattr(checkpoints, "save_tensors", lambda *arguments: last_step.wait(60) and save(*arguments))
    monkeypatch.setattr(checkpoints.Checkpoints, "keep_newest", lambda *_: None)
    before_step(13, lambda _: last_step.set())
    train(steps=13, checkpoint_seconds=1e-9)
    assert saved_steps(tmp_path / "model") == [3, 13]


def flip_a_bit(content):
    return content[:-999] + bytes([content[-999] ^ 1]) + content[-998:]


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda content: b"", flip_a_bit])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, before_step, tmp_path, capsys, damage):
    train("whole")
    before_step(8, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ttn_fast.TrainingError, match="SIGTERM at step 8"):
        train(checkpoint_every=1)
    assert saved_steps(tmp_path / "model") == [6, 7, 8]
    newest = tmp_path / "model/checkpoints/step-000000008.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    train()
    messages = capsys.readouterr().err
    assert f"{newest} is damaged" in messages
    assert "Resuming at step 7" in messages
    assert_same_run(tmp_path / "whole", tmp_path / "model")


def test_a_nan_loss_names_its_step_and_keeps_the_checkpoint(train, before_step, tmp_path):
    before_step(5, lambda trainer: trainer.network.fc8.bias.data.fill_(math.nan))
    with pytest.raises(ttn_fast.TrainingError, match="not finite at step 5"):
        train(log_every=100)
    (kept,) = (tmp_path / "model/checkpoints").iterdir()
    assert kept.name == "step-000000003.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_file(kept).values())


def test_weights_that_are_not_finite_are_never_saved(train, before_step, tmp_path):
    before_step(6, lambda trainer: trainer.state_dict()["fc6.weight/velocity"].fill_(math.inf))
    with pytest.raises(ttn_fast.TrainingError, match=r"not finite at step [67]"):
        train()
    assert saved_steps(tmp_path / "model") == [3]


def test_a_quota_stops_the_run_and_it_resumes(train, before_step, tmp_path):
    train("whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def impose(_trainer):
        while saved_steps(tmp_path / "model") != [3]:
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    before_step(5, impose)
    try:
        with pytest.raises(ttn_fast.TrainingError, match=r"step-000000006.*File too large"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(tmp_path / "model") == [3]
    train()
    assert_same_run(tmp_path / "whole", tmp_path / "model")


def test_a_full_disk_stops_the_run_and_the_checkpoint_stays(train, work, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*mounted, 'mount -t tmpfs t "$0"', disk]).returncode:
        pytest.skip("a small disk needs Linux's user namespaces")
    train("whole")
    room = (tmp_path / "whole/checkpoints/step-000000009.safetensors").stat().st_size * 3 // 2
    script = f'mount -t tmpfs -o size={room} t "$0" && "$@"; echo "status $?"; cp -r "$0/model" "$0/.."'
    command = [*mounted, script, disk, sys.executable, *train_arguments(work / "targets", disk / "model", EVERY_STEP)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.stdout, saved_steps(tmp_path / "model")) == ("status 1\n", [3])
    assert "No space left on device" in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr


def test_a_second_run_on_the_same_output_is_refused(train, before_step, work, tmp_path):
    def intrude(_trainer):
        with forked(*train_arguments(work / "targets", tmp_path / "model", EVERY_STEP)) as second:
            assert "Another run is writing" in ended(second, 2)[1]

    before_step(2, intrude)
    assert train()["steps"] == 9


def test_every_log_line_has_the_speed_the_wait_and_the_time_left(train, monkeypatch, capsys):
    monkeypatch.setattr(log, "_SECONDS_BETWEEN_LINES", 0)
    train(log_every=4)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("train: ")]
    assert len(lines) == 9
    assert all(" images/s, data wait " in line and line.endswith(" left") for line in lines)


@pytest.mark.usefixtures("two_threads")
def test_sigkill_at_random_moments_changes_nothing(work, tmp_path):
    """Every second kill comes while a checkpoint is being written. TTN_TEST_KILLS=20 is the long form."""
    kills, chance = int(os.environ.get("TTN_TEST_KILLS", 4)), random.Random(0)
    steps, model = 30 + 10 * kills, tmp_path / "model"
    settings = EVERY_STEP | {"model.hidden": 512, "train.steps": steps, "train.checkpoint_every": 7}
    ttn_fast.train_model(work / "targets", tmp_path / "whole", recipe="small", settings=settings, device="cpu")

    def logged():
        return (model / "metrics.jsonl").read_text().count("\n")

    def is_writing():
        return any((model / ".ttn-partial").iterdir())

    arguments, cut_short = [*train_arguments(work / "targets", model, settings, "small"), "--threads=2"], 0
    for kill, step in enumerate(sorted(chance.sample(range(1, steps - 30), kills))):
        with forked(*arguments) as process:
            wait_for_training(process)
            while process.is_alive() and (logged() < step or (kill % 2 and not is_writing())):
                time.sleep(0.0005)
            time.sleep(0 if kill % 2 else chance.uniform(0, 0.02))
        assert process.returncode == -signal.SIGKILL
        cut_short += is_writing()
    with forked(*arguments) as process:
        assert "Resuming" in ended(process)[1]
    assert cut_short
    assert_same_run(tmp_path / "whole", model)
    assert [line["step"] for line in read_jsonl(model / "metrics.jsonl")] == list(range(1, steps + 1))
