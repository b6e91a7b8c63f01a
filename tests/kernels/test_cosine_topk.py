import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ttn_fast.errors import InputError
from ttn_fast.kernels import cosine_topk
from ttn_fast.kernels.cosine_topk import CosineIndex, reference

STAND_IN = torch.device("cpu")  # runs the code for a GPU


@pytest.fixture(scope="module", params=["numba"])
def backend(request):
    """There is no CUDA kernel."""
    return request.param


def vectors(kind, count, dimensions, seed):
    chance = np.random.default_rng(seed)
    rows = chance.standard_normal((count, dimensions))
    return {
        "normal": lambda: rows,
        "relu": lambda: np.maximum(rows, 0),
        "signs": lambda: np.sign(rows),
        "nearly alike": lambda: 1 + 10.0 ** chance.integers(-7, 0) * rows,
        "with outliers": lambda: rows**7,
        "with zero rows": lambda: rows * chance.integers(2, size=(count, 1)),
        "of any size": lambda: rows * 10.0 ** chance.integers(-44, 38, size=(count, 1)),
    }[kind]().astype(np.float32)


kinds = st.sampled_from(["normal", "relu", "signs", "nearly alike", "with outliers", "with zero rows", "of any size"])


def plainly(queries, rows, k):
    """Each query is the first of its index, so nothing is screened."""
    return tuple(map(np.concatenate, zip(*(CosineIndex(rows).search(q[None], k) for q in queries), strict=True)))


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("kind", "count", "dimensions", "k"),
    [("normal", 1, 3, 1), ("with zero rows", 33, 5, 50), ("normal", 5001, 128, 256), ("relu", 200, 9216, 10)],
)
def test_every_path_agrees_with_the_reference(kind, count, dimensions, k, dtype):
    queries, rows = vectors(kind, 7, dimensions, 0), vectors(kind, count, dimensions, 1).astype(dtype)
    found, expected = plainly(queries, rows, k), reference(queries, rows, k)
    np.testing.assert_allclose(found[0], expected[0], rtol=2**-23)
    np.testing.assert_array_equal(found[1], expected[1])
    assert_same(CosineIndex(rows).search(queries, k), found)
    assert_same(CosineIndex(rows, STAND_IN).search(queries, k), found)


@settings(max_examples=200)
@given(kinds, kinds, st.integers(2, 40), st.sampled_from([1, 2, 3, 4, 17, 128, 3001]), st.integers(0, 999))
def test_a_bound_is_never_above_its_distance(query_kind, row_kind, count, dimensions, seed):
    queries, rows = vectors(query_kind, count, dimensions, seed), vectors(row_kind, count, dimensions, seed + 1)
    exact = np.concatenate([CosineIndex(rows[[i]]).search(queries[[i]], 1)[0] for i in range(count)])
    heaps, found = np.repeat(np.nextafter(exact, np.inf), count, 1), np.full((count, count), -1)
    codes = cosine_topk._prepare(rows)
    terms = cosine_topk._terms(queries, codes.axis)
    cosine_topk._screen(codes, terms, queries, cosine_topk._for_numba(rows), 0, count, heaps, found)
    assert (found == np.arange(count)[:, None]).any(1).all()


@pytest.mark.parametrize("kind", ["normal", "relu", "nearly alike"])
def test_the_screen_rules_out_most_rows(kind):
    """Every row that passes is rescored as the query itself, and so is found at distance 0."""
    rows = vectors("normal", 1001, 128, 0) / 20 + 1 if kind == "nearly alike" else vectors(kind, 1001, 128, 0)
    query, rows = rows[:1], rows[1:]
    heaps, found = np.full((1, 1000), reference(query, rows, 10)[0][0, -1]), np.full((1, 1000), -1)
    codes, copies = cosine_topk._prepare(rows), cosine_topk._for_numba(np.repeat(query, 1000, 0))
    cosine_topk._screen(codes, cosine_topk._terms(query, codes.axis), query, copies, 0, 1000, heaps, found)
    assert 10 <= (found >= 0).sum() < 30


@settings(max_examples=15)
@given(kinds, st.sampled_from([1, 5, 21]), st.integers(1, 150), st.integers(1, 160), st.integers(0, 999))
def test_ties_go_to_the_lower_row_however_the_work_is_split(kind, queries, count, k, seed):
    distinct, which = vectors(kind, 20, 19, seed), np.random.default_rng(seed).integers(20, size=count)
    q, rows = vectors(kind, queries, 19, seed + 1), distinct[which]
    alone = np.hstack([plainly(q, row[None], 1)[0] for row in distinct])[:, which]
    nearest = np.argsort(alone, stable=True)[:, :k]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cosine_topk, "thread_count", lambda: 3)
        monkeypatch.setattr(cosine_topk, "_VALUES_PER_THREAD", 1)
        monkeypatch.setattr(cosine_topk, "_GPU_VALUES", 760)
        for index in CosineIndex(rows), CosineIndex(rows, STAND_IN):
            for _ in range(2):
                assert_same(index.search(q, k), (np.take_along_axis(alone, nearest, 1), nearest))


def test_every_float16_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    rows, query = np.stack([values, np.roll(values, 1000)], 1), np.float32([[1, -2]])
    assert_same(plainly(query, rows, len(rows)), plainly(query, rows.astype(np.float32), len(rows)))


@pytest.mark.parametrize("gpu", [None, STAND_IN])
def test_a_vector_without_a_direction_is_at_distance_one(gpu):
    rows = np.float32([[-1, 0], [0, 0], [np.nan, 1], [np.inf, 1], [3, 0]])
    distances, indices = CosineIndex(rows, gpu).search(np.float32([[2, 0], [0, 0]]), 4)
    assert distances.tolist() == [[0, 1, 1, 1], [1, 1, 1, 1]]
    assert indices.tolist() == [[4, 1, 2, 3], [0, 1, 2, 3]]


def test_no_rows_or_no_queries_give_empty_results():
    rows = vectors("normal", 5, 4, 0)
    assert CosineIndex(rows[:0]).search(rows, 3)[1].shape == (5, 0)
    assert CosineIndex(rows).search(rows[:0], 3)[1].shape == (0, 3)


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [([[1, 2]], 0, "k must be"), ([1, 2], 1, r"\[n, 2\]"), ([[1, 2, 3]], 1, r"\[n, 2\]"), ([[1, np.nan]], 1, "NaN")],
)
def test_bad_arguments_are_refused(queries, k, message):
    with pytest.raises(InputError, match=message):
        CosineIndex(np.eye(2)).search(np.array(queries), k)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_first_query_keeps_nothing_and_a_second_a_byte_a_value(dtype):
    rows, kept = vectors("normal", 5000, 128, 0).astype(dtype), []
    for queries in rows[:1], rows[:2]:
        CosineIndex(rows).search(queries, 1)  # compiling allocates too
    tracemalloc.start()
    index = CosineIndex(rows)
    for _ in range(2):
        index.search(rows[:1], 1)
        kept.append(tracemalloc.get_traced_memory()[0] / rows.size)
    tracemalloc.stop()
    assert kept[0] < 0.05 and 1 < kept[1] < 1.15
