import io
import itertools
import re
import shutil
import sys
import threading
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from runs import assert_same_run
from tiny import TINY, TINY_FLAGS

import ttn_fast
from ttn_fast.config.settings import FeedSettings, ModelSettings
from ttn_fast.corpus.store import Corpus
from ttn_fast.data import decoders, loaders
from ttn_fast.data.decoders import cpu, nvjpeg, selftests
from ttn_fast.data.sampler import Sampler, split
from ttn_fast.errors import is_installed
from ttn_fast.kernels import cuda
from ttn_fast.kernels.selftest import Result
from ttn_fast.sources.pictures import Unusable
from ttn_fast.storage import artefact
from ttn_fast.text.targets import Targets
from ttn_fast.train.trainer import Trainer

NEEDS_DALI = pytest.mark.skipif(not is_installed("nvidia.dali"), reason="DALI is not installed")
DECODERS = [pytest.param(name, marks=[NEEDS_DALI] * ("dali" in name)) for name in decoders.NAMES]
CPU = torch.device("cpu")


@pytest.fixture
def nvjpeg_on_the_cpu(monkeypatch):
    """Its libraries decode a list of JPEGs on the CPU too, so all but the streams can run here."""
    monkeypatch.setattr(decoders, "missing", lambda name, device: "")


@pytest.fixture(scope="module")
def wikipedia(data, tmp_path_factory):
    work = tmp_path_factory.mktemp("wikipedia")
    ttn_fast.ingest(data / "wikipedia/articles.jsonl", work / "corpus")
    ttn_fast.fit_topics(work / "corpus", work / "targets", settings={"topics.passes": 2})
    return work


def taken(work, count, **options):
    return list(itertools.islice(ttn_fast.batches(work / "targets", device="cpu", **options), count))


@pytest.fixture(
    scope="module", params=[("work", "paper"), ("wikipedia", "paper"), ("wikipedia", "small")], ids="-".join
)
def cpu_batches(request):
    """Four batches, reached from the first step, with the arguments that should start another loader at them."""
    corpus, recipe = request.param
    work = request.getfixturevalue(corpus)
    options = {"recipe": recipe, "settings": {"train.batch_size": 16}, "seed": 5}
    start = len(Targets(work / "targets").corpus) // 16 - 2  # so an epoch ends within these four
    return taken(work, start + 4, loader="cpu", **options)[start:], work, options | {"start": start}


@pytest.mark.parametrize("loader", [*DECODERS[1:], "resident"])
def test_every_loader_gives_the_same_batches(cpu_batches, nvjpeg_on_the_cpu, loader):
    expected, work, options = cpu_batches
    for ours, theirs in zip(taken(work, 4, loader=loader, **options), expected, strict=True):
        assert torch.equal(ours.ids, theirs.ids)
        assert torch.equal(ours.targets, theirs.targets)
        torch.testing.assert_close(ours.images, theirs.images, atol=1, rtol=0)


@pytest.mark.parametrize("name", DECODERS)
def test_decoders_give_pillows_pixels_with_a_short_last_batch(work, nvjpeg_on_the_cpu, name):
    jpegs = [Targets(work / "targets").corpus.jpeg(image) for image in range(42)]
    decoder, *_ = decoders.choose_decoder(name, torch.device("cpu"))
    batches = list(decoder.decode([jpegs[:20], jpegs[20:40], jpegs[40:]]))
    assert [len(batch) for batch in batches] == [20, 20, 2]
    np.testing.assert_array_equal(torch.cat(batches), [np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs])
    assert not list(decoder.decode([]))


@pytest.mark.parametrize("name", DECODERS[:3])
def test_a_decoder_refuses_damaged_bytes_and_goes_on_working(work, nvjpeg_on_the_cpu, name):
    whole, pool = Targets(work / "targets").corpus.jpeg(0), decoders.choose_decoder(name, CPU)[0]
    Image.new("RGB", (64, 64)).save(small := io.BytesIO(), "JPEG")
    for damaged in (bytes(len(whole)), whole[:3] + bytes(999) + whole[-2:], small.getvalue()):
        with pytest.raises(Unusable):
            list(pool.decode([[whole, damaged]] * 2))
    assert len(next(pool.decode([[whole]]))) == 1


def test_decoding_works_inside_a_callers_inference_mode(work, nvjpeg_on_the_cpu):
    jpeg, pool = Targets(work / "targets").corpus.jpeg(0), decoders.choose_decoder("nvjpeg", CPU)[0]
    with torch.inference_mode():
        np.testing.assert_array_equal(next(pool.decode([[jpeg]]))[0], Image.open(io.BytesIO(jpeg)))


@pytest.mark.parametrize("side", [128, 200, 80])
def test_resizing_agrees_with_pillow(work, side):
    picture = Image.open(io.BytesIO(Targets(work / "targets").corpus.jpeg(0)))
    ours = decoders.resized(torch.from_numpy(np.array(picture))[None], side)[0]
    np.testing.assert_allclose(ours.int(), picture.resize((side, side), Image.Resampling.BICUBIC), atol=2)


@pytest.mark.parametrize("loader", [*DECODERS, "resident"])
def test_a_damaged_shard_is_named(work, tmp_path, nvjpeg_on_the_cpu, loader, monkeypatch):
    """Opening checks only the ends of a large shard, so the loader meets damage between them."""
    monkeypatch.setattr(artefact, "SMALL_FILE", 0)
    shard = shutil.copytree(work, tmp_path / "work") / "corpus/images-00000.bin"
    content = shard.read_bytes()
    shard.write_bytes(content[:4096].ljust(len(content) - 4096, b"\0") + content[-4096:])
    with pytest.raises(ttn_fast.InputError, match="corpus is damaged"):
        taken(tmp_path / "work", 1, loader=loader)


@NEEDS_DALI
def test_dali_trains_on_wikipedia_to_the_cpu_loaders_weights(ttn, wikipedia, tmp_path):
    for loader in ("dali", "cpu"):
        flags = f"--set=feed.loader={loader}", "--set=train.steps=30", "--device=cpu"
        finished = ttn("train", wikipedia / "targets", "--out", tmp_path / loader, *TINY_FLAGS, *flags)
        assert (finished.status, f"Loader: {loader} (as asked)" in finished.err) == (0, True)
    assert_same_run(tmp_path / "dali", tmp_path / "cpu")


@pytest.mark.parametrize(
    ("device", "free_gb", "batch_size", "expected"),
    [
        ("cuda", 80, 1024, r"resident \(.*19.8 GB, which fits"),
        ("cuda", 28, 128, r"resident "),
        ("cuda", 28, 1024, r"chosen \(.*too much to keep; as timed"),
        ("cuda", 24, 128, r"chosen "),
        ("cpu", 80, 128, r"chosen "),
    ],
)
def test_auto_keeps_the_corpus_if_it_fits_beside_the_step(monkeypatch, device, free_gb, batch_size, expected):
    monkeypatch.setattr(loaders, "free_memory", lambda device: free_gb * 10**9)
    monkeypatch.setattr(loaders, "choose_decoder", lambda *_, may_mix: (None, "chosen", "as timed"))
    arguments = range(100_785), ModelSettings(), batch_size, torch.device(device), torch.bfloat16
    assert re.match(expected, loaders.choose_loader(FeedSettings(), *arguments)[1])


@pytest.mark.parametrize(
    ("speeds", "may_mix", "expected"),
    [
        ({"cpu": 40, "dali": 20, "dali+cpu": 55, "nvjpeg+cpu": 50}, True, "dali+cpu"),
        ({"cpu": 10, "dali": 20, "dali+cpu": 28}, False, "dali"),
        ({"cpu": 20, "nvjpeg": 1.5, "nvjpeg+cpu": 20.5}, True, "cpu"),
        ({"cpu": 20, "nvjpeg+cpu": 25, "dali+cpu": None}, True, "nvjpeg+cpu"),
    ],
)
def test_auto_takes_the_fastest_decoders_that_are_right(monkeypatch, speeds, may_mix, expected):
    results = {name: Result("" if speed else "wrong pixels", speed) for name, speed in speeds.items()}
    monkeypatch.setattr(decoders, "timings", lambda device: results)
    monkeypatch.setattr(decoders, "new_pool", lambda name, device, cores: name)
    pool, name, why = decoders.choose_decoder("auto", torch.device("cuda"), may_mix)
    assert (pool, name) == (expected, expected)
    assert ("dali+cpu failed its self-test: wrong pixels" in why) == (None in speeds.values())


def test_a_decoder_with_wrong_pixels_fails_its_self_test(monkeypatch):
    real = cpu.Decoder.decode
    monkeypatch.setattr(cpu.Decoder, "decode", lambda self, jpegs, out: real(self, jpegs[::-1], out))
    with pytest.raises(AssertionError, match="difference from Pillow"):
        selftests.speed(CPU, "cpu", 2)


@pytest.mark.parametrize(
    ("gone", "expected"),
    [(["torchvision.io"], "nvjpeg"), (["torchcodec.decoders"], "nvjpeg"), (nvjpeg._LIBRARIES, "cpu")],
)
def test_a_run_survives_the_loss_of_a_librarys_decoder(
    ttn, work, tmp_path, nvjpeg_on_the_cpu, monkeypatch, gone, expected
):
    for library in nvjpeg._LIBRARIES:
        if library in gone and is_installed(library):
            monkeypatch.delattr(f"{library}.decode_jpeg")
        elif library not in gone:
            pytest.importorskip(library)
    monkeypatch.setattr(nvjpeg, "_working_function", nvjpeg._working_function.__wrapped__)
    finished = ttn(
        "train", work / "targets", "--out", tmp_path, *TINY_FLAGS, "--set=feed.loader=nvjpeg", "--device=cpu"
    )
    assert (finished.status, f"Loader: {expected} (" in finished.err) == (0, True)
    assert ("nvjpeg has no decoder here" in finished.err) == (expected == "cpu")


@pytest.mark.parametrize("loader", ["cpu", "resident"])
def test_for_a_gpu_the_thread_that_steps_does_none_of_the_loading(work, host_gpu, monkeypatch, loader):
    options = {"settings": TINY | {"train.batch_size": 3}, "loader": loader}
    expected, threads = taken(work, 3, **options), {}

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*arguments):
            threads.setdefault(name, set()).add(threading.current_thread())
            return real(*arguments)

        monkeypatch.setattr(owner, name, watched)

    host_gpu.install(monkeypatch)
    for owner, name in [
        (Sampler, "at"),
        (Corpus, "jpegs"),
        (Targets, "of_images"),
        (cuda, "upload"),
        (cuda, "run"),
    ]:
        watch(owner, name)
    for found, batch in zip(taken(work, 3, **options), expected, strict=True):
        torch.testing.assert_close((found.images, found.targets, found.ids), (batch.images, batch.targets, batch.ids))
    assert len(threads) == 5
    assert threading.current_thread() not in set().union(*threads.values())


@pytest.mark.parametrize(("most_kept", "readings"), [(2**30, 1), (0, 4)])
def test_held_out_pictures_are_decoded_once_if_they_fit(work, tmp_path, monkeypatch, most_kept, readings):
    settings = TINY | {"feed.held_out": 0.2, "train.checkpoint_every": 1}
    expected = ttn_fast.train_model(work / "targets", tmp_path / "resident", settings=settings, device="cpu")
    read, real = Counter(), Corpus.jpegs
    monkeypatch.setattr(Corpus, "jpegs", lambda corpus, images: read.update(images.tolist()) or real(corpus, images))
    monkeypatch.setattr(loaders, "_SMALL_BYTES", most_kept)
    monkeypatch.setattr(decoders, "new_pool", pools := Mock(wraps=decoders.new_pool))
    found = ttn_fast.train_model(
        work / "targets", tmp_path / "cpu", settings=settings | {"feed.loader": "cpu"}, device="cpu"
    )
    assert found["held_out_loss"] == expected["held_out_loss"]
    assert {read[image] for image in split(Targets(work / "targets"), 0.2, 0)[1]} == {readings}
    assert pools.call_count == 1


@pytest.mark.parametrize(
    ("flag", "way_out"),
    [
        ("--set=feed.loader=dali", 'pip install ".[cuda'),
        ("--set=feed.loader=nvjpeg", "--device cuda"),
        ("--set=feed.loader=resident", "feed.loader=auto"),
        ("--device=cuda:99", "nvidia-smi"),
    ],
)
def test_what_was_asked_for_and_is_not_there_is_refused(ttn, work, tmp_path, monkeypatch, flag, way_out):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    monkeypatch.setattr(loaders, "free_memory", lambda device: 0)
    finished = ttn("train", work / "targets", "--out", tmp_path / "model", "--device=cpu", flag)
    assert (finished.status, way_out in finished.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), RuntimeError("Can't allocate 4096 bytes on device 0.")]
)
def test_running_out_of_gpu_memory_names_what_to_lower(work, tmp_path, monkeypatch, error):
    def fail(*_, learning_rate):
        raise error

    monkeypatch.setattr(Trainer, "step", fail)
    with pytest.raises(ttn_fast.InputError, match=r"out of memory. Lower train.batch_size"):
        ttn_fast.train_model(work / "targets", tmp_path, settings=TINY)
