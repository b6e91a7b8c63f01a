"""Training runs in other processes, and comparing runs."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tiny import TINY, read_jsonl

EVERY_STEP = TINY | {"train.steps": 9, "train.log_every": 1, "train.checkpoint_every": 3, "train.drop_every": 4}


def train_arguments(targets, out, settings, recipe="paper"):
    flags = [f"--set={name}={str(value).lower()}" for name, value in settings.items()]
    return ["-m", "ttn_fast", "train", targets, "--out", out, "--recipe", recipe, "--device=cpu", *flags]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def python(*arguments, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | variables
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def ranks(count, *arguments):
    """Processes with torchrun's environment, but no agent to end the others when one fails."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        yield [
            stack.enter_context(python(*arguments, RANK=str(rank), OMP_NUM_THREADS="1", **shared))
            for rank in range(count)
        ]


def ended(process, status=0):
    """Its output and its messages."""
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err
    return out, err


def wait_for_training(process):
    assert any(" steps of " in line for line in process.stderr)


def assert_same_run(a, b):
    assert (a / "model.safetensors").read_bytes() == (b / "model.safetensors").read_bytes()
    logs = (
        [(line["step"], line["loss"], line["learning_rate"]) for line in read_jsonl(run / "metrics.jsonl")]
        for run in (a, b)
    )
    assert next(logs) == next(logs)
