"""What ingest leaves out: the reasons, the drop log, and the limit on how much of a source may be damaged."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Literal, TextIO

from ttn_fast.config.settings import IngestSettings
from ttn_fast.errors import InputError
from ttn_fast.sources.base import Dropped, Source
from ttn_fast.sources.columns import DOWNLOAD_FIRST
from ttn_fast.sources.pictures import extra_advice

# Every reason that ingest or embed gives, in plain words. Each is a heading over the items that it was given for.
REASONS = {
    "missing_image": "Pictures whose file was not found",
    "ambiguous_image": "Pictures whose name fits several files",
    "unreadable_image": "Pictures that are damaged, or in an unknown format",
    "image_is_a_url": "Pictures that are only a web address, and were not downloaded",
    "not_downloaded": "Rows whose picture had failed to download",
    "outside_source": "Files that lie outside the source's folder",
    "repeated_image": "Pictures that many articles share, such as logos",
    "image_too_large": "Pictures that are too large to open safely",
    "image_too_small": "Pictures smaller than ingest.min_side",
    "image_not_jpeg": "Pictures that are not JPEGs, as ingest.jpeg_only is set",
    "needs_heic_extra": "HEIC pictures, which need the heic extra",
    "needs_raw_extra": "Cameras' RAW files, which need the raw extra",
    "needs_jxl_extra": "JPEG XL pictures, which need the jxl extra",
    "raw_twin": "RAW files whose shot is also there as a JPEG or a HEIC",
    "heic_twin": "HEIC files whose shot is also there as a JPEG",
    "live_photo_clip": "Live Photos' clips, whose still picture is used",
    "no_text": "Articles or pictures with no text",
    "missing_text": "Articles whose text file was not found",
    "too_few_words": "Articles with fewer words than ingest.min_words",
    "text_too_long": "Articles whose text is too long",
    "no_image": "Articles with no picture",
    "no_usable_image": "Articles whose pictures were all dropped",
    "repeated_page": "Pages that repeat an earlier page",
    "other_language": "Pictures whose text is in another language than ingest.language",
    "trashed": "Pictures in the bin of Google Photos",
    "unusable_captions": "Captions that could not be read, or matched to their pictures",
    "malformed_row": "Rows of a table that could not be read",
    "malformed_json": "JSON files that could not be read",
    "malformed_page": "Pages that could not be read",
    "malformed_text": "Texts that could not be read",
    "malformed_xml": "XML files that could not be read",
    "malformed_archive": "Archives that are damaged or cut off",
    "missing_tar": "Archives whose file was not found",
    "missing_video": "Videos whose file was not found",
    "unreadable_video": "Videos that could not be read",
    "damaged_video": "Damaged videos, of which only the start is used",
    "video_too_long": "Very long videos, of which only the start is used",
    "other_file": "Files that are neither a picture nor a picture's text",
    "system_folder": "Folders of a system or program, such as bins and thumbnails",
    "system_file": "Files of a system, such as Thumbs.db",
    "hidden": "Hidden files and folders",
    "unreadable_folder": "Folders that could not be listed",
    "excluded": "Files and folders that --exclude matches",
}

_USUAL_FRACTION, _ALWAYS_ALLOWED = 0.1, 10  # what `auto` means
_LOST = {"missing_image", "unreadable_image", "image_is_a_url", "outside_source", "image_too_large"}
_PASSED_OVER = {"system_folder", "system_file", "hidden", "excluded"}  # no records, so they dilute no share of damage
_WAYS_OUT = {
    "image_is_a_url": DOWNLOAD_FIRST,
    "no_image": "Use `ttn ingest --text-only` for a corpus without pictures.",
    "other_language": "Choose another with ingest.language.",
    "repeated_image": "Set ingest.max_repeats=0 to keep such images.",
}

_Tally = tuple[str, int | None]  # images or records, of one source or of all


class Damage:
    """Enforces `ingest.max_damaged`, on each source and on all together, and on images and records separately."""

    def __init__(self, settings: IngestSettings, sources: Sequence[Source]) -> None:
        self._limit, self._sources = settings.max_damaged, sources
        self._seen: Counter[_Tally] = Counter()
        self._damaged: Counter[_Tally] = Counter()
        self._first: dict[_Tally, tuple[Dropped, Source]] = {}

    def count(self, source: int, what: Literal["images", "records"], outcome: object) -> None:
        if isinstance(outcome, Dropped) and outcome.reason in _PASSED_OVER:
            return
        for tally in (what, source), (what, None):
            self._seen[tally] += 1
            if isinstance(outcome, Dropped) and _is_damaged(outcome, self._sources[source]):
                self._damaged[tally] += 1
                self._first.setdefault(tally, (outcome, self._sources[source]))

    def check(self, once_seen: int = 0) -> None:
        for tally, (first, source) in self._first.items():
            seen, damaged = self._seen[tally], self._damaged[tally]
            allowed = max(_USUAL_FRACTION * seen, _ALWAYS_ALLOWED) if self._limit == "auto" else self._limit * seen
            if seen >= once_seen and damaged > allowed:
                what = "images are missing or unreadable" if tally[0] == "images" else "records are damaged"
                advice = source.advice if first.reason == "missing_image" else _WAYS_OUT.get(first.reason, "")
                raise InputError(
                    f"{damaged:,} of {seen:,} {what}, such as {first.name} in {first.source}: {first.detail}. "
                    f"That is more than ingest.max_damaged ({self._limit}) allows. {advice}{' ' * bool(advice)}"
                    "Mend the source, or go on without them: --set ingest.max_damaged=1"
                )


def _is_damaged(item: Dropped, source: Source) -> bool:
    """A missing picture is damage in a list. It is not in a site, whose pages name many that were never saved."""
    if item.reason in _LOST and source.is_site:
        return item.reason == "unreadable_image" and not item.name.lower().endswith((".svg", ".svgz"))
    if extra_advice(item.reason):
        return not source.is_site
    return item.reason in _LOST or item.reason.startswith("malformed_")


class DropLog:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._first: dict[str, Dropped] = {}
        self.counts: Counter[str] = Counter()

    def add(self, item: Dropped) -> None:
        self._file.write(json.dumps(vars(item)) + "\n")
        self._first.setdefault(item.reason, item)
        self.counts[item.reason] += 1

    def explain(self) -> str:
        lines = [
            f"\n  {count:,} × {reason}, such as {self._first[reason].name}: {self._first[reason].detail}. "
            + _WAYS_OUT.get(reason, "")
            for reason, count in self.counts.most_common()
            if reason != "no_usable_image"  # it only follows from the images' own reasons
        ]
        return "Dropped:" + "".join(line.rstrip() for line in lines) if lines else "It is empty."
