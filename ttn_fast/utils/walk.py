"""Listing the files that are a folder's owner's, and saying what was passed over."""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ttn_fast.errors import InputError

OnPassed = Callable[[str, str, str], object]  # is given a path, a reason to count it by, and a detail

MARKER = ".ttn-output"  # in every folder that ttn-fast writes, from the first moment
REPORT = "report.html"
CARD, NEW_CARD = "README.md", "README.new.md"  # of a MODEL
_OUTPUT_SUFFIXES = {
    *(".bin", ".damaged", ".json", ".jsonl", ".npy", ".npz", ".parquet", ".safetensors", ".ttn"),
    *(".fast", ".fieldnorm", ".idx", ".pos", ".store", ".term"),  # tantivy's
}
# Users' files share these suffixes.
_OUTPUT_NAMES = {"forms.tsv", "words.txt", "profile.png", "profile.txt", REPORT, CARD, NEW_CARD}

# Each matches the end of `parent/folder`, in lower case. Names that a person might choose, such as `Thumbnails` or
# `Trash`, count only inside the folder of the program that made them.
_SYSTEM_FOLDERS = {
    "a bin of deleted files": r"""
        \$recycle\.bin | recycler | [\#@.]recycle | (network\ )?recycle\ bin(\ \d+|\ -\ volume_\d)? | @sharebin
        | trashbox | \.trash(es|-\d+)? | network\ trash\ folder | files_trashbin | google\ (ph|f)otos/(trash|bin)""",
    "a NAS's thumbnails": r"@eadir | \.?@__thumb | @transcode | \.wdmc | appdata_\w+/preview",
    "snapshots of other folders": r"[\#~.]snapshots? | @recently-snapshot | @sharesnap | backups\.backupdb",
    "a program's previews": r"""
        .+\.lrdata | .+\.lrcat-data | (captureone|.+\.cocatalog)/cache | ipod\ photo\ cache | m4root/thmbnl
        | .+\.(photos|photo|ap|migratedphoto|migratedap)library/(?!(originals|masters)$).+
        | iphoto\ library/(data(\.noindex)?|modified|previews|thumbnails) | \.thumbnails""",
    "a program's own files": r"node_modules | .+\.app/contents | library/caches | appdata/(local|locallow|roaming)",
    "the system's own files": r"""
        lost\+found | lost\.dir | found\.\d{3} | system\ volume\ information | \$windows\.~\w+ | __macosx
        | program\ files(\ \(x86\))? | programdata | temporary\ items | thevolumesettingsfolder
        | @(tmp|appstore|database|docker|syno\w+)""",
}
_SYSTEM_FOLDER = re.compile(
    "|".join(f"(?P<_{number}>(.*/)?({names}))" for number, names in enumerate(_SYSTEM_FOLDERS.values())), re.VERBOSE
)
_SYSTEM_FILE = re.compile(
    r"""(?ix) (eh)?thumbs(_vista)?\.db | desktop\.ini | \.ds_store | \._.* | icon\r | ~\$.* | (page|swap)file\.sys
    | hiberfil\.sys | syno(photo|file)[_:](thumb|film)_.* | albumart(small|_\{.*)\.jpg"""
)
_HIDDEN = ("hidden", "its name starts with a dot")


class Exclusions:
    """`--exclude`'s patterns, as in a .gitignore in `folder`, but whatever the letter case or the form of accents."""

    def __init__(self, folder: Path, patterns: Sequence[str]) -> None:
        from pathspec import GitIgnoreSpec

        roots = {_folded(Path(root).as_posix()) for root in (".", folder, folder.absolute(), folder.resolve())}
        lines = [(pattern, line) for pattern in patterns for line in _readings(_folded(pattern), roots)]
        self._patterns = [pattern for pattern, _ in lines]
        try:
            self._spec = GitIgnoreSpec.from_lines(line for _, line in lines)
        except (ValueError, re.error) as error:
            raise InputError(f"--exclude takes patterns as in a .gitignore, such as 'drafts/'. {error}") from None

    def reason(self, name: str) -> tuple[str, str] | None:
        """Why a path within the folder is left out, if it is. A folder's ends with a slash."""
        found = self._spec.check_file(_folded(name))
        return ("excluded", f"--exclude {self._patterns[found.index or 0]}") if found.include else None


def walk(
    folder: Path, exclude: Sequence[str] = (), on_passed: OnPassed | None = None, follow_links: bool = True
) -> Iterator[list[Path]]:
    """The files of each folder that `walk_names` gives."""
    for parent, names in walk_names(folder, exclude, on_passed, follow_links):
        yield [Path(parent, name) for name in names]


def walk_names(
    folder: Path, exclude: Sequence[str] = (), on_passed: OnPassed | None = None, follow_links: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """Each folder under `folder` with its files' names, sorted. A link to a folder that is not followed is a file.

    `on_passed` hears once of each file or whole folder that is left out, as `excluded`, `system_folder`,
    `system_file`, `hidden` or `unreadable_folder`. ttn-fast's own output is left out without a word.
    """
    root, tell = os.fspath(folder), on_passed or (lambda *_: None)
    exclusions = Exclusions(folder, exclude) if exclude else None

    def skip(error: OSError) -> None:
        if error.filename == root:
            raise InputError(f"Cannot read the folder {root}: {error.strerror}.")
        tell(error.filename, "unreadable_folder", error.strerror or "it cannot be listed")

    seen = set()  # links may lead to a folder twice, or in a circle
    outputs = set()
    for parent, folders, names in os.walk(root, onerror=skip, followlinks=follow_links):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        here = Path(parent)
        if MARKER in names or here.parent in outputs:  # the user's own files may lie there too
            outputs.add(here)
            names = [name for name in names if not _is_output(name)]
            folders[:] = [name for name in folders if not name.startswith(".")]
        elif REPORT in names and os.path.exists(here / "model" / MARKER):  # noqa: PTH110  (a run's folder has no mark)
            names.remove(REPORT)
        within = parent[len(root) :].lstrip(os.sep).replace(os.sep, "/") + "/" * (parent != root)
        for entries, slash in ((folders, "/"), (names, "")):
            kept = []
            for name in sorted(entries):
                why = exclusions.reason(within + name + slash) if exclusions else None
                if why := why or (_folder_reason(real, name) if slash else _file_reason(name)):
                    tell(os.path.join(parent, name), *why)  # noqa: PTH118
                else:
                    kept.append(name)
            entries[:] = kept
        links = [] if follow_links else [name for name in folders if os.path.islink(here / name)]  # noqa: PTH114
        yield parent, sorted(names + links)


def _is_output(name: str) -> bool:
    return name.startswith(".") or Path(name).suffix in _OUTPUT_SUFFIXES or name in _OUTPUT_NAMES


@functools.lru_cache(256)
def system_folder_in(folder: str) -> str:
    """What the first of a system's folders on this path within an archive is, if there is one."""
    reasons = itertools.starmap(_folder_reason, itertools.pairwise(["", *filter(None, folder.split("/"))]))
    return next((why[1] for why in reasons if why and why != _HIDDEN), "")


def _folder_reason(parent: str, name: str) -> tuple[str, str] | None:
    if found := _SYSTEM_FOLDER.fullmatch(f"{os.path.basename(parent)}/{name}".lower()):  # noqa: PTH119
        return "system_folder", list(_SYSTEM_FOLDERS)[int(str(found.lastgroup)[1:])]
    return _HIDDEN if name[0] == "." else None


def _file_reason(name: str) -> tuple[str, str] | None:
    if _SYSTEM_FILE.fullmatch(name):
        return "system_file", "the system made it"
    return _HIDDEN if name[0] == "." else None


def _readings(pattern: str, roots: set[str]) -> list[str]:
    """Lines of a .gitignore. People also give a path as their shell completes it, with the folder's own before it."""
    sign, pattern = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    pattern = pattern.replace(os.sep, "/")
    paths = [pattern, *(pattern[len(root) :] for root in sorted(roots) if pattern.startswith(f"{root}/"))]
    literal = [re.sub(r"(?<!\\)[][]", r"\\\g<0>", path) for path in paths]  # `Trip [2019]` is a name too
    return [sign + re.sub("^#", r"\\#", path) for path in dict.fromkeys(paths + literal) if path.strip()]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
