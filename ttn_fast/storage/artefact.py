"""An artefact is a folder of open formats with a manifest, which is written last. See docs/formats.md."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from ttn_fast.errors import InputError
from ttn_fast.storage.checksums import add_sums, content_hash, ends_checksum, read_blocks
from ttn_fast.storage.private import without_paths
from ttn_fast.utils.files import PathLike, write_json
from ttn_fast.utils.walk import MARKER

T = TypeVar("T")
Kind = Literal["corpus", "targets", "model", "index", "profile", "export"]
# How much of each file is compared with the manifest. `quick` reads a small file whole, and a large one's two ends.
# `fast` reads it all, and takes its checksum of sums where `whole` takes its SHA-256.
Check = Literal["size", "quick", "fast", "whole"]

FORMAT = 2
FORMAT_1 = 1  # the version in files whose layout has not changed since format 1, such as weights
MANIFEST = "manifest.json"
LOCAL_MANIFEST = "manifest.local.json"  # beside a MODEL's manifest, the paths that it leaves out
INCOMING = ".ttn-incoming"  # holds the files of a published result until each has been moved to its place
SMALL_FILE = 2**24
_PLAIN_NAME = re.compile(r"[^./\\:\0][^/\\:\0]*")  # of a file in the folder itself, on any system
MADE_BY = {
    "corpus": "ttn ingest",
    "targets": "ttn topics",
    "model": "ttn train",
    "export": "ttn export",
    "index": "ttn embed",
    "profile": "ttn profile",
}


class DamagedRecord(InputError):
    """A JSON file whose checksum does not hold."""


@dataclass(frozen=True)
class Artefact:
    """A finished folder and its manifest."""

    path: Path
    kind: Kind
    fingerprint: str
    settings: dict[str, Any]
    inputs: dict[str, dict[str, str]]
    summary: dict[str, Any]
    files: dict[str, int]  # name → size
    sha256: dict[str, str]
    ends_crc32: dict[str, int]
    sums_crc32: dict[str, int] = field(default_factory=dict)  # format 1 has none

    @classmethod
    def open(cls, path: PathLike, kind: Kind, check: Check = "quick") -> Self:
        return undisturbed(Path(path), lambda: cls._open(Path(path), kind, check))

    @classmethod
    def _open(cls, path: Path, kind: Kind, check: Check) -> Self:
        if not locate(path, MANIFEST).is_file():
            raise InputError(_why_absent(path, kind))
        artefact = cls.read_manifest(path)
        if artefact.kind != kind:
            raise InputError(
                f"{path} holds the output of `{MADE_BY[artefact.kind]}`. Give the {kind} that `{MADE_BY[kind]}` wrote."
            )
        artefact.refuse(artefact.damage(check))
        return artefact

    @classmethod
    def read_manifest(cls, path: Path) -> Self:
        """Keys that a later release has added are passed over."""
        manifest = read_sealed(locate(path, MANIFEST), f"Restore it, or make {path} again.")
        if manifest.get("kind") not in MADE_BY:
            raise InputError(f"{path} holds a kind of result that this ttn-fast does not know. Upgrade ttn-fast.")
        if (file := locate(path, LOCAL_MANIFEST)).exists():
            local = read_sealed(file, "Restore it, or delete it: it only says where the model's inputs lie.")
            manifest = local["manifest"] if local["public"] == digest(manifest) else manifest
        _check_manifest(manifest, path / MANIFEST)
        return cls(path, **{key.name: manifest[key.name] for key in fields(cls)[1:] if key.name in manifest})

    def write_manifest(self, folder: Path) -> None:
        """A MODEL's gets published, so any paths of this machine in it go into a file of their own, which is not."""
        manifest = {key: value for key, value in vars(self).items() if key != "path"}
        public = without_paths(manifest) if self.kind == "model" else manifest
        if public != manifest:
            write_sealed(folder / LOCAL_MANIFEST, {"public": digest(public), "manifest": manifest})
        write_sealed(folder / MANIFEST, public)

    @property
    def provenance(self) -> dict[str, str]:
        """The name of a MODEL's `pretrained` backbone, if it has one. Every result from that MODEL repeats it."""
        return {"pretrained": self.summary["pretrained"]} if "pretrained" in self.summary else {}

    def file(self, name: str) -> Path:
        return locate(self.path, name)

    def damage(self, check: Check) -> str:
        """What is wrong with its files, if anything."""
        return next(filter(None, (self._damage_of(name, check) for name in self.files)), "")

    def refuse(self, damage: str) -> None:
        """Raises if there is any, with the way to mend it."""
        if damage:
            if "own_loop" in self.summary:
                raise InputError(f"{damage}. Copy it again, or save it again with `ttn_fast.save_model`.")
            imported = {"caffemodel": "ttn import", "vectors": "ttn targets"}
            command = next((imported[name] for name in imported if name in self.inputs), MADE_BY[self.kind])
            raise InputError(f"{damage}. Copy it again, or run `{command} --overwrite`.")

    def checked_file(self, name: str) -> Path:
        """A file's path, once all its bytes are checked. Raises if the artefact was replaced since it was opened."""
        if Artefact.open(self.path, self.kind, "size").fingerprint != self.fingerprint:
            raise InputError(f"{self.path} has been replaced since it was opened. Open it again.")
        self.refuse(self._damage_of(name, "fast"))
        return self.file(name)

    def load(self, name: str, read: Callable[[Path], T]) -> T:
        """Check a file and `read` it, safely against a publish that replaces it meanwhile."""
        return undisturbed(self.path, lambda: read(self.checked_file(name)))

    def check_content(self, name: str, content: memoryview) -> None:
        """Check a memory-mapped file by its `content`, since a publish may have replaced the file of that name."""
        if not self._matches(name, [content]):
            self.refuse(f"{self.file(name)} is damaged or edited")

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

    def _damage_of(self, name: str, check: Check) -> str:
        if name not in self.files:
            return f"{self.file(MANIFEST)} does not list {name}"
        if not (file := self.file(name)).is_file():
            return f"{file} is missing"
        if (size := file.stat().st_size) != self.files[name]:
            return f"{file} is cut off or changed: it has {size:,} bytes, not {self.files[name]:,}"
        if check == "size":
            return ""
        if check == "fast":
            is_same = self._matches(name, read_blocks(file))
        elif check == "whole" or size <= SMALL_FILE:
            is_same = content_hash(file) == self.sha256[name]
        else:
            is_same = ends_checksum(file) == self.ends_crc32[name]
        return "" if is_same else f"{file} is damaged or edited"

    def _matches(self, name: str, blocks: Iterable[bytes | memoryview]) -> bool:
        if name in self.sums_crc32:
            return reduce(add_sums, blocks, 0) == self.sums_crc32[name]
        sha256 = hashlib.sha256()
        for block in blocks:
            sha256.update(block)
        return sha256.hexdigest() == self.sha256[name]


def locate(folder: Path, name: str) -> Path:
    """Where a file lies now, even if a publish is under way or was killed."""
    return incoming if (incoming := folder / INCOMING / name).exists() else folder / name


def undisturbed(folder: Path, read: Callable[[], T]) -> T:
    """Readers take no lock, so `read` is repeated if a publish has changed the folder meanwhile."""
    while True:
        before = _publishing_state(folder)
        try:
            result = read()
        except (InputError, OSError):
            if _publishing_state(folder) == before:
                raise
        else:
            if _publishing_state(folder) == before:
                return result


def _publishing_state(folder: Path) -> list[object]:
    state: list[object] = []
    with suppress(OSError):
        state += sorted((folder / INCOMING).iterdir())
    with suppress(OSError):
        manifest = (folder / MANIFEST).stat()
        state += [manifest.st_ino, manifest.st_mtime_ns]
    return state


def write_sealed(file: Path, record: dict[str, Any]) -> None:
    """JSON that carries the format's version and its own checksum."""
    write_json(file, {"format": FORMAT, **record, "checksum": digest(record)})


def read_sealed(file: Path, way_out: str) -> dict[str, Any]:
    try:
        record = json.loads(file.read_bytes())
        version = record.pop("format")
        is_newer, is_whole = version > FORMAT, record.pop("checksum", None) == digest(record) and version >= 1
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_newer = is_whole = False
    if is_newer:
        raise newer_format(file, version)
    if not is_whole:
        raise DamagedRecord(f"{file} is damaged, edited or not ttn-fast's. {way_out}")
    return record


def newer_format(file: Path, version: int) -> InputError:
    return InputError(f"{file} has format {version}, and this ttn-fast reads up to {FORMAT}. Upgrade ttn-fast.")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _check_manifest(manifest: dict[str, Any], file: Path) -> None:
    """Anyone can compute a checksum, and a MODEL may come from a stranger."""
    tables = ("settings", "inputs", "summary", "files", "sha256", "ends_crc32")
    is_complete = "fingerprint" in manifest and all(isinstance(manifest.get(key), dict) for key in tables)
    if not is_complete or not manifest["files"].keys() == manifest["sha256"].keys() == manifest["ends_crc32"].keys():
        raise InputError(f"{file} is incomplete, so ttn-fast did not write it.")
    for name in manifest["files"]:
        if not _PLAIN_NAME.fullmatch(name):
            raise InputError(f"{file} lists {name!r}, which is not a file in its folder, so ttn-fast did not write it.")


def _why_absent(path: Path, kind: Kind) -> str:
    if (path / kind / MANIFEST).is_file():
        return f"{path} is not the {kind} itself. Did you mean {path / kind}?"
    if (path / MARKER).exists():
        return f"{path} is unfinished: it has no {MANIFEST}. Run the command that writes it again."
    if kind == "model" and any(path.glob("*config.json")):
        return f"{path} is a published model. This command needs one that `ttn train` wrote."
    problem = f"has no {MANIFEST}" if path.exists() else "does not exist"
    return f"{path} {problem}. Give the folder that `{MADE_BY[kind]}` wrote."
