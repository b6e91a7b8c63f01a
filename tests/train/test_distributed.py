import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from runs import EVERY_STEP, assert_same_run, ended, forked, free_port, ranks, train_arguments, wait_for_training
from safetensors.torch import load_file
from tiny import TIMM, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.config.recipes import LARGE_BATCH, PAPER
from ttn_fast.config.settings import ModelSettings
from ttn_fast.data.sampler import Sampler
from ttn_fast.models.factory import new_network
from ttn_fast.text.targets import Targets
from ttn_fast.train.distributed import DistributedContext
from ttn_fast.train.task import TopicTask
from ttn_fast.train.trainer import Trainer

ENDLESS = EVERY_STEP | {"train.steps": 10**6, "train.checkpoint_every": 10**6}
UNEVEN = EVERY_STEP | {"train.batch_size": 6, "train.precision": "fp32", "train.mixup": True, "feed.held_out": 0.1}
WITH_NORMS = {"model.backbone": "caffenet-bn", "train.learning_rate": 0.01}
JOINT_ON_TIMM = TIMM | {"model.joint": 8, "train.loss": "joint", "train.batch_size": 6, "train.steps": 1}
SIZES = [26, 10, 3]
SEVERAL_RUNS = """
import json, sys, torch, ttn_fast
torch.distributed.init_process_group("gloo")
for run in json.loads(sys.argv[1]):
    try:
        ttn_fast.train_model(**run)
    except ttn_fast.InputError as error:
        print(error)
torch.distributed.destroy_process_group()
"""


def difference(model, expected, settings, topics=6):
    """The largest of any tensor's, as a share of how far training moved that tensor.

    A weight's last bit is not counted: a bias of 1 may have moved by no more than that.
    """
    start = new_network(PAPER.changed(settings).model, torch.ones(topics), seed=0).state_dict()
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (model, expected))
    gaps = {name: ((ours[name] - theirs[name]).abs() - 2**-23 * theirs[name].abs()).relu() for name in start}
    return max((gaps[name].norm() / (theirs[name] - start[name]).norm()).item() for name in start)


@pytest.fixture(scope="module")
def on_four(source, work, tmp_path_factory):
    """One launch of four processes serves many tests."""
    folder, records = tmp_path_factory.mktemp("four"), read_jsonl(source)
    for size in SIZES:
        rows = [{"text": row["text"], "image": str(source.parent / row["image"])} for row in records[: max(size, 8)]]
        rows[size:] = [row | {"text": f"And {n}?"} for n, row in enumerate(rows[size:])]  # counted, but not trained on
        ttn_fast.ingest(write_jsonl(folder / f"{size}.jsonl", rows), folder / f"corpus-{size}")
        settings = {"topics.count": 6, "topics.min_articles": 1}
        ttn_fast.fit_topics(folder / f"corpus-{size}", folder / f"targets-{size}", settings=settings)

    def run(name, size=26, recipe="paper", **changes):
        settings = UNEVEN | {f"train.{key}": value for key, value in changes.items()}
        paths = {"targets": str(folder / f"targets-{size}"), "out": str(folder / name)}
        return paths | {"recipe": recipe, "settings": settings, "device": "cpu"}

    for size in SIZES:
        ttn_fast.train_model(**run(f"one-{size}", size))
    ttn_fast.train_model(**run("one-then-four", steps=5))
    with_norms = []
    for name, settings in {"norms": UNEVEN | WITH_NORMS, "joint": UNEVEN | JOINT_ON_TIMM}.items():
        ttn_fast.train_model(**run(f"{name}-one") | {"settings": settings})
        with_norms.append(run(f"{name}-four") | {"settings": settings})
    exact = {"recipe": "small", "schedule": "step", "precision": "bf16"}
    ttn_fast.train_model(**run("compiled", steps=1, **exact))  # or all four would compile the same kernels
    runs = [run(f"four-{size}", size) for size in SIZES] + with_norms
    runs += [run("one-then-four"), run("four-then-one", steps=5), run("too-few", batch_size=3)]
    runs += [run("whole", **exact), run("resumed", steps=5, **exact), run("resumed", **exact)]
    runs += [run("whole", **exact), run("whole", momentum=0.5, **exact)]
    (script := folder / "several_runs.py").write_text(SEVERAL_RUNS)
    with ranks(4, script, json.dumps(runs)) as processes:
        outputs = [ended(process) for process in processes]
    ttn_fast.train_model(**run("four-then-one"))
    return folder, outputs


@pytest.mark.parametrize("size", SIZES)
def test_uneven_shares_learn_what_one_process_does(on_four, size):
    one, four = (on_four[0] / f"{name}-{size}" for name in ("one", "four"))
    assert difference(four, one, UNEVEN) < 0.01
    for ours, theirs in zip(read_jsonl(four / "metrics.jsonl"), read_jsonl(one / "metrics.jsonl"), strict=True):
        keys = {"step", "loss", "held_out_loss"} & set(theirs)
        assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, rel=1e-4)


def test_batch_norm_takes_its_statistics_from_all_the_processes(on_four):
    one, four = (load_file(on_four[0] / name / "model.safetensors") for name in ("norms-one", "norms-four"))
    assert one["norms.4.running_var"].ne(1).all()
    torch.testing.assert_close(four, one, rtol=1e-3, atol=1e-5)


def test_the_joint_loss_compares_a_timm_networks_pictures_with_the_whole_batchs_texts(on_four):
    """One step, as on so small a batch each further one multiplies the rounding by about 30."""
    one, four = (load_file(on_four[0] / name / "model.safetensors") for name in ("joint-one", "joint-four"))
    start = new_network(PAPER.changed(JOINT_ON_TIMM).model, torch.ones(6), seed=0).state_dict()
    for name in (name for name in start if name.startswith("timm.")):  # only that loss moves them
        assert (four[name] - one[name]).double().norm() < 0.05 * (one[name] - start[name]).double().norm() + 1e-6, name
    torch.testing.assert_close(four, one, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["one-then-four", "four-then-one"])
def test_a_run_resumes_on_another_number_of_processes(on_four, name):
    assert difference(on_four[0] / name, on_four[0] / "one-26", UNEVEN) < 0.01
    assert [line["step"] for line in read_jsonl(on_four[0] / name / "metrics.jsonl")] == list(range(1, 10))


def test_on_the_same_number_it_resumes_to_the_same_bits(on_four):
    assert_same_run(on_four[0] / "whole", on_four[0] / "resumed")


def test_only_the_leader_speaks_but_all_are_refused(on_four):
    folder, ((refusals, messages), *followers) = on_four
    assert "4 processes share each batch" in messages
    assert "train.batch_size is 3" in refusals
    assert "train.momentum was 0.9" in refusals
    assert all(out == refusals and "steps" not in err for out, err in followers)
    assert not (folder / "too-few").exists()


@pytest.mark.parametrize(("images", "batch_size"), [(26, 6), (10, 4), (10, 10), (3, 6)])
def test_no_share_is_empty_and_no_sample_comes_twice_in_an_epoch(work, images, batch_size):
    class Ids:
        def load(self, batches):
            return ((samples, torch.from_numpy(samples.ids)) for samples in batches)

    stream = Sampler(torch.arange(images).numpy(), batch_size, ModelSettings(), seed=0)
    tasks = [
        TopicTask(Targets(work / "targets"), Ids(), stream, [], False, DistributedContext(rank, 4)) for rank in range(4)
    ]
    members = [task.batches(0) for task in tasks]
    shares = [next(member)[0] for _ in range(images) for member in members]
    assert min(map(len, shares)) > 0
    assert torch.cat(shares).view(batch_size, images).sort().values.eq(torch.arange(images)).all()


def test_two_nodes_train_the_papers_layers_as_one_process_does(work, tmp_path):
    """The dense layers are narrower, but fc6 still overflows one of DDP's 25 MB buckets.

    Half of this batch is still enough for Winograd's convolution, so both runs round alike. Otherwise a dense unit may
    fall on the other side of its ReLU, which alone moves a gradient by 1%.
    """
    settings = {"model.hidden": 768, "train.steps": 2, "train.batch_size": 16, "train.precision": "fp32"}
    agent = "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    arguments = *train_arguments(work / "targets", tmp_path / "two", settings), "--json", "--threads=1"
    with forked(*agent, "--node-rank=0", *arguments) as first, forked(*agent, "--node-rank=1", *arguments) as second:
        assert (json.loads(ended(first)[0])["processes"], ended(second)[0]) == (2, "")
    ttn_fast.train_model(work / "targets", tmp_path / "one", recipe="paper", settings=settings, device="cpu")
    assert difference(tmp_path / "two", tmp_path / "one", settings) < 0.01


def test_the_dense_layers_go_out_in_bf16_before_the_convolutions_are_done(tmp_path):
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        network, events = new_network(ModelSettings(), torch.ones(6), seed=0), []
        trainer = Trainer(network, PAPER.train, torch.device("cpu"), torch.bfloat16, DistributedContext(0, 2))
        batch = torch.zeros(1, 3, 227, 227), torch.zeros(1, 6)
        trainer.step(*batch, learning_rate=0)

        def note(_state, bucket):
            events.append((bucket.buffer().dtype, bucket.buffer().numel()))
            (sent := torch.futures.Future()).set_result(bucket.buffer())
            return sent

        trainer._forward.register_comm_hook(None, note)
        network.conv5.weight.register_hook(lambda _: events.append("conv5"))
        trainer.step(*batch, learning_rate=0)
    finally:
        dist.destroy_process_group()
    assert events[:3] == [(torch.bfloat16, 4096 * 4096), (torch.bfloat16, 9216 * 4096), "conv5"]


def test_a_signal_to_one_process_stops_all_at_one_step(work, tmp_path):
    with ranks(2, *train_arguments(work / "targets", tmp_path, ENDLESS)) as (leader, follower):
        wait_for_training(leader)
        while not (tmp_path / "metrics.jsonl").read_text():
            assert leader.is_alive()
        follower.send_signal(signal.SIGUSR1)
        messages = [ended(process, 1)[1] for process in (leader, follower)]
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert all(f"at step {int(saved.stem[-9:]):,}, which is saved" in message for message in messages)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_process_ends_the_job(work, tmp_path, fate):
    with ranks(2, *train_arguments(work / "targets", tmp_path, ENDLESS | {"train.patience": 5})) as (leader, follower):
        wait_for_training(leader)
        follower.send_signal(fate)
        messages = ended(leader, 1)[1]
    assert "Another process of this run ended or stopped answering" in messages
    assert "Traceback" not in messages


def test_run_refuses_many_processes(ttn, source, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    finished = ttn("run", source, "--out", tmp_path)
    assert (finished.status, "`ttn train`" in finished.err) == (2, True)


def test_large_batch_sees_the_papers_samples_at_the_same_rate_per_sample():
    paper, large = PAPER.train, LARGE_BATCH.train
    assert large.steps * large.batch_size == paper.steps * paper.batch_size
    for step in (10_000, 249_992, 250_000, 500_000):
        assert large.learning_rate_at(step // 8, large.steps) == pytest.approx(
            8 * paper.learning_rate_at(step, paper.steps)
        )
    assert large.learning_rate_at(0, large.steps) < paper.learning_rate / 100


@pytest.mark.parametrize(
    ("job", "status", "requeues"),
    [
        ("exit 0", 0, False),
        ("exit 2", 2, False),
        ("kill -USR1 $PPID; until [ -e stop ]; do sleep 0.1; done; exit 1", 0, True),
    ],
)
def test_the_slurm_job_requeues_only_when_its_time_is_up(tmp_path, job, status, requeues):
    programs = {"srun": job, "scancel": "touch stop", "scontrol": 'echo "$@" >> asked; echo 127.0.0.1'}
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_NNODES": "1",
        "SLURM_JOB_NODELIST": "a",
    }
    script = Path(__file__).parents[2] / "scripts/train.sbatch"
    assert subprocess.run(["bash", script, "targets"], cwd=tmp_path, env=env, timeout=60).returncode == status
    assert ("requeue 7" in (tmp_path / "asked").read_text()) == requeues
