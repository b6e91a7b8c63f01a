"""`ttn ingest`: stream the sources' articles through the filters into a CORPUS."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from ttn_fast.artefact import Artefact, digest
from ttn_fast.corpus.pictures import Unusable, pack_picture
from ttn_fast.corpus.settings import IngestSettings
from ttn_fast.corpus.sources import open_source
from ttn_fast.corpus.sources.base import MAX_TEXT, Article, Dropped, Missing, Picture, ReadOptions, Source, Stored
from ttn_fast.corpus.store import DROP_LOG, CorpusWriter
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike, existing
from ttn_fast.output import Plan, open_output
from ttn_fast.progress import Progress
from ttn_fast.threads import map_ahead

# The unit of work is one picture, so an article with thousands of them is neither serial nor held in memory.
_Job = tuple[Article, Picture] | Article | Dropped
_Packed = tuple[Article, Picture, bytes] | Article | Dropped

_WAYS_OUT = {
    "missing_image": "Image paths are absolute, or relative to the table.",
    "image_is_a_url": "Download the images first, for example with img2dataset, and ingest its folder.",
    "no_image": "Use --text-only for a corpus without pictures.",
}


def ingest(
    paths: Sequence[Path], out: PathLike, settings: IngestSettings, options: ReadOptions, overwrite: bool
) -> Artefact:
    if not paths:
        raise InputError("Give at least one source: a table or a folder.")
    for path, count in Counter(path.resolve() for path in paths).items():
        if count > 1:
            raise InputError(f"{path} is given twice, which would double its articles. Name it once.")
    with open_output(out, "corpus", overwrite, reads=[existing(path) for path in paths]) as output:
        with ExitStack() as stack:
            sources = [
                open_source(path, options, Path(stack.enter_context(TemporaryDirectory(dir=output.staging))))
                for path in paths
            ]
            fingerprint = digest([source.fingerprint for source in sources])
            plan = Plan(settings.by_name() | {"text_only": options.text_only}, {"source": fingerprint})
            if finished := output.up_to_date(plan):
                return finished

            jobs = (job for source in sources for job in _jobs(source, settings, options.text_only))
            writer = stack.enter_context(CorpusWriter(output.staging))
            drops = _DropLog(stack.enter_context((output.staging / DROP_LOG).open("w", encoding="utf-8")))
            progress = stack.enter_context(Progress("ingest"))
            _write(map_ahead(partial(_pack, settings), jobs), writer, drops, progress, options.text_only)
        if not writer.article_count:
            raise InputError(
                f"{', '.join(map(str, paths))}: no article with a usable image and text. {drops.explain()}"
            )
        summary = {"articles": writer.article_count, "images": writer.image_count, "dropped": dict(drops.counts)}
        return output.publish(plan, summary)


def describe(summary: dict[str, Any], corpus: Path) -> str:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in summary["dropped"].items())
    kept = f"{corpus}: {summary['articles']:,} articles, {summary['images']:,} images."
    return f"{kept} Dropped: {dropped}; see {corpus / DROP_LOG}." if dropped else f"{kept} Nothing was dropped."


def _jobs(source: Source, settings: IngestSettings, text_only: bool) -> Iterator[_Job]:
    for item in (item for piece in source.pieces for item in (source.read or iter)(piece)):
        if isinstance(item, Dropped):
            yield item
            continue
        words = len(item.text.split(maxsplit=settings.min_words))
        if words == 0:
            yield item.dropped("no_text", "its text is empty")
        elif words < settings.min_words:
            yield item.dropped("too_few_words", f"{words} is under ingest.min_words, {settings.min_words}")
        elif len(item.text) > MAX_TEXT:
            yield item.dropped("text_too_long", f"over {MAX_TEXT:,} characters")
        elif not item.pictures and not text_only:
            yield item.dropped("no_image", "it names no image")
        else:
            yield from ((item, picture) for picture in ([] if text_only else item.pictures))
            yield item


def _pack(settings: IngestSettings, job: _Job) -> _Packed:
    if not isinstance(job, tuple):
        return job
    article, picture = job
    if isinstance(content := picture.content, Missing):
        return Dropped("image", picture.name, article.source, *content)
    try:
        content = content.fetch() if isinstance(content, Stored) else content
        return article, picture, pack_picture(content, settings, picture.original)
    except Unusable as why:
        return Dropped("image", picture.name, article.source, why.reason, why.detail)


def _write(
    results: Iterable[_Packed], writer: CorpusWriter, drops: "_DropLog", progress: Progress, text_only: bool
) -> None:
    has_image = False
    for result in results:
        if isinstance(result, tuple):
            writer.add_image(*result)
            has_image = True
        elif isinstance(result, Dropped):
            drops.add(result)
            progress.advance(result.kind == "article")
        else:
            if has_image or text_only:
                writer.add_article(result)
            else:
                drops.add(
                    Dropped("article", result.name, result.source, "no_usable_image", "all its images were dropped")
                )
            has_image = False
            progress.advance()


class _DropLog:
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
            if reason != "no_usable_image"  # it follows from the others
        ]
        return "Dropped:" + "".join(line.rstrip() for line in lines) if lines else "It is empty."
