"""However an ingest is killed or sharded, the corpus is that of one unbroken run."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from tiny import contents, picture, write_jsonl

import ttn_fast
from ttn_fast.corpus import chunks, store
from ttn_fast.corpus.chunks import Chunk, Entry
from ttn_fast.sources import base
from ttn_fast.storage.job import DamagedChunks, Shard, WorkDirectory
from ttn_fast.storage.output import Output, open_output
from ttn_fast.utils import parallel

# As users write one, with no `__main__` guard. It kills itself at the `nth` rename of a file that matches `pattern`.
SCRIPT = """
import os, pathlib, signal, sys
import ttn_fast
from ttn_fast.corpus import store
from ttn_fast.sources import base
from ttn_fast.utils import parallel

source, out, seconds, pattern, nth = sys.argv[1:]
base.PIECE_RECORDS, store.SHARD_BYTES, parallel.SECONDS_ON_THREADS = 4, 30_000, float(seconds)
renames, replace = [], pathlib.Path.replace

def rename(old, new):
    replace(old, new)
    renames.extend([new] * new.match(pattern))
    if len(renames) == int(nth):
        os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.replace = rename
print("started", flush=True)
ttn_fast.set_threads(2)
ttn_fast.ingest(source, out)
"""


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(base, "PIECE_RECORDS", 4)
    monkeypatch.setattr(store, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(parallel, "SECONDS_ON_THREADS", float("inf"))


@pytest.fixture
def table(tmp_path):
    """Ten pieces. Each article has an image of its own, one that others have too, and some a missing one."""
    for number in range(40):
        picture(tmp_path / f"{number}.jpg", seed=number)
    records = [{"text": f"text {n}", "images": [f"{n}.jpg", f"{n % 3}.jpg"]} for n in range(40)]
    for record in records[::4]:
        record["images"].append("gone.jpg")
    return write_jsonl(tmp_path / "t.jsonl", [{"id": n} | record for n, record in enumerate(records)])


@pytest.fixture
def unbroken(table, tmp_path):
    ttn_fast.ingest(table, tmp_path / "unbroken")
    return contents(tmp_path / "unbroken")


@pytest.fixture
def decoded(monkeypatch):
    names, pack = [], chunks.pack_picture
    monkeypatch.setattr(chunks, "pack_picture", lambda path, *rest: names.append(path.name) or pack(path, *rest))
    return names


def start(source, out, pattern="never", nth=1, seconds="inf", **variables):
    (script := out.with_name(f"script{variables.get('RANK', '')}.py")).write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(ttn_fast.__file__).parents[1])} | variables
    arguments = [sys.executable, script, source, out, seconds, pattern, str(nth)]
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True)


def as_task(monkeypatch, task, count):
    for name, value in {"ID": task, "MIN": 1, "COUNT": count}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))


@pytest.mark.parametrize(
    ("pattern", "nth", "left"),
    [
        ("*.zst", 5, 20),
        ("*.jpegs", 6, 20),
        ("corpus/*.bin", 3, 0),
        ("out/*.bin", 2, 0),
        ("manifest.json", 1, 0),
    ],
    ids=["between chunks", "within a chunk", "among the shards", "while publishing", "before clearing up"],
)
def test_a_killed_ingest_goes_on_where_it_was(pattern, nth, left, table, unbroken, decoded, tmp_path):
    assert start(table, tmp_path / "out", pattern, nth).wait() == -signal.SIGKILL
    held = sum(file.stat().st_size for file in (tmp_path / "out").rglob("*") if file.suffix in (".bin", ".jpegs"))
    assert held < sum(len(content) for file, content in unbroken.items() if file.suffix == ".bin") + 2 * 30_000
    ttn_fast.ingest(table, tmp_path / "out")
    assert sorted(decoded) == [f"{number}.jpg" for number in range(40 - left, 40)]
    assert contents(tmp_path / "out") == unbroken


def test_worker_processes_run_no_script_twice_and_end_with_their_parent(table, tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text(f"text {number}")
    (pairs := tmp_path / "pairs").mkdir()
    for file in tmp_path.glob("[0-9]*"):
        shutil.move(file, pairs)
    killed = start(pairs, tmp_path / "out", "*.zst", 7, seconds="0")
    assert killed.communicate(timeout=120)[0] == "started\n"  # a worker that lived on would hold the pipe open
    assert killed.returncode == -signal.SIGKILL
    ttn_fast.ingest(pairs, tmp_path / "out"), ttn_fast.ingest(pairs, tmp_path / "threads")
    assert contents(tmp_path / "out") == contents(tmp_path / "threads")


def test_two_processes_at_once(table, unbroken, tmp_path):
    ranks = [start(table, tmp_path / "out", RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert contents(tmp_path / "out") == unbroken


def test_array_tasks_one_after_another(table, unbroken, decoded, tmp_path, monkeypatch, ttn):
    for task in (3, 1):
        as_task(monkeypatch, task, 3)
        assert ttn("ingest", table, "--out", tmp_path / "out", "--json").json["unfinished"]
    assert "unfinished" in ttn("topics", tmp_path / "out", "--out", tmp_path / "targets").err
    as_task(monkeypatch, 2, 3)
    assert ttn_fast.ingest(table, tmp_path / "out")["articles"] == 40
    assert contents(tmp_path / "out") == unbroken
    assert len(decoded) == len(set(decoded)) == 41


def test_the_last_to_leave_completes_it(table, unbroken, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with (
        open_output(out, "corpus", False, [], shared=True) as output,
        WorkDirectory(output, Shard(11, 12), "ingest", "*.zst"),
        output.unlocked(),
    ):
        with pytest.raises(ttn_fast.InputError, match="Another run"):
            ttn_fast.ingest(table, out)
        for task in range(1, 12):  # more than there are pieces
            as_task(monkeypatch, task, 12)
            assert ttn_fast.ingest(table, out)["unfinished"]
        as_task(monkeypatch, 12, 12)
        with pytest.raises(ttn_fast.InputError, match="Another run"):
            ttn_fast.ingest(table, out)
    ttn_fast.ingest(table, out)
    assert contents(out) == unbroken


def test_unfinished_work_is_neither_mixed_with_other_settings_nor_lost_to_them(table, unbroken, tmp_path, monkeypatch):
    as_task(monkeypatch, 1, 2)
    ttn_fast.ingest(table, tmp_path / "out", settings={"ingest.quality": 50})
    before = contents(tmp_path / "out/.ttn-ingest")
    as_task(monkeypatch, 1, 1)
    with pytest.raises(ttn_fast.InputError, match=r"unfinished; ingest\.quality was 50.*--overwrite"):
        ttn_fast.ingest(table, tmp_path / "out")
    assert before.items() <= contents(tmp_path / "out/.ttn-ingest").items()
    ttn_fast.ingest(table, tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == unbroken


def cut_off(file):
    file.write_bytes(file.read_bytes()[:-20])


def flipped(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("harm", [cut_off, flipped])
@pytest.mark.parametrize("names", [["2.jpegs"], ["2.jsonl.zst"], ["0.jpegs", "2.jsonl.zst", "8.jpegs"]], ids=" ".join)
def test_the_last_process_makes_anothers_damaged_chunks_again(
    names, harm, table, unbroken, decoded, monkeypatch, capsys
):
    as_task(monkeypatch, 1, 2)
    ttn_fast.ingest(table, out := table.with_name("out"))
    for name in names:
        harm(next(out.rglob(name)))
    as_task(monkeypatch, 2, 2)
    decoded.clear()
    ttn_fast.ingest(table, out)
    assert contents(out) == unbroken
    assert "computed again" in capsys.readouterr().err
    assert len(decoded) <= 20 + 8 * len(names)


def test_no_changed_bit_of_a_chunks_listing_is_misread(tmp_path):
    (chunk := Chunk(tmp_path, 0)).write([Entry({"text": "A boat lies in the harbour"}, [], None)], [])
    whole = (listing := tmp_path / "0.jsonl.zst").read_bytes()
    for place in range(len(whole)):
        listing.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(DamagedChunks):
            list(chunk.entries())


@pytest.mark.parametrize("harm", [flipped, Path.unlink])
@pytest.mark.parametrize("name", ["images-00001.bin", "articles.parquet", "offsets.npy"])
def test_damage_between_merging_and_publishing(name, harm, table, unbroken, monkeypatch):
    """By then the chunks' JPEGs are gone."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "publish", Mock(side_effect=KeyboardInterrupt))
        ttn_fast.ingest(table, out := table.with_name("out"))
    harm(next(out.rglob(name)))
    ttn_fast.ingest(table, out)
    assert contents(out) == unbroken


def test_a_disk_that_damages_every_chunk_is_named(table, monkeypatch):
    write = Chunk.write
    monkeypatch.setattr(Chunk, "write", lambda chunk, *rest: (write(chunk, *rest), flipped(chunk.jpegs)))
    with pytest.raises(ttn_fast.InputError, match="Check the disk"):
        ttn_fast.ingest(table, table.with_name("out"))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=4", (2, 4)),
        ("ID=7 MIN=7 COUNT=1", (0, 1)),
        ("ID=14 MIN=10 STEP=2 COUNT=3", (2, 3)),
        ("ID=1 MIN=0 COUNT=3 RANK=1 WORLD_SIZE=2", (3, 6)),
        ("ID=7 MIN=1 COUNT=3", "--array=0-2"),
        ("WORLD_SIZE=2", "RANK must be"),
        ("RANK=x WORLD_SIZE=2", "whole number"),
    ],
)
def test_the_shard_comes_from_the_environment(variables, expected, monkeypatch):
    for name, value in (variable.split("=") for variable in variables.split()):
        monkeypatch.setenv(name if name in ("RANK", "WORLD_SIZE") else f"SLURM_ARRAY_TASK_{name}", value)
    if isinstance(expected, str):
        with pytest.raises(ttn_fast.InputError, match=expected):
            Shard.from_environment()
    else:
        assert Shard.from_environment() == expected
