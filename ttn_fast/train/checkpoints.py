"""Checkpoints: one safetensors file each, which counts only once it has been renamed into place."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ttn_fast.errors import TrainingError
from ttn_fast.files import atomic
from ttn_fast.model.bundle import save_tensors
from ttn_fast.progress import say

_KEPT = 2


class Checkpoints:
    def __init__(self, model_folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = model_folder / "checkpoints", scratch

    def __len__(self) -> int:
        return len(self._paths())

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"step-{step:09}.safetensors"
        try:
            with atomic(path, self._scratch) as temporary:
                save_tensors(state, temporary)
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"Cannot write {path}: {error}. The same command resumes from the one before."
            ) from None
        self.keep_newest(_KEPT)

    def newest(self) -> dict[str, Tensor] | None:
        for path in reversed(self._paths()):
            try:
                return load_file(path)
            except SafetensorError as error:
                say(f"{path} is damaged ({error}), so it is set aside.")
                path.rename(path.with_suffix(".damaged"))
        return None

    def keep_newest(self, count: int) -> None:
        for path in self._paths()[::-1][count:]:
            path.unlink()

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob(f"step-{'[0-9]' * 9}.safetensors"))
