"""SIGKILL at a chosen change to the disk."""

import itertools
import os
import signal
import sys

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.truncate"}


def is_killed(work, nth):
    """Do `work` in a child process, which dies before its `nth` change to the disk."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    numbers = itertools.count()

    def count(event, arguments):
        if (event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)) and next(numbers) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count)
        work()
        os._exit(0)
    finally:
        os._exit(1)
