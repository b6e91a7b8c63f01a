"""Queries a second of the exact KL top-10 over a million rows: ttn-fast against inner products with the rows' logs.

The queries are articles' targets, or the topics that a `small` model sees in pictures, which are smoother. Each row
of the database is a random blend of three of them. Every side has prepared the database, and its answers are checked.
The peer is faiss's `IndexFlatIP` on a CPU, and on a GPU PyTorch's matrix product and `topk`, in its fastest chunk size.
"""

import itertools
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import race
import torch
from torch import Tensor

import ttn_fast
from ttn_fast.apps.profile.trials import seconds_per_call
from ttn_fast.kernels.kl_reference import FLOOR
from ttn_fast.text.targets import Targets

K, ROWS = 10, 1_000_000
_QUERIES = 256  # a smaller batch goes through them all in turn
_STEPS = 600  # of the model that reads the pictures
_OPENBLAS_KERNELS = {"AVX512": "SkylakeX", "AVX2": "Haswell"}

_Search = Callable[[Tensor], Tensor]
_Side = Callable[[Tensor], list[_Search]]


def ours(database: Tensor) -> list[_Search]:
    index = ttn_fast.KLIndex(database)
    return [lambda queries: index.search(queries, K)[1]]


def flat_index(database: Tensor) -> list[_Search]:
    # Its wheel's OpenBLAS is old, and falls back to SSE on a processor that it doesn't know, at half the speed.
    if kernels := _OPENBLAS_KERNELS.get(torch.backends.cpu.get_cpu_capability()):
        os.environ["OPENBLAS_CORETYPE"] = kernels
    import faiss

    index = faiss.IndexFlatIP(database.shape[1])
    index.add(database.clamp_min(FLOOR).log().numpy())
    return [lambda queries: torch.from_numpy(index.search(queries.numpy(), K)[1])]


def product(database: Tensor) -> list[_Search]:
    logs = database.clamp_min(FLOOR).log()

    def search(queries: Tensor, chunk: int) -> Tensor:
        starts = range(0, len(logs), chunk)
        best = [(queries @ logs[start : start + chunk].T).topk(K) for start in starts]
        rows = torch.cat([found.indices + start for start, found in zip(starts, best, strict=True)], 1)
        return rows.gather(1, torch.cat([found.values for found in best], 1).topk(K).indices)

    return [partial(search, chunk=chunk) for chunk in (10_000, 100_000, 1_000_000)]


CPU_PEERS, GPU_PEERS = {"faiss": flat_index}, {"PyTorch": product}


def picture_topics(targets: Path, work: Path, device: torch.device) -> Path:
    """A file of `prob` for each picture of the corpus."""
    options = {"recipe": "small", "settings": {"train.steps": _STEPS}, "device": str(device)}
    race.apart(ttn_fast.train_model, targets, work / "model", **options)()
    race.apart(ttn_fast.build_index, work / "model", Targets(targets).corpus.artefact.path, work / "index")()
    return min(work.glob("index/images-prob-*.npy"))


def _vectors(path: Path) -> np.ndarray:
    return np.asarray(Targets(path).rows) if path.is_dir() else np.load(path)


def speed(side: _Side, path: Path, device: torch.device, count: int, rows: int) -> race.Measures:
    targets, chance = _vectors(path), np.random.default_rng(0)
    shares = chance.dirichlet(np.ones(3), rows).astype(np.float32)
    blends = sum(share[:, None] * targets[chance.integers(len(targets), size=rows)] for share in shares.T)
    database, queries = (torch.from_numpy(part).to(device) for part in (blends, chance.choice(targets, _QUERIES)))
    searches, batches = side(database), queries.split(count)
    scores = batches[0][:4].double() @ database.double().clamp_min(FLOOR).log().T
    for search in searches:
        torch.testing.assert_close(scores.gather(1, search(batches[0])[:4]), scores.topk(K).values, atol=1e-4, rtol=0)

    def seconds(search: _Search) -> float:
        turns = itertools.cycle(batches)
        return seconds_per_call(lambda: search(next(turns)), device, 2 * rows / ROWS)

    return {"speed": count / min(map(seconds, searches))}


def compare(
    path: Path, device: torch.device, rounds: int, count: int, rows: int = ROWS, peers: Mapping[str, _Side] = {}
) -> dict[str, Any]:
    sides = {race.OURS: ours, **(peers or (GPU_PEERS if device.type == "cuda" else CPU_PEERS))}
    contenders = {name: race.apart(speed, side, path, device, count, rows) for name, side in sides.items()}
    topics = _vectors(path).shape[1]
    work = {"fp32 FLOP": 2 * rows * topics, f"{device.type} bytes": 4 * rows * topics // count}
    return race.race(contenders, rounds, "queries") | {"work": work, "rows": rows, "topics": topics}
