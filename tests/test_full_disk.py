"""A real small disk fills up, at many points of each command."""

import json
import shutil
import subprocess
import sys

import pytest
from caffe_files import caffemodel, caffenet
from format1.readings import unpacked

# Runs the command on ever larger disks, until it succeeds. A library's destructor or thread may print a traceback too.
SCRIPT = """
import contextlib, gc, io, json, subprocess, sys
from ttn_fast.cli import main

for first, step, command in json.loads(sys.argv[1]):
    for pages in range(first, 1000, step):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={4 * pages}k", "t", "disk"], check=True)
        with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
            try:
                main(command)
            except SystemExit as stop:
                status = stop.code
            except Exception as error:
                status = repr(error)
            gc.collect(1)
        subprocess.run(["umount", "-l", "disk"], check=True)
        print(json.dumps([command[0], status, said.getvalue()]))
        if status == 0:
            break
"""


def test_each_command_names_the_full_disk(source, tmp_path):
    (disk := unpacked(tmp_path) / "disk").mkdir()
    mounts = ["unshare", "-rm", "mount", "-t", "tmpfs", "t", disk]
    if not shutil.which("unshare") or subprocess.run(mounts).returncode:
        pytest.skip("a small disk needs Linux's user namespaces")
    settings = json.loads((tmp_path / "settings.json").read_text())["stopped"] | {"train.steps": 1}
    (tmp_path / "tiny.caffemodel").write_bytes(caffemodel(caffenet((4, 4, 4, 4, 4), hidden=8)))
    flags = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
    commands = [  # the first disk and the step to the next, in pages
        (1, 17, ["ingest", str(source)]),
        (1, 3, ["topics", "corpus", "--set=topics.count=100", "--set=topics.passes=1", "--set=topics.start=random"]),
        (1, 2, ["train", "lda/targets", "--device=cpu", *flags]),
        (1, 2, ["embed", "lda/model", "corpus", "--device=cpu"]),
        (1, 3, ["export", "lda/model", "--format=torch"]),
        (1, 3, ["import", "tiny.caffemodel"]),
    ]
    given = json.dumps([(*pages, [*command, "--out=disk/out"]) for *pages, command in commands])
    finished = subprocess.run(
        ["unshare", "-rm", sys.executable, "-c", SCRIPT, given], cwd=tmp_path, capture_output=True, text=True
    )
    runs = list(map(json.loads, finished.stdout.splitlines()))
    message = f"Error: No space left on device: the disk at {disk} is full"
    failures = [(name, status, said) for name, status, said in runs if status != 0]
    for name, status, said in failures:
        assert (status, "Traceback" in said) == (1, False), f"{name}: {said}"
        assert said.splitlines()[-1].startswith(message), name
    assert {name for name, _, _ in failures} == {command[0] for *_, command in commands}
    assert (len(runs) - len(failures), finished.stderr) == (len(commands), "")
