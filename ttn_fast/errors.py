"""The failures that users meet as a message, never as a traceback, such as a missing optional library."""

import errno
from importlib import metadata
from importlib.util import find_spec


class InputError(ValueError):
    """A mistake in the user's input or usage. The message names the cause and the way out. Exit status 2."""


class TrainingError(RuntimeError):
    """Training could not go on. The last good checkpoint is still there. Exit status 1."""


class FullDiskError(OSError):
    """What was finished is still there. Exit status 1."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.ENOSPC


def diverged(what: str, step: int) -> TrainingError:
    return TrainingError(
        f"The {what} not finite at step {step}, so training stopped. Any earlier checkpoint is kept. "
        "Train again with a lower train.learning_rate, and --overwrite."
    )


def is_installed(module: str) -> bool:
    """Without importing it, which may take seconds."""
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def require(extra: str, what: str, *modules: str) -> None:
    for module in modules:
        if not is_installed(module):
            raise InputError(f"{what} needs {module}. Run {extra_command(extra)}.")


def extra_command(extra: str) -> str:
    """An install from a wheel or a git URL has no clone, so the extra's libraries are also named."""
    in_clone = f'`pip install ".[{extra}]"` in the ttn-fast clone'
    declared = [line for found in metadata.distributions(name="ttn-fast") for line in found.requires or []]
    libraries = sorted({f'"{line.partition(";")[0]}"' for line in declared if f'extra == "{extra}"' in line})
    return f"{in_clone}, or `pip install {' '.join(libraries)}` anywhere" if libraries else in_clone
