"""A MODEL from Hugging Face, through its library's cache. Only the manifest and the files that it lists are fetched."""

import glob
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ttn_fast.errors import InputError
from ttn_fast.models import hub
from ttn_fast.storage.artefact import MADE_BY, MANIFEST, Artefact, Kind


@dataclass(frozen=True)
class HubModel(Artefact):
    """Its `path` is a snapshot in the cache."""

    name: str = ""  # owner/name@commit

    def input(self, kind: Kind) -> NoReturn:
        """Its manifest's paths are its author's, and mean nothing here."""
        raise InputError(f"{self.name} is from Hugging Face, so it comes without its {kind}.")

    def refuse(self, damage: str) -> None:
        if damage:
            raise InputError(
                f"{damage}. Delete the cached copy with `hf cache rm model/{self.name.partition('@')[0]}`, and try "
                f"again. If the same happens, {self.name} was uploaded in part or edited: ask its owner."
            )


def fetch_model(name: str) -> HubModel | None:
    """The MODEL at `owner/name[@revision]`, or None if that repository holds another library's model."""
    repository, _, revision = name.removeprefix(hub.PREFIX).partition("@")
    if not (folder := _cached_commit(repository, revision)):
        folder = _download(repository, revision, [MANIFEST, hub.CONFIG, hub.OPEN_CLIP_CONFIG])
    if hub.has_config(folder) and not _is_ours(folder / MANIFEST):
        return None
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{name} on Hugging Face is not a model that ttn-fast reads: it has no {MANIFEST} or {hub.CONFIG}. "
            "Its owner should upload the MODEL folder itself, such as out/model."
        )
    model = HubModel(**vars(Artefact.read_manifest(folder)), name=f"{repository}@{folder.name}")
    if model.kind != "model":
        raise InputError(f"{name} on Hugging Face holds the output of `{MADE_BY[model.kind]}`, and not a MODEL.")
    if "published" in model.summary:  # the mark of a backbone, whose settings would name a folder or repository to load
        raise InputError(f"The {MANIFEST} of {name} was not written by ttn-fast.")
    if lacking := [glob.escape(file) for file in model.files if not model.file(file).is_file()]:
        _download(repository, folder.name, lacking)  # by the commit, as a branch could move between two calls
    model.refuse(model.damage("whole" if lacking else "quick"))
    return model


def _cached_commit(repository: str, revision: str) -> Path | None:
    """A commit never changes, so the Hub need not be asked again."""
    from huggingface_hub import try_to_load_from_cache

    if re.fullmatch(hub.COMMIT, revision):
        for file in MANIFEST, hub.CONFIG, hub.OPEN_CLIP_CONFIG:
            with suppress(ValueError):  # not a repository's name, which `_download` will say
                if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
                    return Path(cached).parent
    return None


def _download(repository: str, revision: str, files: list[str]) -> Path:
    """The snapshot's folder, with those of the files that exist. Without a connection, the cache answers if it can."""
    from huggingface_hub import errors, snapshot_download

    name = f"{repository}@{revision}".removesuffix("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=files))
    except errors.GatedRepoError:
        why = "is gated on Hugging Face. Ask for access on its page, and run `hf auth login`"
    except errors.RevisionNotFoundError:
        why = f"does not exist: Hugging Face has {repository}, but no branch, tag or commit {revision} of it"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        why = (
            "does not exist, as a folder or on Hugging Face. Check the path or the name, and for a private model "
            "run `hf auth login`"
        )
    except (errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError, errors.HfHubHTTPError) as error:
        why = (
            f"is no folder here, is not in the cache, and cannot be downloaded from Hugging Face "
            f"({hub.cause(error.__cause__ or error)}). Check the path or the name, and the connection"
        )
    raise InputError(f"{name} {why}.")


def _is_ours(manifest: Path) -> bool:
    """Another library's repository may have a file of that name."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return {"format", "kind", "checksum"} <= set(json.loads(manifest.read_bytes()))
    return False
