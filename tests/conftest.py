import gc
import json
import os
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
import torch
from backbones import HEAD, saved
from host_gpu import HostGpu
from tiny import TINY

import ttn_fast
from ttn_fast.apps.demo import draw_corpus
from ttn_fast.cli import main

# These start first, so that no worker is left with a long file at the end. The first ones need different kernels,
# so the workers do not compile the same ones at once.
LONGEST = [
    "test_gpu_check.py",
    "test_portability.py",
    "test_changed_sources.py",  # these two fork the worker again and again, which costs more once it has grown
    "test_training.py",
    "test_cuda_sources.py",
    "test_distributed.py",
    "test_faults.py",
    "test_bias_relu_pool_lrn.py",
    "test_profile.py",
    "test_commands.py",
    "test_timm_net.py",
    "test_export.py",
    "test_vectors.py",
    "test_queries.py",
    "test_updating.py",
    "test_loaders.py",
    "test_resuming.py",
    "test_page.py",
    "test_interface.py",
    "test_full_disk.py",
    "test_selftest.py",
    "test_cuda_graph.py",
    "test_limits.py",
]

gc.set_threshold(50_000)  # imports and Numba's compiler make millions of objects that stay

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("numprocesses"):  # each worker has one core, and a thread that spins takes another's
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def frozen_survivors():
    """A profile's trials and a graph's capture each collect garbage, which would visit all that has been imported."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def two_threads():
    """For a test that a race would fail."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def all_cores():
    yield
    ttn_fast.set_threads(None)


@pytest.fixture(scope="session")
def data():
    """Real articles and photographs, which are not ours to ship."""
    if not os.environ.get("TTN_TEST_DATA"):
        pytest.skip("TTN_TEST_DATA does not name the folder of real data")
    return Path(os.environ["TTN_TEST_DATA"])


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The table of 60 drawn articles on 6 subjects."""
    return draw_corpus(tmp_path_factory.mktemp("source"), 60)


@pytest.fixture(scope="session")
def work(source, tmp_path_factory):
    """A finished `ttn run` on `source`. Tests that change it take a copy."""
    out = tmp_path_factory.mktemp("work")
    ttn_fast.run(source, out, settings=TINY | {"train.steps": 150}, device="cpu")
    return out


@pytest.fixture(scope="session")
def vector_work(source, tmp_path_factory):
    """The same on word vectors, barely trained."""
    out = tmp_path_factory.mktemp("vector_work")
    ttn_fast.run(source, out, settings=TINY | {"topics.method": "word2vec"}, device="cpu")
    return out


@pytest.fixture(scope="session")
def pretrained(source, tmp_path_factory):
    """A finished `ttn run` on a frozen backbone, whose folder is gone since."""
    backbone, out = tmp_path_factory.mktemp("backbone"), tmp_path_factory.mktemp("pretrained")
    saved("dinov2", backbone)
    ttn_fast.run(source, out, settings=HEAD | {"model.backbone": str(backbone), "train.steps": 150}, device="cpu")
    shutil.rmtree(backbone)
    return out


@pytest.fixture(scope="session")
def host_gpu(tmp_path_factory, request):
    """The workers share what they build."""
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the CUDA sources are built for the host with g++ on Linux")
    own = tmp_path_factory.getbasetemp()
    (folder := (own.parent if hasattr(request.config, "workerinput") else own) / "host_gpu").mkdir(exist_ok=True)
    yield (gpu := HostGpu(folder))
    gpu.close()


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def ttn(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Finished(stop.value.code, *capsys.readouterr())

    return run
