"""The kinds of failure that users meet as a message, never as a traceback."""

import errno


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
