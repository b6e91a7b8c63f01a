"""An artefact is a folder of open formats with a manifest, which is written last. See docs/formats.md."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from ttn_fast.errors import InputError
from ttn_fast.files import MARKER, PathLike

Kind = Literal["corpus", "targets", "model", "index", "profile", "export"]

FORMAT = 1
MANIFEST = "manifest.json"
MADE_BY = {
    "corpus": "ttn ingest",
    "targets": "ttn topics",
    "model": "ttn train",
    "export": "ttn export",
    "index": "ttn embed",
    "profile": "ttn profile",
}


@dataclass(frozen=True)
class Artefact:
    """A finished folder and its manifest."""

    path: Path
    kind: Kind
    fingerprint: str
    settings: dict[str, Any]
    inputs: dict[str, dict[str, str]]
    summary: dict[str, Any]
    files: dict[str, int]

    @classmethod
    def open(cls, path: PathLike, kind: Kind) -> Self:
        path = Path(path)
        if not (path / MANIFEST).is_file():
            raise InputError(_why_absent(path, kind))
        artefact = cls.read_manifest(path)
        if artefact.kind != kind:
            raise InputError(
                f"{path} holds the output of `{MADE_BY[artefact.kind]}`. Give the {kind} that `{MADE_BY[kind]}` wrote."
            )
        if damaged := artefact.damaged_file():
            raise InputError(f"{damaged} is missing or cut off. Copy it again, or run `{MADE_BY[kind]} --overwrite`.")
        return artefact

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        try:
            manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
            version, checksum = manifest.pop("format"), manifest.pop("checksum")
            if version <= FORMAT and checksum == digest(manifest):
                return cls(path, **manifest)
        except (ValueError, KeyError, TypeError, AttributeError):
            version = FORMAT
        if version > FORMAT:
            raise InputError(f"{path} has format {version}, and this ttn-fast reads up to {FORMAT}. Upgrade ttn-fast.")
        raise InputError(f"{path / MANIFEST} is damaged, edited or not ttn-fast's. Restore it, or make {path} again.")

    @property
    def provenance(self) -> dict[str, str]:
        """What every result from a MODEL carries: the name of its `pretrained` backbone, if it has one."""
        return {"pretrained": self.summary["pretrained"]} if "pretrained" in self.summary else {}

    def damaged_file(self) -> Path | None:
        for name, size in self.files.items():
            if not (file := self.path / name).is_file() or file.stat().st_size != size:
                return file
        return None

    def require_unchanged(self) -> None:
        """Before a file is read late, as it may now be another run's."""
        if Artefact.open(self.path, self.kind).fingerprint != self.fingerprint:
            raise InputError(f"{self.path} has been replaced since it was opened. Open it again.")

    def input(self, kind: Kind) -> "Artefact":
        """The artefact that this one was made from, refused if it has changed since."""
        if not (link := self.inputs.get(kind)):
            raise InputError(f"{self.path} was imported, so it has no {kind}. Give a model that `ttn train` wrote.")
        path = Path(os.path.normpath(self.path.resolve() / link["path"]))
        if not path.exists():
            raise InputError(f"{self.path} needs its {kind} at {path}, which is gone. Move the two folders together.")
        source = Artefact.open(path, kind)
        if source.fingerprint != link["fingerprint"]:
            again = MADE_BY[self.kind]
            raise InputError(
                f"The {kind} {path} has changed since {self.path} was made from it, so they don't belong together. "
                f"Run `{again}` again, with --overwrite."
            )
        return source


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _why_absent(path: Path, kind: Kind) -> str:
    if (path / kind / MANIFEST).is_file():
        return f"{path} is not the {kind} itself. Did you mean {path / kind}?"
    if (path / MARKER).exists():
        return f"{path} is unfinished. Run the command that writes it again."
    problem = f"has no {MANIFEST}" if path.exists() else "does not exist"
    return f"{path} {problem}. Give the folder that `{MADE_BY[kind]}` wrote."
