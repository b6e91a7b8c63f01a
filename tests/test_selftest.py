"""A card's first use: the tests run apart, their results are remembered, and what fails gives way."""

import sys
from functools import partial

import pytest
import torch

from ttn_fast.kernels import cuda, dropout, selftest, selftests
from ttn_fast.kernels.selftest import Result
from ttn_fast.kernels.tensors import describe_operators

CPU = torch.device("cpu")
CHECKS = """
import ctypes, torch
def passes(device, number):
    print("a library's chatter")
    return [str(device), number]
def raises(device):
    raise ArithmeticError("wrong\\nand more")
def crashes(device):
    ctypes.string_at(0)
def is_full(device):
    raise torch.OutOfMemoryError("no room")
"""


@pytest.fixture
def results(tmp_path, monkeypatch):
    """As a new process would get them."""
    (tmp_path / "some_checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(selftest, "_results", selftest._results.__wrapped__)
    return partial(selftest.results, "some checks", device=CPU)


@pytest.fixture
def children(monkeypatch):
    """The tests of each child, which passes them all without being started."""
    started = []
    monkeypatch.setattr(
        selftest, "_in_a_child", lambda tests, _: started.append(tests) or dict.fromkeys(tests, Result())
    )
    return started


def test_a_failure_or_a_crash_costs_only_its_own_test(results, monkeypatch):
    tests = {name: [f"some_checks:{name}"] for name in ("raises", "crashes")} | {"passes": ["some_checks:passes", 7]}
    found = results(tests)
    assert (found["raises"], found["passes"]) == (Result("ArithmeticError: wrong"), Result("", ["cpu", 7]))
    assert found["crashes"].problem.startswith("it ended with status -11")
    monkeypatch.setattr(sys, "executable", "no child is started again")
    assert results(tests) == found


def test_a_full_gpu_or_a_child_that_cannot_start_is_not_remembered(results, monkeypatch):
    assert results({"a": ["some_checks:is_full"]})["a"].problem == "OutOfMemoryError: no room"
    monkeypatch.setattr(sys, "executable", "false")
    assert all("could not start" in result.problem for result in results({"a": ["x"], "b": ["y"]}).values())
    assert not list(selftest.folder().glob("*.json"))


@pytest.mark.parametrize("changed", ["describe_device", "source_hashes", "library_versions", "_driver"])
def test_another_card_or_other_code_is_tested_again(results, children, monkeypatch, changed):
    results({"a": ["x"]}), results({"a": ["x"]})
    monkeypatch.setattr(selftest, changed, lambda *_: "other")
    results({"a": ["x"]})
    assert len(children) == 2


def test_a_damaged_or_unwritable_memory_only_costs_time(results, children, monkeypatch):
    results({"a": ["x"]})
    (file,) = selftest.folder().glob("*.json")
    file.write_text(file.read_text().replace('""', '"a flipped bit"'))
    assert results({"a": ["x"]}) == {"a": Result()}
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert results({"a": ["x"]}) == {"a": Result()}
    assert len(children) == 3


def test_the_hashes_cover_the_gpu_path():
    assert {"csrc/kl_topk.cu", "kernels/cuda.py", "data/decoders/dali.py", "train/cuda_graph.py"} <= set(
        selftest.source_hashes()
    )


@pytest.mark.parametrize("source", cuda.SOURCES)
def test_the_cuda_sources_pass_on_their_own_kernels(host_gpu, monkeypatch, source):
    host_gpu.install(monkeypatch)
    launched = []
    monkeypatch.setattr(cuda, "run", lambda *launch: launched.append(launch[0]) or host_gpu.run(*launch))
    cases = selftests.errors(CPU, source, batch=2)
    assert set(launched) == {source}
    assert len(launched) >= len(cases) > 0


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_kernel_fails(monkeypatch, factor):
    monkeypatch.setattr(dropout, "dropout", lambda *arguments: factor * dropout.reference(*arguments))
    with pytest.raises(AssertionError, match="dropout, fp32"):
        selftests.errors(CPU, "dropout")


def test_a_kernel_that_failed_gives_way_and_the_run_says_so(host_gpu, monkeypatch, capsys):
    host_gpu.install(monkeypatch)
    monkeypatch.setattr(cuda, "_failures", {})
    found = {source: Result("too large an error" * (source == "dropout")) for source in cuda.SOURCES}
    monkeypatch.setattr(selftest, "results", lambda what, tests, device: {name: found[name] for name in tests})
    arguments, launches = (torch.randn(4, 8), 0.5, 0, torch.tensor(3)), host_gpu.launches
    assert torch.equal(dropout.dropout(*arguments), dropout.reference(*arguments))
    assert (host_gpu.launches, cuda.has_kernel("sgd_update", arguments[0])) == (launches, True)
    assert capsys.readouterr().err.count("dropout failed its self-test (too large an error)") == 1
    assert "PyTorch's for dropout" in describe_operators(torch.device("cuda"))
