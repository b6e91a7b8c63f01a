import queue
import threading
from types import SimpleNamespace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from ttn_fast.config.settings import ModelSettings
from ttn_fast.data.sampler import Sampler, centre_crops, split


def stream(images, batch_size, seed=0):
    return Sampler(np.arange(images), batch_size, ModelSettings(), seed)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 2**32 - 1))
@example(26, 6, 0)
@example(3, 16, 0)
def test_full_batches_and_every_image_once_an_epoch(images, batch_size, seed):
    ids = np.stack([stream(images, batch_size, seed).at(step).ids for step in range(images)])
    assert ids.shape == (images, batch_size)
    assert (np.sort(ids.reshape(batch_size, images)) == np.arange(images)).all()


def test_a_step_does_not_depend_on_the_ones_before():
    walked = stream(50, 16)
    for step in [*range(9), 2]:
        np.testing.assert_equal(walked.at(step), stream(50, 16).at(step))


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 9), st.integers(0, 10**9), st.integers(0, 2**32 - 1))
def test_the_stream_is_the_same_in_any_batches_from_any_step(images, size, parts, step, seed):
    whole, small = stream(images, size * parts, seed).at(step), stream(images, size, seed)
    pieces = [small.at(step * parts + part) for part in reversed(range(parts))][::-1]
    np.testing.assert_equal(whole.ids, np.concatenate([piece.ids for piece in pieces]))
    np.testing.assert_equal(whole.crops, np.concatenate([piece.crops for piece in pieces]))
    assert ((whole.crops >= 0) & (whole.crops <= [29, 29, 1])).all()


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 3)), max_size=20), st.floats(0, 1), st.integers(0, 2**32 - 1))
def test_a_split_parts_whole_articles_and_leaves_some_to_train_on(articles, share, seed):
    has_words, images = map(np.array, zip((True, 1), *articles, strict=True))
    owners = np.repeat(np.arange(len(images)), images)
    places = {"shard": owners * 0, "start": np.arange(len(owners))}
    targets = SimpleNamespace(has_words=has_words, corpus=SimpleNamespace(article_of_image=owners, offsets=places))
    trained, held_out = split(targets, share, seed)
    assert sorted([*trained, *held_out]) == np.flatnonzero(has_words[owners]).tolist()
    assert len(trained) and not set(owners[trained]) & set(owners[held_out])


def test_the_next_epoch_is_shuffled_beforehand_on_another_thread(monkeypatch):
    shuffled, real = queue.SimpleQueue(), Sampler._order

    def order(self, epoch):
        shuffled.put((epoch, threading.current_thread() is threading.main_thread()))
        return real(self, epoch)

    monkeypatch.setattr(Sampler, "_order", order)
    (walked := stream(5000, 500)).at(30)
    assert [shuffled.get(timeout=60) for _ in range(2)] == [(3, False), (4, False)]
    walked.at(40)
    assert shuffled.get(timeout=60) == (5, False)


def test_a_sorted_corpus_is_shuffled_whole_and_anew():
    first, second, reseeded = (
        stream(5000, 5000).at(0).ids,
        stream(5000, 5000).at(1).ids,
        stream(5000, 5000, 1).at(0).ids,
    )
    assert set(first[:128] // 500) == set(range(10))
    assert abs(np.corrcoef([np.arange(5000), first, second, reseeded]) - np.eye(4)).max() < 0.05


def test_crops_and_flips_cover_their_range():
    top, left, flipped = stream(10, 6000).at(0).crops.T
    assert set(top) == set(left) == set(range(30))
    assert abs(flipped.mean() - 0.5) < 0.03
    assert abs(np.corrcoef([top, left, flipped]) - np.eye(3)).max() < 0.05
    assert centre_crops(1, ModelSettings()).tolist() == [[14, 14, 0]]
