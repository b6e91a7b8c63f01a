"""`ttn ingest`: the sources' pieces are packed into parts, and the last process to finish assembles the CORPUS."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus.chunks import DamagedParts, Part, done_parts
from ttn_fast.corpus.merge import NothingUsable, assemble
from ttn_fast.corpus.packing import pack_share
from ttn_fast.corpus.store import DROP_LOG
from ttn_fast.errors import InputError
from ttn_fast.sources import open_source
from ttn_fast.sources.base import ReadOptions, Source
from ttn_fast.sources.zim import as_archives
from ttn_fast.storage.artefact import digest
from ttn_fast.storage.job import EVERYTHING, Share, Workshop
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.utils.files import PathLike, existing
from ttn_fast.utils.log import logger

T = TypeVar("T")


def ingest(
    paths: Sequence[Path],
    out: PathLike,
    settings: IngestSettings,
    options: ReadOptions,
    overwrite: bool,
    share: Share = EVERYTHING,
) -> dict[str, Any]:
    """The corpus's summary. While other shares are still to come, it is empty and says `unfinished`."""
    if not paths:
        raise InputError("Give at least one source: a file or a folder.")
    paths, options = as_archives(paths), replace(options, language=settings.language)
    for path, count in Counter(existing(path).resolve() for path in paths).items():
        if count > 1:
            raise InputError(f"{path} is given twice, which would double its articles. Name it once.")
    with (
        open_output(out, "corpus", overwrite, paths, shared=share.of > 1) as output,
        Workshop(output, share, "ingest", done_parts) as shop,
    ):

        def scratch() -> Path:
            return Path(mkdtemp(dir=shop.scratch))

        with output.beside_others():
            sources = [open_source(path, options, scratch()) for path in paths]
        plan = _plan(sources, settings, options)
        if finished := output.up_to_date(plan):
            shop.clear(plan)  # a kill may have come between the manifest and the clearing up
            return finished.summary

        folder = shop.begin(plan)
        with output.beside_others():
            parts = pack_share(sources, share, folder, done_parts(folder), scratch(), settings, options.text_only)
        if shop.has_company() or not all(part.is_done() for part in parts):
            return {"articles": 0, "images": 0, "dropped": {}, "unfinished": True}

        def pack_again(damaged: set[Part]) -> None:
            """Whichever share's they were. Other parts may have lost their JPEGs to a shard, so none is relied on."""
            logger.warning(
                f"The unfinished work in {folder} is damaged, so {len(damaged):,} of its parts are computed again."
            )
            reopened = [open_source(path, options, scratch()) for path in paths]  # their pieces can be listed only once
            if _plan(reopened, settings, options) != plan:
                raise InputError("The source has changed while it was ingested. Ingest it again, with --overwrite.")
            for part in damaged:
                part.discard()
            pack_share(reopened, EVERYTHING, folder, [], scratch(), settings, options.text_only)

        # A run that was killed while it published may have moved some of the shards into `out` already.
        folders = [folder / "corpus"] if output.previous else [folder / "corpus", output.path]
        try:
            summary, files = _mending(
                lambda: assemble(sources, parts, folders, scratch(), settings, options.text_only), pack_again
            )
        except NothingUsable as dropped:
            shop.clear(plan)
            lack = f"{', '.join(map(str, paths))}: no article with {'' if options.text_only else 'a usable image and '}"
            advice = dict.fromkeys(source.advice for source in sources if source.advice)
            raise InputError("\n".join([f"{lack}text. {dropped}", *advice])) from None
        output.publish(plan, summary, files)
        shop.clear(plan)
        return summary


def describe(summary: dict[str, Any], corpus: Path) -> str:
    if summary.get("unfinished"):
        return f"{corpus}: this process's share is done. The last process to finish completes the corpus."
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in summary["dropped"].items())
    kept = f"{corpus}: {summary['articles']:,} articles, {summary['images']:,} images."
    return f"{kept} Dropped: {dropped}; see {corpus / DROP_LOG}." if dropped else f"{kept} Nothing was dropped."


def _mending(attempt: Callable[[], T], mend: Callable[[set[Part]], None]) -> T:
    """Damaged listings show at the first attempt, and damaged JPEGs by the second."""
    for _ in range(2):
        try:
            return attempt()
        except DamagedParts as damaged:
            mend(damaged.parts)
    return attempt()


def _plan(sources: Sequence[Source], settings: IngestSettings, options: ReadOptions) -> Plan:
    named = settings.by_name() | {"text_only": options.text_only}
    del named["ingest.max_damaged"]  # it changes no content, and a run that it stopped may go on under a higher one
    inputs = {"source": digest([source.fingerprint for source in sources])}
    groupings = [source.grouping for source in sources]
    return Plan(named, inputs | ({"grouping of rows": digest(groupings)} if any(groupings) else {}))
