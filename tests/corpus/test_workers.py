import os
from types import SimpleNamespace

import pytest

from ttn_fast.utils import parallel


@pytest.mark.parametrize(("seconds", "cpu_seconds", "on_threads"), [(1, 1, True), (60, 118, True), (60, 70, False)])
def test_processes_start_only_where_threads_leave_cores_idle(seconds, cpu_seconds, on_threads, monkeypatch):
    monkeypatch.setattr(parallel, "time", SimpleNamespace(monotonic=lambda: 0, process_time=lambda: 0))
    with parallel.Workers(2) as pool:
        parallel.time.monotonic, parallel.time.process_time = lambda: seconds, lambda: cpu_seconds
        assert [(label, pid == os.getpid()) for label, pid in pool.run([("a", os.getpid)])] == [("a", on_threads)]
