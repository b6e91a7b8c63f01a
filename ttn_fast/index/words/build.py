"""Writing an INDEX's words, from its table of images and from its corpora's articles."""

import heapq
import itertools
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ttn_fast.corpus.store import Corpus
from ttn_fast.index.words.keywords import ARTICLE_OF_IMAGE, FIELDS
from ttn_fast.index.words.store import Writer, update_documents
from ttn_fast.sources.columns import names_a_picture
from ttn_fast.storage.arrays import ArrayWriter
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.tables import TableReader, read_groups, values_of
from ttn_fast.text import text_model
from ttn_fast.text.language import SAMPLE, as_setting, detect, sample
from ttn_fast.utils.log import Progress, logger
from ttn_fast.utils.parallel import thread_count
from ttn_fast.utils.shared_memory import Flag

_LEAST_IN_A_PIECE, _MOST_PIECES = 2**16, 8  # of captions. A piece has a core, but each one slows a search


def image_texts(folder: Path) -> Iterator[dict[str, str]]:
    """The fields of each row of the index in `folder`. A corpus's titles are indexed with its articles."""
    for texts in _text_groups(folder):
        for caption, title in zip(values_of(texts, "caption"), values_of(texts, "title"), strict=True):
            yield {"caption": caption, "title": title}


def has_texts(folder: Path) -> bool:
    return any(pc.any(pc.not_equal(column, "")).as_py() for texts in _text_groups(folder) for column in texts.columns)


def _text_groups(folder: Path) -> Iterator[pa.Table]:
    for rows in read_groups(folder / "images.parquet", ["caption", "title", "corpus"]):
        titles = pc.if_else(pc.equal(rows["corpus"], ""), rows["title"], "")
        yield pa.table({"caption": rows["caption"], "title": titles})


def language_of(model: Artefact, corpora: Sequence[Corpus], folder: Path) -> str:
    """That of the model's topics. A model without any leaves it to the texts."""
    if text_model.has_text(model) or text_model.is_given(model):
        return text_model.language(model)
    captions = filter(None, (texts["caption"] for texts in image_texts(folder)))
    spread = heapq.nsmallest(SAMPLE, captions, key=lambda caption: zlib.crc32(caption.encode()))
    language = as_setting(detect(itertools.chain(*map(sample, corpora), spread)))
    logger.info(f"Language of the keywords: {language}.")
    return language


def index_images(folder: Path, language: str, previous: Artefact | None) -> list[str]:
    """Returns the names of the files of `previous`, an index in the same language, that stay in place."""
    total, unchanged = len(TableReader(folder / "images.parquet")), 0
    if previous:
        pairs = zip(image_texts(previous.checked_file("images.parquet").parent), image_texts(folder), strict=False)
        unchanged = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def write_from(first: int, writer: Writer) -> Iterator[Path]:
        """The pieces depend on the rows alone, so the files are the same on any number of cores."""
        count = min((total - first) // _LEAST_IN_A_PIECE, _MOST_PIECES) or 1
        ends = itertools.pairwise(first + (total - first) * piece // count for piece in range(count + 1))
        pieces = (itertools.islice(enumerate(image_texts(folder)), start, stop) for start, stop in ends)
        is_over = Flag()  # or Ctrl-C would wait for every piece
        with Progress("captions", total - first) as progress, ThreadPoolExecutor(thread_count()) as threads:
            try:
                yield from threads.map(writer, (progress.counting(is_over.until_set(piece)) for piece in pieces))
            finally:
                is_over.set()

    stem = folder / "words-images"
    return update_documents(stem, FIELDS["images"], write_from, language, previous, unchanged, total)


def index_articles(
    folder: Path, corpora: Sequence[Corpus], rows: np.ndarray, language: str, previous: Artefact | None, unchanged: int
) -> list[str]:
    """Likewise. `rows` has each article's row, and the first `unchanged` rows are as in `previous`."""

    def write_from(first: int, writer: Writer) -> Iterator[Path]:
        articles = (article for corpus in corpora for article in corpus.articles("name", "text"))
        chosen = itertools.compress(zip(map(int, rows), articles, strict=True), rows >= first)
        with Progress("articles' words", len(rows) - first) as progress:
            yield writer((row, {"title": _title(one), "text": one["text"]}) for row, one in progress.counting(chosen))

    stem = folder / "words-articles"
    return update_documents(stem, FIELDS["articles"], write_from, language, previous, unchanged, len(rows))


def link_images(folder: Path, corpora: Sequence[Corpus], rows: np.ndarray) -> None:
    """Write each image's row of articles."""
    firsts = list(itertools.accumulate((corpus.article_count for corpus in corpora), initial=0))
    stamps = pa.array([corpus.artefact.fingerprint for corpus in corpora], pa.string())
    with ArrayWriter(folder / ARTICLE_OF_IMAGE, np.int32) as out:
        for images in read_groups(folder / "images.parquet", ["stamp", "place"]):
            sources = pc.index_in(images["stamp"], stamps).fill_null(-1).to_numpy()
            places, articles = images["place"].fill_null(0).to_numpy(), np.full(len(images), -1)
            for number, corpus in enumerate(corpora):
                own = sources == number
                articles[own] = rows[firsts[number] + corpus.article_of_image[places[own]]]
            out.add(articles)


def _title(article: dict[str, str]) -> str:
    """An article without a title is named after its picture. That name has words, but its folder and suffix none."""
    return Path(article["name"]).stem if names_a_picture(article["name"]) else article["name"]
