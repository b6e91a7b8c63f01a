"""Writing an artefact: the rules of `--out`, which every command shares."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ttn_fast.config import completed
from ttn_fast.errors import InputError
from ttn_fast.storage.artefact import INCOMING, MADE_BY, MANIFEST, Artefact, Kind, digest, read_sealed
from ttn_fast.storage.checksums import checksums, ends_checksum
from ttn_fast.utils.files import PathLike, naming_full_disk, sync, sync_folder
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import map_ahead
from ttn_fast.utils.walk import MARKER

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOCK = ".ttn-lock"
_STAGING = ".ttn-partial"
_WAY_OUT = "Choose another --out, or add --overwrite."

_Measures = tuple[Any, ...]  # a file's size, SHA-256, and checksums of its ends and of its sums


@dataclass(frozen=True)
class Plan:
    """Everything that decides an artefact's content."""

    settings: dict[str, Any]
    inputs: dict[str, str]  # name → fingerprint
    # Where the inputs that are artefacts lie: a folder, or a string for a name on Hugging Face.
    links: Mapping[str, Path | str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, artefact: Artefact) -> "Plan":
        return cls(artefact.settings, {name: link["fingerprint"] for name, link in artefact.inputs.items()})

    def differences(self, stored: "Plan") -> list[str]:
        """What changed, in words. Use this and not `==`, as an earlier release's plan may lack a setting."""
        changed = [name for name in self.inputs | stored.inputs if self.inputs.get(name) != stored.inputs.get(name)]
        was = completed(stored.settings)
        return [f"its {name} changed" for name in changed] + [
            f"{name} was {was.get(name)} and is now {value}"
            for name, value in self.settings.items()
            if was.get(name) != value
        ]


@dataclass(frozen=True)
class Output:
    """A locked output folder. Write files into `staging`, then `publish` them."""

    path: Path
    kind: Kind
    overwrite: bool
    previous: Artefact | None
    shared_lock: "BaseFileLock | None" = None

    @property
    def staging(self) -> Path:
        return self.path / _STAGING

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Release the lock for a while, so that a job's other ranks can take it. They may clear `staging`."""
        if self.shared_lock:
            self.shared_lock.release()
        try:
            yield
        finally:
            if self.shared_lock:
                self.shared_lock.acquire()

    def up_to_date(self, plan: Plan) -> Artefact | None:
        """The result that is already there, if it is whole and of this plan. Any other needs `overwrite`."""
        if (previous := self.previous) is None:
            return None
        problems = plan.differences(Plan.of(previous))
        # Format 1 lacks the fast checksums. They are added after a whole check, which is worth it for any index.
        adds_sums = not previous.sums_crc32 and (self.overwrite or self.kind == "index")
        if damage := previous.damage("whole" if (self.overwrite or adds_sums) and not problems else "quick"):
            problems.append(damage)
        if problems:
            self.refuse_unless_overwriting(problems)
            return None
        logger.info(f"{self.path} is up to date.")
        if adds_sums:
            sums = map_ahead(lambda file: (file.name, checksums(file)[1]), map(previous.file, previous.files))
            previous = replace(previous, sums_crc32=dict(sums))
        inputs = self._inputs(plan)
        if any(inputs[name] != previous.inputs.get(name) for name in plan.links):  # an input has been renamed
            previous = replace(previous, inputs=inputs)
        if previous is not self.previous:
            previous.write_manifest(self.path)
        return previous

    def refuse_unless_overwriting(self, problems: Sequence[str]) -> None:
        if not self.overwrite:
            raise InputError(f"{self.path} holds another result: {'; '.join(problems)}. {_WAY_OUT}")

    def publish(
        self,
        plan: Plan,
        summary: dict[str, Any],
        files: Sequence[Path] = (),
        kept: Collection[str] = (),
        fingerprint: str = "",
    ) -> Artefact:
        """Replace the result by the staged files, or by `files`: the whole content of one folder within `path`.

        One rename of that folder is the switch: readers follow it at once, and nothing old changes before it. The
        previous result's files that are named in `kept` stay in place, with their checksums. Without a `fingerprint`,
        it gets that of its files.
        """
        staged = files or sorted(self.staging.iterdir())
        self._spare_users_files(staged)
        listed = dict(zip((file.name for file in staged), map_ahead(_sync_and_measure, staged), strict=True))
        listed |= zip(kept, map_ahead(self._measured_before, kept), strict=True)
        sizes, hashes, ends, sums = ({name: listed[name][column] for name in sorted(listed)} for column in range(4))
        about = fingerprint or self._fingerprint(plan, hashes), plan.settings, self._inputs(plan), summary
        artefact = Artefact(self.path, self.kind, *about, sizes, hashes, ends, sums)
        folder = next((file.parent for file in staged if file.parent != self.path), self.staging)
        artefact.write_manifest(folder)
        sync_folder(folder)
        folder.rename(self.path / INCOMING)
        _move_in(self.path)
        return artefact

    def _measured_before(self, name: str) -> _Measures:
        previous = self.previous
        assert previous
        if name not in previous.sums_crc32:  # format 1
            return _measure(previous.checked_file(name))
        return previous.files[name], previous.sha256[name], previous.ends_crc32[name], previous.sums_crc32[name]

    def _fingerprint(self, plan: Plan, hashes: dict[str, str]) -> str:
        """A hash of the settings, the files, and the fingerprints of the artefacts that this one is made from.

        A result that is only repaired keeps its fingerprint, as format 1 computed it without those artefacts.
        """
        if self.previous and self.previous.sha256 == hashes and not plan.differences(Plan.of(self.previous)):
            return self.previous.fingerprint
        return digest([plan.settings, *hashes.items(), *(plan.inputs[name] for name in plan.links)])

    def _spare_users_files(self, staged: Sequence[Path]) -> None:
        if self.previous and not self.overwrite:
            for place in (self.path / file.name for file in staged if file.name not in self.previous.files):
                if os.path.lexists(place):
                    raise InputError(f"{place} is not ttn-fast's, and the new result needs its name. Rename it.")

    def _inputs(self, plan: Plan) -> dict[str, dict[str, str]]:
        inputs = {name: {"fingerprint": fingerprint} for name, fingerprint in plan.inputs.items()}
        for name, link in plan.links.items():
            if isinstance(link, str):
                inputs[name]["hub"] = link
            else:
                inputs[name]["path"] = Path(os.path.relpath(link.resolve(), self.path.resolve())).as_posix()
        return inputs


@contextmanager
def open_output(
    out: PathLike, kind: Kind, overwrite: bool, reads: Sequence[Path], shared: bool = False
) -> Iterator[Output]:
    """Claim `out`. A failure leaves what was there, and `overwrite` leaves files of other names alone.

    If it is `shared`, wait for the process that holds it.
    """
    path = Path(out)
    for source in reads:
        if source.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--out {path} holds the input {source}. Choose a folder of its own.")
    with naming_full_disk(path), _locked(path, wait=shared) as lock:
        _move_in(path)  # a run may have been killed while it published
        before = _names(path)
        output = Output(path, kind, overwrite, _previous(path, kind, overwrite), lock if shared else None)
        try:
            if _marked(path) != kind:
                (path / MARKER).write_text(kind)
            shutil.rmtree(output.staging, ignore_errors=True)  # left by a run that was killed
            output.staging.mkdir()
            yield output
        finally:
            _move_in(path)
            shutil.rmtree(output.staging, ignore_errors=True)
            if _names(path) - before == {MARKER}:  # the run wrote nothing else
                (path / MARKER).unlink()


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator["BaseFileLock"]:
    """Make the folder and keep other runs out of it. New folders that stay empty are removed."""
    from filelock import FileLock, Timeout

    new_folders = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / _LOCK, timeout=-1 if wait else 0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from None
    try:
        yield lock
    finally:
        lock.release()
        with suppress(OSError):
            if not (path / MARKER).exists():
                (path / _LOCK).unlink(missing_ok=True)
            for folder in new_folders:
                folder.rmdir()


def _move_in(path: Path) -> None:
    """Finish a publish, from wherever it stopped. The old manifest goes last, as it alone says what may be removed."""
    if not (incoming := path / INCOMING).exists():
        return
    if (incoming / MANIFEST).exists():
        sync_folder(path)
        with suppress(FileNotFoundError, InputError):
            old, new = (read_sealed(folder / MANIFEST, "")["files"] for folder in (path, incoming))
            for name in old.keys() - new.keys():
                (path / Path(name).name).unlink(missing_ok=True)
        for file in sorted(incoming.glob("[!.]*"), key=lambda file: (file.name == MANIFEST, file)):
            file.replace(path / file.name)
        sync_folder(path)
    shutil.rmtree(incoming)


def _previous(path: Path, kind: Kind, overwrite: bool) -> Artefact | None:
    """The finished artefact in `path`, if any. Refuses a folder that holds something else."""
    previous, names, problem = None, _names(path), ""
    if MANIFEST in names:
        try:
            previous = Artefact.read_manifest(path)
            problem = "" if previous.kind == kind else f"{path} holds the output of `{MADE_BY[previous.kind]}`."
        except InputError as error:
            problem = str(error)
    elif names - {MARKER} and _marked(path) != kind:
        problem = f"{path} is not empty."
    if problem and not overwrite:
        raise InputError(f"{problem} {_WAY_OUT}")
    return previous


def _marked(path: Path) -> str:
    return (path / MARKER).read_text(errors="replace") if (path / MARKER).exists() else ""


def _names(path: Path) -> set[str]:
    return {entry.name for entry in path.iterdir()} - {_LOCK, ".DS_Store"}


def _sync_and_measure(path: Path) -> _Measures:
    sync(path)
    return _measure(path)


def _measure(path: Path) -> _Measures:
    sha256, sums = checksums(path)
    return path.stat().st_size, sha256, ends_checksum(path), sums
