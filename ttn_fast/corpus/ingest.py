"""`ttn ingest`: the job that packs each piece of the sources into a chunk, and merges the chunks into a CORPUS."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from ttn_fast.config.settings import IngestSettings
from ttn_fast.corpus import moved
from ttn_fast.corpus.chunks import Chunk, pack_chunks
from ttn_fast.corpus.known import list_known
from ttn_fast.corpus.merge import Merge, share
from ttn_fast.corpus.moved import ChangedSource
from ttn_fast.corpus.store import ARTICLES, DROP_LOG, IMAGE_COLUMNS, ORIGINALS, TABLES, Corpus, shard_name
from ttn_fast.errors import InputError
from ttn_fast.sources import open_source, wit
from ttn_fast.sources.base import ReadOptions
from ttn_fast.sources.pictures import extra_advice, is_readable_now
from ttn_fast.sources.zim import as_archives
from ttn_fast.storage.artefact import Artefact, digest
from ttn_fast.storage.job import UNSHARDED, DamagedChunks, Job, Merged, NothingUsable, Shard
from ttn_fast.storage.output import Plan
from ttn_fast.utils.files import PathLike, existing
from ttn_fast.utils.log import counted, logger

# Inputs of the plan, beside the source:
_CAPTIONS, _LOCATION, EXTENDED = "set of captions", "location", "corpus"


def ingest(
    paths: Sequence[Path],
    out: PathLike,
    settings: IngestSettings,
    options: ReadOptions,
    overwrite: bool,
    shard: Shard = UNSHARDED,
    *,
    earlier: Artefact | None = None,
    extends: bool = False,
) -> dict[str, Any]:
    """The corpus's summary. While other ranks have yet to finish, it is empty and says `unfinished`.

    The pictures that `out` or the corpus `earlier` holds are not decoded again. With `extends`, the new corpus shares
    the shards of `earlier`, and stores only the pictures that those lack.
    """
    if not (paths := as_archives(paths)):
        raise InputError("Give at least one source: a file or a folder.")
    for path, count in Counter(existing(path).resolve() for path in paths).items():
        if count > 1:
            raise InputError(f"{path} is given twice, which would double its articles. Name it once.")
    job = _IngestJob(paths, settings, replace(options, language=settings.language), earlier, extends)
    return job.run(out, paths, overwrite, shard) or {"articles": 0, "images": 0, "dropped": {}, "unfinished": True}


def stored_settings(settings: IngestSettings, options: ReadOptions) -> dict[str, Any]:
    stored = settings.by_name() | {"text_only": options.text_only}
    del stored["ingest.max_damaged"]  # it changes no content, so a stopped run may go on with a higher one
    return stored


def describe(summary: dict[str, Any], corpus: Path) -> str:
    if summary.get("unfinished"):
        return f"{corpus}: this process's shard is done. The last process to finish completes the corpus."
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in summary["dropped"].items())
    kept = f"{corpus}: {counted(summary['articles'], 'article')}, {counted(summary['images'], 'image')}."
    advice = "".join(f"\n{line}." for line in map(extra_advice, summary["dropped"]) if line)
    return f"{kept} Dropped: {dropped}; see {corpus / DROP_LOG}.{advice}" if dropped else f"{kept} Nothing was dropped."


class _IngestJob(Job):
    kind, command, chunk_pattern = "corpus", "ingest", "[0-9]*.zst"

    def __init__(
        self,
        paths: Sequence[Path],
        settings: IngestSettings,
        options: ReadOptions,
        earlier: Artefact | None,
        extends: bool,
    ) -> None:
        super().__init__()
        self._paths, self._settings, self._options, self._text_only = paths, settings, options, options.text_only
        self._earlier, self._extended = earlier, earlier if extends else None
        self._is_repairing = False

    def plan(self) -> tuple[Plan, Plan]:
        opened = [open_source(path, self._options, Path(mkdtemp(dir=self.scratch))) for path in self._paths]
        self._sources = wit.as_one(opened)
        settings = stored_settings(self._settings, self._options)
        inputs = {"source": digest([source.fingerprint for source in self._sources])}
        if any(groupings := [source.grouping for source in self._sources]):
            inputs["grouping of rows"] = digest(groupings)
        if self._extended:
            inputs[EXTENDED] = self._extended.fingerprint
        captions = {_CAPTIONS: digest([source.captions for source in self._sources])}
        location = digest([str(path.resolve()) for path in filter(None, [*self._paths, self._options.images])])
        self._plan = Plan(settings, inputs | captions | {_LOCATION: location})
        return self._plan, Plan(settings, inputs | captions if any(s.captions for s in self._sources) else inputs)

    def up_to_date(self, plan: Plan) -> Artefact | None:
        """A source's files are compared by name, size and time. If those differ, or it has moved, it is read again."""
        if not (previous := self.output.previous):
            return None
        was = Plan.of(previous)
        unjudged = {_LOCATION} | ({_CAPTIONS} - was.inputs.keys())  # format 1 kept no captions
        inputs = {name: value for name, value in plan.inputs.items() if name not in unjudged}
        judged = replace(plan, inputs=inputs | {name: was.inputs[name] for name in unjudged & was.inputs.keys()})
        changes, output = judged.differences(was), self.output
        if any(map(is_readable_now, previous.summary.get("dropped", ()))):
            if output.overwrite:
                return None
            changes.append("an extra now reads pictures that it dropped")
        if self._previous is not None and not replace(plan, inputs=was.inputs).differences(was):
            if changes and not output.overwrite:
                return self._mend(self._previous, changes)
            if not changes and moved.has_moved(self._previous, was.inputs.get(_LOCATION), plan.inputs[_LOCATION]):
                if not (self._repairs and previous.damage("whole")):
                    return self._mend(self._previous, changes)
            elif not changes and not self._repairs:
                output = replace(output, overwrite=False)  # which spares the whole check
        if (result := output.up_to_date(judged)) and _CAPTIONS in unjudged and not self._text_only:
            logger.info("It is from before pictures kept their captions. To get them, ingest into a new folder.")
        return result

    def resume(self) -> None:
        listings = self.folder.glob(self.chunk_pattern)
        self._packed = [Chunk(self.folder, int(file.name.partition(".")[0])) for file in listings]
        for chunk in self._packed:
            with suppress(DamagedChunks):  # the merge repairs it
                if any(map(is_readable_now, {outcome[4] for outcome in chunk.outcomes()})):
                    chunk.listing.unlink(missing_ok=True)
        self._packed = [chunk for chunk in self._packed if chunk.listing.exists()]

    def compute(self, shard: Shard) -> None:
        known = self._list_known([]) if self._is_repairing else self._known
        self._chunks = pack_chunks(
            self._sources, shard, self.folder, self._packed, self.scratch, self._settings, self._text_only, known
        )

    def is_complete(self) -> bool:
        return all(chunk.listing.exists() for chunk in self._chunks)

    def merge(self) -> Merged:
        (folder := self.folder / "corpus").mkdir(exist_ok=True)
        with Merge(self._chunks, self.scratch, self._known, self._corpora, bool(self._extended)) as merge:
            summary = self._write_tables(merge, folder)
            shards = merge.write_shards([folder, self.output.path])
        before = self._previous.artefact.sha256 if self._previous is not None else {}
        kept = [shard.name for shard in shards if shard.parent != folder and shard.name in before]
        if extended := self._extended:
            shared = list(map(shard_name, range(self._corpora[0].shard_count)))
            kept += [name for name in shared if before.get(name) == extended.sha256[name]]
            shards += [share(extended.file(name), folder) for name in shared if name not in kept]
        files = [folder / name for name in TABLES] + [shard for shard in shards if shard.name not in kept]
        return Merged(summary, files, kept, moved.content_fingerprint(folder, IMAGE_COLUMNS))

    def discard(self, chunks: Collection[Chunk]) -> None:
        logger.warning(f"{len(chunks):,} chunks in {self.folder} are damaged, so they are computed again.")
        planned = self._plan
        if self.plan()[0] != planned:  # it opens the sources again, as their pieces can be listed only once
            raise InputError("The source has changed while it was ingested. Ingest it again, with --overwrite.")
        for chunk in chunks:
            chunk.listing.unlink(missing_ok=True)
        self._packed = []  # the merge may have deleted the other chunks' JPEGs
        self._is_repairing = True  # the damage may be in an earlier corpus

    def _write_tables(self, merge: Merge, folder: Path) -> dict[str, Any]:
        try:
            return merge.write_tables(folder, self._sources, self._settings, self._text_only)
        except NothingUsable as dropped:
            needed = "text" if self._text_only else "a usable image and text"
            problem = f"{', '.join(map(str, self._paths))}: no article with {needed}. {dropped}"
            advice = dict.fromkeys(source.advice for source in self._sources if source.advice)
            raise NothingUsable("\n".join([problem, *advice])) from None

    def _mend(self, corpus: Corpus, changes: list[str]) -> Artefact | None:
        """Read the source again. If its content is the corpus's, that gets the new paths and keeps its fingerprint.

        With no `changes` its files look the same. That suffices for format 1, whose source may now read differently.
        """
        previous, staging, folder = corpus.artefact, self.output.staging, Path(mkdtemp(dir=self.scratch))
        logger.info(f"The source of {previous.path} has {'other files or times' if changes else 'moved'}. Reading it.")
        try:
            with moved.refusing_new_articles(corpus, folder) if changes else nullcontext(lambda _: None) as check:
                chunks = pack_chunks(
                    self._sources, UNSHARDED, folder, [], folder, self._settings, self._text_only, self._known, check
                )
            with Merge(chunks, folder, self._known, self._corpora) as merge:
                summary = self._write_tables(merge, folder)
            is_same = moved.has_same_content(corpus, folder)
            if not is_same and (changes or "caption" in corpus.image_columns):
                raise ChangedSource
        except InputError as why:
            if not changes and not isinstance(why, ChangedSource):
                logger.warning(f"{previous.path} is up to date, but its paths could not be mended: {why}")
                return previous
            if self.output.overwrite:
                self.plan()  # which opens the sources again
                return None
            problem = "; ".join(changes) or "its source changed"
            raise ChangedSource(f"{previous.path} holds another result: {problem}") from None
        moved.mend_paths(corpus, folder, staging, folder)
        for name in [ORIGINALS, ARTICLES, DROP_LOG] if is_same else [ORIGINALS]:
            (folder / name).rename(staging / name)
        kept = previous.files.keys() - {file.name for file in staging.iterdir()}
        summary = summary if is_same else previous.summary
        mended = self.output.publish(self._plan, summary, kept=kept, fingerprint=previous.fingerprint)
        logger.info(f"{previous.path} is up to date, and now has the source's new paths.")
        return mended

    @property
    def _repairs(self) -> bool:
        """Whether `overwrite` is the user's own, which also asks for a whole check."""
        return self.output.overwrite and not self._extended

    @cached_property
    def _previous(self) -> Corpus | None:
        return _whole(self.output.previous)

    @cached_property
    def _corpora(self) -> list[Corpus]:
        earlier = Corpus(self._extended) if self._extended else _whole(self._earlier)
        return [corpus for corpus in (earlier, self._previous) if corpus is not None]

    @cached_property
    def _known(self) -> Path:
        return self._list_known(self._corpora)

    def _list_known(self, corpora: Sequence[Corpus]) -> Path:
        list_known(corpora, file := Path(mkdtemp(dir=self.scratch), "known"))
        return file


def _whole(artefact: Artefact | None) -> Corpus | None:
    """None, unless it is a corpus that a quick check finds whole."""
    with suppress(ValueError):  # an array's header
        return Corpus(artefact) if artefact and artefact.kind == "corpus" and not artefact.damage("quick") else None
    return None
