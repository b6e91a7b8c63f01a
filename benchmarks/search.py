"""Queries per second of the exact KL top-10 over a million rows: ttn-fast against PyTorch's matrix product and top-k.

    python benchmarks/search.py TARGETS [--device cpu] [--out benchmarks/results/search.json]

The queries are articles' targets. Each row of the database is a random blend of three articles' targets. Both sides
have prepared the database and hold it on the device. Stock takes it in the fastest of several chunk sizes.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import race
import torch
from torch import Tensor

import ttn_fast
from ttn_fast.devices import choose_device
from ttn_fast.kernels.kl_reference import FLOOR
from ttn_fast.profile.trials import seconds_per_call
from ttn_fast.topics.targets import Targets

K = 10
_Search = Callable[[Tensor], Tensor]


def ours(database: Tensor) -> list[_Search]:
    index = ttn_fast.KLIndex(database)
    return [lambda queries: index.search(queries, K)[1]]


def stock(database: Tensor) -> list[_Search]:
    logs = database.clamp_min(FLOOR).log()

    def search(queries: Tensor, chunk: int) -> Tensor:
        starts = range(0, len(logs), chunk)
        best = [(queries @ logs[start : start + chunk].T).topk(K) for start in starts]
        rows = torch.cat([found.indices + start for start, found in zip(starts, best, strict=True)], 1)
        return rows.gather(1, torch.cat([found.values for found in best], 1).topk(K).indices)

    return [partial(search, chunk=chunk) for chunk in (10_000, 100_000, 1_000_000)]


def speed(ways: Callable[[Tensor], list[_Search]], path: Path, device: torch.device, rows: int, count: int) -> float:
    targets, chance = np.asarray(Targets(path).rows), np.random.default_rng(0)
    shares = chance.dirichlet(np.ones(3), rows).astype(np.float32)
    blends = sum(share[:, None] * targets[chance.integers(len(targets), size=rows)] for share in shares.T)
    database, queries = (torch.from_numpy(part).to(device) for part in (blends, chance.choice(targets, count)))
    searches, some = ways(database), queries[:4].double()
    scores = some @ database.double().clamp_min(FLOOR).log().T
    for search in searches:
        torch.testing.assert_close(scores.gather(1, search(queries)[:4]), scores.topk(K).values, atol=1e-4, rtol=0)
    return count / min(seconds_per_call(partial(search, queries), device, rows / 2e6) for search in searches)


def compare(path: Path, device: torch.device, rounds: int, rows: int = 1_000_000) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, count in {"256 queries": 256, "one query": 1}.items():
        sides = {"ttn-fast": ours, "stock": stock}
        contenders = {side: partial(speed, ways, path, device, rows, count) for side, ways in sides.items()}
        results = race.race(contenders, rounds, "queries_per_second")
        record[name] = {"ratios": race.ratios(results, "queries_per_second"), "results": results}
    return record | {"rows": rows, "topics": Targets(path).rows.shape[1], **race.machine(device, "numba")}


if __name__ == "__main__":
    arguments = race.parser(__doc__).parse_args()
    race.report(compare(arguments.targets, choose_device(arguments.device), arguments.rounds), arguments.out)
