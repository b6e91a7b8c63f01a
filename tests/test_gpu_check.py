"""The packed check's own logic, on the CPU at a small size, in an environment with only what a bare machine has."""

import json
import os
import subprocess
import sys
import time
import venv
import zipfile
from contextlib import nullcontext
from importlib import metadata
from multiprocessing import forkserver
from pathlib import Path

import forking  # noqa: F401  (it says what this process's fork server imports)
import pytest
import torch
from packaging.requirements import Requirement
from tiny import write_jsonl

from scripts import gpu_pack
from ttn_fast.text.targets import Targets

SCRIPTS = Path(__file__).parents[1] / "scripts"
BARE = ["torch", "torchvision", "numba", "numpy", "scipy", "pillow", "pyarrow"]  # CuPy is of no use here


def with_requirements(names, extras=("",)):
    for name in names:
        yield (found := metadata.distribution(name))
        for needed in map(Requirement, found.requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                yield from with_requirements([needed.name], ["", *needed.extras])


def top_levels(distribution):
    return {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    timm = metadata.distribution("timm")  # as bare as its wheel in the kit, which Python would have to compile
    for found in {found.name: found for found in [*with_requirements(BARE), timm]}.values():
        for name in top_levels(found):
            if not (site / name).exists():
                (site / name).symlink_to(found.locate_file(name))
    for name in ("dali", "nvimgcodec"):  # they share a folder with torch's CUDA libraries
        (site / "sitecustomize.py").open("a").write(f"import sys; sys.modules['nvidia.{name}'] = None\n")
    return tmp_path / "env/bin/python"


@pytest.fixture
def kit(work, tmp_path, monkeypatch):
    def installed_as_wheels(folder, *_):
        folder.mkdir(parents=True)
        for found in map(metadata.distribution, gpu_pack.WHEELS):
            with zipfile.ZipFile(folder / f"{found.name.replace('-', '_')}-0-py3-none-any.whl", "w") as wheel:
                for file in found.files:
                    if file.parts[0] != ".." and file.suffix != ".pyc" and found.locate_file(file).exists():
                        wheel.write(found.locate_file(file), file)
        monkeypatch.setattr(gpu_pack, "MOST_BYTES", gpu_pack.size(folder) + gpu_pack.size(work / "corpus"))

    monkeypatch.setattr(gpu_pack, "download_wheels", installed_as_wheels)
    monkeypatch.setattr(sys, "argv", ["gpu_pack.py", str(work / "corpus"), "--out", str(tmp_path / "kit")])
    gpu_pack.main()
    return tmp_path / "kit"


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(SCRIPTS), str(SCRIPTS.with_name("benchmarks")), *sys.path])
    from checks import record

    return record


def test_every_part_passes_with_only_the_bare_libraries_and_the_kit(record, bare_python, kit, tmp_path):
    assert 30 < len(Targets(kit / "targets").corpus) < 60
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [bare_python, SCRIPTS / "gpu_check.py", kit, "--device=cpu", "--small", "--out", tmp_path / "record.json"]
    while (call := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode == 3:
        pass
    assert call.returncode == 0, call.stdout + call.stderr[-4000:]
    parts = json.loads((tmp_path / "record.json").read_text())["parts"]
    skipped = dict.fromkeys(["squashing", "embedding_dinov2", "embedding_clip"], "skipped")
    assert {name: part["status"] for name, part in parts.items()} == dict.fromkeys(record.PARTS, "passed") | skipped
    loaders = parts["loader_speed"]["measured"]
    assert list(loaders["loaders"]) == ["cpu, 2", "cpu, 8", "resident, 2", "resident, 8"]
    assert loaders["hardware_decoder"] == {"is_there": False, "was_used": False}
    assert set(parts["vit_learns"]["measured"]) == {"graphed", "compiled"}
    assert list(parts["training_resnet"]["measured"]["ratios"]) == ["timm"]
    for module in ("gensim", "ijson", "simplejpeg"):
        assert subprocess.run([bare_python, "-c", f"import {module}"], env=environment, capture_output=True).returncode


def test_a_call_ends_in_time_and_the_next_goes_on(record, work, tmp_path, monkeypatch):
    clock, ran = [0], []

    def outcome(part, bench, seconds):
        clock[0] += seconds // 2
        ran.append(part.__name__)
        return {"status": "failed" if part.__name__ == "graph" else "passed"}

    monkeypatch.setattr(record, "outcome", outcome)
    monkeypatch.setattr(record.selftest, "library_versions", dict)  # it reads every installed package's metadata
    monkeypatch.setattr(record, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    bench, out = record.Bench(work / "targets", torch.device("cpu"), tmp_path, True), tmp_path / "record.json"
    assert list(record.check(bench, [], out).values())[:3] == ["passed", "passed", "left"]
    while "left" in (statuses := record.check(bench, [], out)).values():
        pass
    assert (ran, statuses["graph"]) == (list(record.PARTS), "failed")
    assert record.check(bench, ["graph"], out) == {"graph": "failed"}
    monkeypatch.setattr(record.selftest, "source_hashes", lambda: {"csrc/dropout.cu": "edited"})
    assert list(record.check(bench, [], out).values()).count("passed") == 2


@pytest.mark.parametrize(("from_jpeg", "is_missed"), [(29, True), (30, False)])
def test_training_from_jpeg_must_be_three_times_stock(record, tmp_path, monkeypatch, from_jpeg, is_missed):
    speeds = {"ttn-fast, cpu": from_jpeg, "ttn-fast, resident": 90, "stock PyTorch with AMP": 10}
    result = {"results": {name: {"speed": {"median": speed}} for name, speed in speeds.items()}}
    monkeypatch.setattr(record.speeds.train, "compare", lambda *_: result)
    with pytest.raises(record.Missed) if is_missed else nullcontext():
        record.speeds.training_1024(record.Bench(tmp_path, torch.device("cuda"), tmp_path, False))


@pytest.mark.parametrize(("ratio", "is_missed"), [(0.99, True), (1, False)])
def test_a_resnet_must_train_as_fast_as_in_timms_own_set_up(record, tmp_path, monkeypatch, ratio, is_missed):
    monkeypatch.setattr(record.speeds, "_beside_timm", lambda *_, compiled: {"ratios": {"timm": {"median": ratio}}})
    with pytest.raises(record.Missed) if is_missed else nullcontext():
        record.speeds.training_resnet(record.Bench(tmp_path, torch.device("cuda"), tmp_path, False))


def test_a_network_that_only_guesses_the_mean_has_not_learned(record, work, tmp_path, monkeypatch):
    rows = torch.from_numpy(Targets(work / "targets").rows[:].copy())
    guessing = torch.nn.functional.binary_cross_entropy(rows.mean(0).expand_as(rows), rows).item() * rows.shape[1]
    write_jsonl(tmp_path / "metrics.jsonl", [{"loss": 2 * guessing}, {"loss": guessing}])
    for way in ("_graphed", "_compiled"):
        monkeypatch.setattr(record.runs, way, lambda *_: tmp_path)
    with pytest.raises(AssertionError, match=r"graphed.*compiled"):
        record.runs.resnet_learns(record.Bench(work / "targets", torch.device("cpu"), tmp_path, True))


@pytest.mark.parametrize(
    ("part", "argument", "seconds", "why"),
    [(os._exit, 1, 60, "its process died"), (time.sleep, 60, 0.1, "out of time"), (int, "x", 60, "ValueError")],
)
def test_a_failing_part_is_only_recorded(record, part, argument, seconds, why):
    forkserver.ensure_running()  # before `outcome` chooses other imports for the tests that follow
    result = record.outcome(part, argument, seconds)
    assert (result["status"], why in result["why"]) == ("failed", True)
