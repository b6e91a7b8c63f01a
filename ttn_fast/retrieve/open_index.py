"""An INDEX, opened for reading: its rows, its vectors and the model that made them."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ttn_fast.artefact import Artefact, undisturbed
from ttn_fast.embed.index import Vectors
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike
from ttn_fast.tables import TableReader
from ttn_fast.topics.text_model import TextModel


class OpenIndex:
    """Threads may share it. It keeps its files open, so it goes on reading them while `ttn embed` replaces them."""

    def __init__(self, path: PathLike) -> None:
        self.path, self._lock = Path(path), threading.Lock()
        undisturbed(self.path, self._open)

    def _open(self) -> None:
        self.artefact = Artefact.open(self.path, "index")
        self.model = self.artefact.input("model")
        self.layers: list[str] = self.artefact.settings["layer"].split(",")
        files = list(map(self.artefact.file, self.artefact.files))
        held = {"images": self.layers} | ({"articles": ["prob"]} if self.artefact.summary["articles"] else {})
        self.vectors = {
            (name, layer): Vectors(files, name, layer, self.artefact) for name in held for layer in held[name]
        }
        self._tables = {name: self.artefact.load(f"{name}.parquet", TableReader) for name in held}

    @cached_property
    def text_model(self) -> TextModel:
        return TextModel.of(self.model)

    def count(self, of: str = "images") -> int:
        return len(self._tables[of]) if of in self._tables else 0

    def rows(self, numbers: Sequence[int], of: str = "images") -> list[dict[str, Any]]:
        """Each one's `row` number, and its columns that are not empty."""
        for number in numbers:
            if not 0 <= number < self.count(of):
                raise InputError(f"{self.path} has no row {number}: it holds {self.count(of):,} {of}.")
        with self._lock:
            rows = self._tables[of].take(numbers) if numbers else []
        return [
            {"row": number} | {key: value for key, value in row.items() if value not in ("", None) or key == "name"}
            for number, row in zip(numbers, rows, strict=True)
        ]
