"""How decoders share batches, and how their threads make way for a graph's capture."""

import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ttn_fast.data.decoders import pool
from ttn_fast.data.decoders.pool import DecoderPool
from ttn_fast.utils import streams
from ttn_fast.utils.parallel import prefetch

CPU = torch.device("cpu")


class Numbers:
    """Its pictures are numbers, and their pixels are those numbers."""

    def __init__(self, run_length, before=lambda: None):
        self.run_length, self.before, self.taken = run_length, before, []

    def decode(self, jpegs, out):
        self.before()
        assert 0 < len(jpegs) <= self.run_length
        self.taken += jpegs
        out[:] = torch.tensor(jpegs).view(-1, 1, 1, 1)


@pytest.fixture(autouse=True, scope="module")
def small_pictures():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pool, "SIDE", 1)
        yield


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.lists(st.integers(1, 20), max_size=12))
def test_each_picture_is_decoded_once_into_its_place(run_lengths, sizes):
    numbers, decoders = iter(range(256)), list(map(Numbers, run_lengths))
    batches = [[next(numbers) for _ in range(size)] for size in sizes]
    assert [pixels[:, 0, 0, 0].tolist() for pixels in DecoderPool(decoders, CPU).decode(batches)] == batches
    assert sorted(number for decoder in decoders for number in decoder.taken) == list(range(sum(sizes)))


def test_the_gpu_and_the_cores_decode_one_batch_at_once():
    together = threading.Barrier(3, timeout=60)
    decoders = [Numbers(8, together.wait), Numbers(2, together.wait), Numbers(2, together.wait)]
    list(DecoderPool(decoders, CPU).decode([list(range(12))]))
    assert [len(decoder.taken) for decoder in decoders] == [8, 2, 2]


def test_it_reads_only_so_far_ahead_and_leaves_no_thread():
    before, batches = set(threading.enumerate()), iter([[1] * 4] * 100)
    decoded = prefetch(DecoderPool([Numbers(2), Numbers(2)], CPU).decode(batches), 2)
    next(decoded)
    decoded.close()
    assert len(list(batches)) >= 95
    assert set(threading.enumerate()) <= before


def test_a_failure_comes_in_its_batchs_turn():
    decoded = prefetch(DecoderPool([Numbers(2), Numbers(2)], CPU).decode([[1, 2, 3], [4, "five", 6], [7]]), 2)
    assert len(next(decoded)) == 3
    with pytest.raises((TypeError, ValueError)):
        next(decoded)


def test_a_capture_waits_for_work_under_way_and_holds_back_the_rest(monkeypatch):
    monkeypatch.setattr(streams, "torch", Mock(cuda=Mock(device=nullcontext, stream=nullcontext)))
    events, is_inside, may_finish = [], threading.Event(), threading.Event()

    def work(name):
        with streams.in_background(Mock(synchronize=lambda: events.append(f"{name} is complete"))):
            is_inside.set()
            may_finish.wait(60)

    first, second = (threading.Thread(target=work, args=[name]) for name in ("first", "second"))
    first.start()
    assert is_inside.wait(60)
    threading.Timer(0.05, may_finish.set).start()
    with streams.background_paused():
        second.start()
        second.join(0.05)
        events.append("capture")
    second.join()
    assert events == ["first is complete", "capture", "second is complete"]
