import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from ttn_fast.feed.samples import SampleStream, centre_crops
from ttn_fast.model.settings import ModelSettings


def stream(images, batch_size, seed=0):
    return SampleStream(np.arange(images), batch_size, ModelSettings(), seed)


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
