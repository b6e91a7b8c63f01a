import math

import numpy as np
import pytest
import torch
from error_rule import assert_error_rule
from hypothesis import given
from hypothesis import strategies as st

from ttn_fast.errors import InputError
from ttn_fast.kernels import kl_topk_gpu
from ttn_fast.kernels.kl_reference import reference
from ttn_fast.kernels.kl_topk import KLIndex, kl_topk

both_directions = pytest.mark.parametrize("reverse", [False, True])


def distributions(count, topics, seed, sparsity=0.3):
    return np.random.default_rng(seed).dirichlet(np.full(topics, sparsity), count).astype(np.float32)


@both_directions
@pytest.mark.parametrize(
    ("queries", "rows", "topics", "k"), [(1, 1, 3, 1), (7, 33, 5, 33), (3, 70_001, 40, 10), (66, 999, 301, 50)]
)
def test_error_rule(queries, rows, topics, k, reverse):
    q, database = (torch.from_numpy(distributions(n, topics, seed)) for seed, n in enumerate([queries, rows]))
    distances, indices = kl_topk(q, database, k, reverse)
    exact, exact_indices = reference(q.double(), database.double(), k, reverse)
    assert_error_rule(distances, reference(q, database, k, reverse)[0], exact)
    assert torch.equal(indices, exact_indices)


@given(st.integers(1, 70), st.integers(1, 150), st.integers(1, 160), st.booleans(), st.integers(0, 99))
def test_ties_go_to_the_lower_row(queries, rows, k, reverse, seed):
    database = distributions(4, 6, seed, sparsity=2)[np.random.default_rng(seed).integers(4, size=rows)]
    q = distributions(queries, 6, seed + 1, sparsity=2)
    expected = reference(q, torch.from_numpy(database).double(), k, reverse)[1]
    assert np.array_equal(kl_topk(q, database, k, reverse)[1], expected)


def test_zeros():
    distances, indices = kl_topk([[1, 0]], [[0, 1], [0.5, 0.5], [1, 0]], 5)
    assert indices.tolist() == [[2, 1, 0]]
    assert distances[0].tolist() == pytest.approx([0, math.log(2), math.log(1e12)])
    distances, _ = kl_topk([[1, 0]], [[0.5, 0.5]], 1, reverse=True)
    assert distances.item() == pytest.approx(math.log(0.5) + 0.5 * math.log(1e12))


def test_one_index_serves_both_directions():
    q, database = distributions(5, 8, 0), distributions(100, 8, 1)
    index = KLIndex(database)
    for reverse in (False, True, False):
        np.testing.assert_array_equal(index.search(q, 3, reverse)[1], kl_topk(q, database, 3, reverse)[1])


@pytest.mark.launches_nothing
def test_nothing_to_search():
    assert kl_topk(np.empty((0, 4)), distributions(5, 4, 0), 2)[1].shape == (0, 2)
    assert kl_topk(distributions(5, 4, 0), np.empty((0, 4)), 2)[1].shape == (5, 0)


@pytest.mark.parametrize(
    ("queries", "k", "cause"),
    [
        ([[math.nan, 1]], 1, "NaN"),
        ([[-1, 2]], 1, "negative"),
        ([[1, 0, 0]], 1, "3 columns"),
        ([1, 0], 1, "rows, topics"),
        ([[1, 0]], 0, "k must"),
    ],
)
@pytest.mark.launches_nothing
def test_bad_input(queries, k, cause):
    with pytest.raises(InputError, match=cause):
        kl_topk(queries, [[0.5, 0.5]], k)


@both_directions
@pytest.mark.parametrize("k", [5, 2000])
def test_a_database_streams_through_the_gpu_in_chunks(monkeypatch, k, reverse):
    monkeypatch.setattr(kl_topk_gpu, "_CHUNK_VALUES", 1100 * 6)
    monkeypatch.setattr(kl_topk_gpu, "_MOST_QUERIES", 2)
    monkeypatch.setattr(kl_topk_gpu, "has_room", lambda device: False)
    database = distributions(900, 6, 0, sparsity=2)[np.random.default_rng(0).integers(900, size=2203)]
    q, search = distributions(3, 6, 1, sparsity=2), kl_topk_gpu.GpuSearch(database, torch.device("cpu"), reverse)
    distances, indices = search.search(q, k)
    exact, exact_indices = reference(q, torch.from_numpy(database).double(), k, reverse)
    torch.testing.assert_close(distances, exact.float())
    assert torch.equal(indices[:, :50], exact_indices[:, :50])
    assert not search._kept


@both_directions
def test_a_float16_database_gives_the_answers_of_its_values(reverse):
    q, halves = distributions(9, 40, 0), distributions(3000, 40, 1).astype(np.float16)
    halves[::7, 3] = -0.0
    np.testing.assert_array_equal(kl_topk(q, halves, 5, reverse), kl_topk(q, halves.astype(np.float32), 5, reverse))
