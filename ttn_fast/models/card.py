"""The files that make a MODEL ready for `hf upload`: its card, README.md, and a .gitignore.

Users edit both, so the manifest lists neither. Of the card, only the section between two marks is ever replaced, with
the front matter's lines that say so. The first mark has a checksum of that section, which shows whether it was edited.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ttn_fast.models import card_text
from ttn_fast.storage.artefact import LOCAL_MANIFEST, MANIFEST, Artefact, digest
from ttn_fast.storage.output import Output, open_output
from ttn_fast.utils.files import PathLike, atomic
from ttn_fast.utils.log import logger
from ttn_fast.utils.walk import CARD, NEW_CARD, REPORT

_START = "<!-- ttn-fast keeps this section up to date, unless you edit it. Model {}, checksum {} -->\n\n"
_END = "<!-- The end of ttn-fast's section. -->\n"
_SECTION = re.compile(
    "^" + re.escape(_START).replace(r"\{\}", r"(\w+)") + "(.*?)^" + re.escape(_END), re.DOTALL | re.MULTILINE
)
_FRONT_MATTER = re.compile(r"\A(\ufeff?\s*---\n)(.*?)(?=^---)", re.DOTALL | re.MULTILINE)
_OUR_KEY = "  # by ttn-fast"
_IGNORED_HEADER = "# ttn-fast: using the model needs none of these, and some hold your pictures or paths."
_IGNORED = [
    *("checkpoints/", "features/", "tensorboard/", "metrics.jsonl", "run.json"),
    *(LOCAL_MANIFEST, NEW_CARD, REPORT, ".ttn-*", ".*.partial", ".DS_Store"),
]


@contextmanager
def model_output(out: PathLike, overwrite: bool, reads: Sequence[Path]) -> Iterator[Output]:
    """`open_output` for a MODEL. The one that it leaves gets a card, even if it was already up to date."""
    with open_output(out, "model", overwrite, reads) as output:
        yield output
        if (output.path / MANIFEST).exists():
            _write_gitignore(output.path / ".gitignore")
            _write_card(Artefact.read_manifest(output.path))


def _write_gitignore(file: Path) -> None:
    """The Hub applies it to an upload. huggingface_hub itself would send every file, hidden ones too."""
    if _IGNORED_HEADER not in (own := _read(file)):
        _write(file, "\n".join([*own.splitlines(), _IGNORED_HEADER, *_IGNORED, ""]))


def _write_card(model: Artefact) -> None:
    file, beside = model.path / CARD, model.path / NEW_CARD
    if not (card := _read(file)).strip():
        _write(file, _new_card(model))
    elif model.fingerprint in card:
        return
    elif (old := _SECTION.search(card)) and old[2] == digest(old[3].replace(name := _name(old[3]), card_text.NAME)):
        updated = _with_metadata(card[: old.start()], model) + _section(model, name) + card[old.end() :]
        _write(file, updated)
        if updated != _new_card(model):
            logger.info(f"{file} describes the new model, and keeps what you added. Check that this still holds.")
    elif model.fingerprint not in _read(beside):
        _write(beside, _new_card(model))
        logger.warning(
            f"{file} was written or edited by you, so it stays as it is, and may not describe this model. "
            f"The new card is {beside}: copy from it what you want."
        )


def _new_card(model: Artefact) -> str:
    return _with_metadata(card_text.OPENING, model) + _section(model, card_text.NAME)


def _section(model: Artefact, name: str) -> str:
    body = card_text.body(model)
    return _START.format(model.fingerprint, digest(body)) + body.replace(card_text.NAME, name) + _END


def _name(section: str) -> str:
    """The repository's name, if its owner has put it into the examples. That does not count as an edit."""
    return found[1] if (found := re.search(r'load\("([^"/\n]+/[^"\n]+)"\)', section)) else card_text.NAME


def _with_metadata(opening: str, model: Artefact) -> str:
    """A key that the user has set stays."""
    if not (front := _FRONT_MATTER.match(opening)):
        return opening
    lines = [line for line in front[2].splitlines() if not line.endswith(_OUR_KEY)]
    own = {line.partition(":")[0] for line in lines}
    ours = (
        f"{key}: {json.dumps(value)}{_OUR_KEY}" for key, value in card_text.metadata(model).items() if key not in own
    )
    return front[1] + "\n".join([*lines, *ours, ""]) + opening[front.end() :]


def _read(file: Path) -> str:
    """Bytes of another encoding come back as they were."""
    return file.read_text(encoding="utf-8", errors="surrogateescape") if file.exists() else ""


def _write(file: Path, text: str) -> None:
    with atomic(file) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape")
