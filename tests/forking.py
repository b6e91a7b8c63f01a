"""A process that starts with torch already imported, which saves it several seconds."""

import gc
import multiprocessing
import os
import runpy
import sys

import torch

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])


class Forked(_SERVER.Process):
    """Stands in for the `Popen` of `python ARGUMENTS`. What it prints goes to files in `folder`."""

    def __init__(self, arguments, environment, folder):
        super().__init__()
        self.arguments, self.environment, self.out, self.err = arguments, environment, folder / "out", folder / "err"
        self.out.touch(), self.err.touch()

    def run(self):
        gc.freeze()
        for number, path in [(1, self.out), (2, self.err)]:
            os.dup2(os.open(path, os.O_WRONLY), number)
        os.environ.clear()
        os.environ.update(self.environment)
        if threads := os.environ.get("OMP_NUM_THREADS"):  # torch read it before the fork
            torch.set_num_threads(int(threads))
        if self.arguments[0] == "-m":
            sys.argv = self.arguments[1:]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = self.arguments
            runpy.run_path(sys.argv[0], run_name="__main__")

    @property
    def returncode(self):
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout):
        self.join(timeout)
        return self.out.read_text(), self.err.read_text()
