"""The INDEX, put together in its inputs' order from the earlier index and the parts: as if embedded in one go."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ttn_fast.corpus.store import Corpus
from ttn_fast.index.catalogue import Catalogue, Done
from ttn_fast.index.format import SKIP_LOG, CollectionWriter, Vectors, input_table
from ttn_fast.index.inputs import Unit
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.tables import TableReader
from ttn_fast.text.text_model import TextModel
from ttn_fast.utils.files import storable
from ttn_fast.utils.log import Progress, logger

_ROWS_AT_ONCE = 512


class _Row(NamedTuple):
    unit: Unit
    done: Done
    number: int  # in its folder


def assemble_images(
    catalogue: Catalogue, earlier: Artefact | None, layers: Sequence[str], folder: Path
) -> dict[str, Any]:
    @functools.lru_cache(maxsize=4)
    def opened(number: int) -> tuple[TableReader, dict[str, Vectors]]:
        source = catalogue.folders[number]  # the user's own files may lie in the index
        files = list(map(earlier.file, earlier.files) if earlier and source == earlier.path else source.iterdir())
        return TableReader(source / "images.parquet"), {layer: Vectors(files, "images", layer) for layer in layers}

    with CollectionWriter(folder, "images", layers) as images, Progress("index") as progress:
        for run in _runs(_rows(catalogue, folder)):
            (table, vectors), numbers = opened(run[0].done.folder), range(run[0].number, run[-1].number + 1)
            rows = (_as_now(row, unit, done) for row, (unit, done, _) in zip(table.take(numbers), run, strict=True))
            images.add(rows, {layer: vectors[layer].read(numbers) for layer in layers})
            progress.advance(len(run))
    opened.cache_clear()
    with (folder / SKIP_LOG).open() as log:
        return {"rows": images.rows, "layers": images.dimensions, "skipped": sum(1 for _ in log)}


def embed_articles(text_model: TextModel, corpora: Sequence[Corpus], folder: Path) -> int:
    """An article with no known word has no topics to be found by, so it is left out."""
    total = sum(corpus.article_count for corpus in corpora)
    with CollectionWriter(folder, "articles", ["prob"]) as articles, Progress("articles", total) as progress:
        for corpus in corpora:
            rows = corpus.articles("name", "url")
            for topics, has_words in text_model.embed_articles(corpus.texts()):
                batch = list(itertools.islice(rows, len(topics)))
                articles.add(itertools.compress(batch, has_words), {"prob": topics[has_words]})
                progress.advance(len(topics))
    if articles.rows < total:
        logger.warning(f"{total - articles.rows:,} articles have no known word, so only their images can be found.")
    return articles.rows


def _rows(catalogue: Catalogue, folder: Path) -> Iterator[_Row]:
    """Where each row comes from. On the way, it writes the table of inputs and the list of what was skipped."""
    with input_table(folder) as inputs, (folder / SKIP_LOG).open("w") as log:
        for unit, done in catalogue:
            assert done
            skipped = [line | {"name": _name(line["name"], unit, done)} for line in json.loads(done.skipped or "[]")]
            log.writelines(f"{json.dumps(line)}\n" for line in skipped)
            inputs.add(unit._asdict() | {"rows": done.rows, "skipped": json.dumps(skipped) if skipped else ""})
            yield from (_Row(unit, done, number) for number in range(done.start, done.start + done.rows))


def _runs(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Rows that lie one after another in one folder."""
    for _, run in itertools.groupby(enumerate(rows), lambda pair: (pair[1].done.folder, pair[1].number - pair[0])):
        while some := [row for _, row in itertools.islice(run, _ROWS_AT_ONCE)]:
            yield some


def _as_now(row: dict[str, Any], unit: Unit, done: Done) -> dict[str, Any]:
    """A corpus may have moved since, and a folder may be spelled another way."""
    return row | ({"corpus": unit.path} if unit.kind == "corpus" else {"name": _name(row["name"], unit, done)})


def _name(name: str, unit: Unit, done: Done) -> str:
    return storable(unit.name) + storable(name).removeprefix(done.name)
