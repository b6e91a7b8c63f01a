"""Tests of the fast paths that run on a card's first use, and whose results are remembered.

They run in a child process, because a faulty kernel spoils its process's CUDA context, and a decoder may crash it.
"""

import functools
import json
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata, resources
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import digest, read_sealed, write_sealed
from ttn_fast.utils.devices import describe_device, is_out_of_memory
from ttn_fast.utils.log import logger

Test = Sequence[Any]  # "module:function", and the arguments that follow the device. It raises if it fails.

_SOURCES = ("csrc", "kernels", "data", "data/decoders", "models", "train")
_LIBRARIES = ("torch", "cupy", "nvidia", "simplejpeg")
_SECONDS = 120  # for a child, which takes a few unless it hangs


class Result(NamedTuple):
    problem: str = ""  # empty if it passed
    measured: Any = None
    is_final: bool = True  # false if the GPU or the disk was busy or full, which says nothing about the code


def results(what: str, tests: Mapping[str, Test], device: torch.device) -> dict[str, Result]:
    """Each test's result on this kind of card, with these sources and libraries."""
    return _results(what, json.dumps(tests), device)


def at_most(limit: float, measured: dict[str, float]) -> dict[str, float]:
    if over := {name: value for name, value in measured.items() if not value <= limit}:  # NaN is over too
        raise AssertionError(f"over {limit}: {over}")
    return measured


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ttn-fast", "selftests")


def source_hashes() -> dict[str, str]:
    root = Path(str(resources.files("ttn_fast")))
    files = sorted(file for name in _SOURCES for file in (root / name).iterdir() if file.is_file())
    return {file.relative_to(root).as_posix(): digest(file.read_bytes().hex())[:16] for file in files}


def library_versions() -> dict[str, str]:
    named = ((found.name or "", found.version) for found in metadata.distributions())
    return {name: version for name, version in sorted(named) if name.startswith(_LIBRARIES)}


@functools.cache
def _results(what: str, tests: str, device: torch.device) -> dict[str, Result]:
    from filelock import FileLock

    card = describe_device(device)
    file = folder() / f"{digest([card, _driver(), source_hashes(), library_versions(), tests])}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # with nowhere to write, they run at every start
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))  # torchrun's processes share one run
        with suppress(OSError, InputError):
            return {name: Result(*result) for name, result in read_sealed(file, "")["results"].items()}
        logger.info(f"Testing {what} on this {card}, once.")
        found: dict[str, Result] = {}
        while left := {name: test for name, test in json.loads(tests).items() if name not in found}:
            found |= _in_a_child(left, device)
        if all(result.is_final for result in found.values()):
            with suppress(OSError):
                write_sealed(file, {"card": card, "results": found})
        return found


def _driver() -> str:
    """With what the container may use of it: without `video`, there is no hardware decoder."""
    version = Path("/proc/driver/nvidia/version")
    return f"{version.read_text() if version.exists() else ''} {os.environ.get('NVIDIA_DRIVER_CAPABILITIES')}"


def _in_a_child(tests: Mapping[str, Test], device: torch.device) -> Iterator[tuple[str, Result]]:
    """The results up to the first failure, after which the child's GPU cannot be trusted."""
    command = [sys.executable, "-P", "-m", __name__, str(device), json.dumps(list(tests.values()))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "WORLD_SIZE": "1"}
    try:
        child = subprocess.run(command, env=environment, capture_output=True, timeout=_SECONDS)
        out, last_words = child.stdout, child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        is_killed = child.returncode in (-2, -9, -15)  # from outside
        ending = Result(f"it ended with status {child.returncode}: {last_words}".rstrip(": "), None, not is_killed)
    except subprocess.TimeoutExpired as late:
        out, ending = late.stdout or b"", Result(f"it had not ended after {_SECONDS} s", None, False)
    if not out:
        return ((name, Result(f"its test could not start, as {ending.problem}", None, False)) for name in tests)
    reported = [Result(*json.loads(line)) for line in out.splitlines()[1:]]
    return zip(tests, reported if reported and reported[-1].problem else [*reported, ending], strict=False)


def _run(device: torch.device, tests: Sequence[Test]) -> None:
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print too
    signal.alarm(2 * _SECONDS)  # in case its parent is killed while a kernel hangs
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    print("started", file=report)
    for function, *arguments in tests:
        try:
            result = Result("", pkgutil.resolve_name(function)(device, *arguments))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            result = Result(
                f"{type(error).__name__}: {cause}", None, not (isinstance(error, OSError) or is_out_of_memory(error))
            )
        print(json.dumps(result), file=report)
        if result.problem:
            break


if __name__ == "__main__":
    _run(torch.device(sys.argv[1]), json.loads(sys.argv[2]))
    os._exit(0)  # a spoilt context or process group may hang Python's own exit
