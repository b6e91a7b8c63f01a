"""`ttn targets`: a user's own vectors as TARGETS, in the place of a fitted text encoder's.

Distributions are learned as LDA's topics are. Embeddings are set to length 1, and then all are stretched by one factor
until the largest value is ±1, which the signed sigmoid reaches. That changes no angle, so `prob` lies in the user's own
space, and their encoder's vector of a query can search it.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ttn_fast.corpus.store import Corpus
from ttn_fast.errors import InputError
from ttn_fast.storage.arrays import ArrayWriter
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.checksums import content_hash
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text.encoders import unit
from ttn_fast.text.language import as_setting, detect, sample
from ttn_fast.text.matching import Matcher
from ttn_fast.text.targets import HAS_WORDS, TARGETS
from ttn_fast.text.text_model import save_given
from ttn_fast.text.vector_files import Vectors, of_array, read_vectors
from ttn_fast.text.words import stop_words
from ttn_fast.utils.files import PathLike, existing
from ttn_fast.utils.log import Progress, logger

MOST_DIMENSIONS = 4096  # as for `topics.count`
_VALUES_AT_ONCE = 2**21
_SUM_TOLERANCE = 0.02  # for a distribution that was rounded, or stored as float16


class _Survey(NamedTuple):
    """An entry for each article or image."""

    is_finite: np.ndarray
    least: np.ndarray
    total: np.ndarray
    peak: np.ndarray  # its largest magnitude at length 1, or 0 if it has no vector


def import_targets(
    corpus: PathLike,
    vectors: PathLike | ArrayLike,
    out: PathLike,
    *,
    per: str = "article",
    key: str | None = None,
    column: str | None = None,
    metric: str = "auto",
    language: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Make TARGETS of your own vectors, such as a sentence encoder's embeddings or another topic model's topics.

    Args:
        corpus, out: The CORPUS to read, and the TARGETS to write. `overwrite` replaces another result.
        vectors: An array, or a .npy file, with a row for each row of the corpus's articles.parquet; or a Parquet file.
            A vector of zeros leaves its article out of training.
        per: "image" for a vector for each row of the corpus's images.parquet.
        key: The column that holds the articles' names; "row", for their row numbers; or "none" to match by position.
            By default, the column that names most of them, if there is one.
        column: The column of lists, or a pattern for a column a dimension, such as "topic_*".
        metric: "kl" for distributions, or "cosine" for embeddings. "auto" is kl if every row is a distribution.
        language: As `topics.language`. The joint head and the keywords read the articles in it.

    Returns:
        The `metric`, the `key`, and the numbers of `vectors`, `dimensions`, `articles_without_vectors`, `rows_unused`.

    Example:
        >>> texts = pandas.read_parquet("out/corpus/articles.parquet")["text"]
        >>> ttn_fast.import_targets("out/corpus", encoder.encode(list(texts)), "out/own-targets")["metric"]
    """
    if per not in ("article", "image"):
        raise InputError(f"--per must be article or image, not {per!r}.")
    if metric not in ("auto", "kl", "cosine"):
        raise InputError(f"--metric must be auto, kl or cosine, not {metric!r}.")
    opened = Corpus(Artefact.open(corpus, "corpus")).require_images()
    source, files = opened.artefact, [existing(vectors)] if isinstance(vectors, str | os.PathLike) else []
    with open_output(out, "targets", overwrite, reads=[source.path, *files]) as output:
        unpacked = output.staging / "unpacked.npy"
        given = read_vectors(files[0], column, key, unpacked) if files else _in_memory(vectors, column)
        if not 2 <= (dimensions := given.rows.shape[1]) <= MOST_DIMENSIONS:
            raise InputError(
                f"Vectors must have 2 to {MOST_DIMENSIONS:,} numbers, and {given.name}'s have {dimensions:,}."
            )
        matcher = Matcher(given, opened, per)
        key, rows = matcher.match(key)
        survey = _survey(given, rows, matcher.name)
        has_vector = survey.peak > 0
        _check_lacking(has_vector, per, given, matcher.name)
        metric = _chosen_metric(metric, survey, matcher.name)
        language = _chosen_language(language, opened)

        _write(given, rows, metric, float(survey.peak.max()), output.staging / TARGETS)
        np.save(output.staging / HAS_WORDS, has_vector if per == "article" else np.ones(opened.article_count, bool))
        save_given(metric, language, output.staging)
        unpacked.unlink(missing_ok=True)

        settings = {"topics.method": "given", "topics.count": dimensions, "topics.language": language}
        inputs = {"corpus": source.fingerprint, "vectors": content_hash(output.staging / TARGETS)[:32]}
        plan = Plan(settings | {"per": per, "metric": metric}, inputs, {"corpus": source.path})
        summary = {
            "articles": opened.article_count,
            "articles_without_vectors": int((~has_vector).sum()),
            "vectors": int(has_vector.sum()),
            "dimensions": dimensions,
            "rows_unused": len(given.rows) - len(np.unique(rows[rows >= 0])),
            "per": per,
            "key": key,
            "method": "given",
            "metric": metric,
            "language": language,
        }
        if not output.up_to_date(plan):
            output.publish(plan, summary)
        return summary


def _in_memory(vectors: Any, column: str | None) -> Vectors:
    if hasattr(vectors, "detach"):  # a tensor, which may be on a GPU or in bfloat16
        vectors = vectors.detach().cpu().float().numpy()
    if hasattr(vectors, "columns"):  # as an array, it would lose its index and be matched by position
        raise InputError("Save a table with `to_parquet` and give that file, or give its `to_numpy()`.")
    try:
        array = np.asarray(vectors)
        array = np.stack(list(array)) if array.dtype == object and array.ndim == 1 else array  # a Series of vectors
    except ValueError:
        raise InputError("The vectors differ in length. Give [rows, dimensions].") from None
    return of_array(array, "The array", column)


def _blocks(given: Vectors, rows: np.ndarray, doing: str) -> Iterator[np.ndarray]:
    """In the corpus's order, with zeros where there is no row."""
    with Progress(doing, len(rows)) as progress:
        for some in np.array_split(rows, 1 + len(rows) * given.rows.shape[1] // _VALUES_AT_ONCE):
            yield np.where(some[:, None] >= 0, given.rows[some].astype(np.float64), 0)
            progress.advance(len(some))


def _survey(given: Vectors, rows: np.ndarray, name: Callable[[int], str]) -> _Survey:
    with np.errstate(all="ignore"):
        parts = [
            (np.isfinite(np.square(block).sum(1)), block.min(1), block.sum(1), np.abs(unit(block)).max(1))
            for block in _blocks(given, rows, "check")
        ]
    survey = _Survey(*map(np.concatenate, zip(*parts, strict=True)))
    if len(bad := np.flatnonzero(~survey.is_finite)):
        raise InputError(
            f"{given.name} has NaN, infinite or empty values in {len(bad):,} of its vectors, first in row "
            f"{rows[bad[0]]:,}, for {name(bad[0])}. Mend them, or give zeros for an article to leave out."
        )
    return survey


def _check_lacking(has_vector: np.ndarray, per: str, given: Vectors, name: Callable[[int], str]) -> None:
    if has_vector.all():
        return
    lacking = (
        f"{given.name} has no vector, or only zeros, for {(~has_vector).sum():,} of the {len(has_vector):,} {per}s, "
        f"such as {name(int(has_vector.argmin()))}."
    )
    if per == "image" or has_vector.sum() < 2:
        raise InputError(f"{lacking} {'Every image needs one' if per == 'image' else 'Training needs at least two'}.")
    logger.warning(lacking)


def _chosen_metric(asked: str, survey: _Survey, name: Callable[[int], str]) -> str:
    is_signed, totals = survey.least < 0, survey.total[survey.peak > 0]
    if asked == "kl" and is_signed.any():
        raise InputError(
            f"--metric kl is for distributions, and the vector of {name(int(is_signed.argmax()))} has a negative "
            "number. For embeddings, use --metric cosine."
        )
    if asked != "auto":
        return asked
    if is_signed.any():
        return "cosine"
    if (abs(totals - 1) <= _SUM_TOLERANCE).all():
        return "kl"
    logger.warning(
        f"No number is negative, but the vectors sum to between {totals.min():.3g} and {totals.max():.3g}, so they "
        "count as embeddings. If they are topics' weights or counts, --metric kl scales each to sum to 1."
    )
    return "cosine"


def _chosen_language(asked: str, corpus: Corpus) -> str:
    if asked != "auto":
        stop_words(asked)  # refuses an unknown one
        return asked
    code = as_setting(detect(sample(corpus)))
    logger.info(f"Language: {code}. --language chooses another.")
    return code


def _write(given: Vectors, rows: np.ndarray, metric: str, peak: float, path: Path) -> None:
    """Targets lie in [0, 1], as `TextEncoder.targets` gives them."""
    with ArrayWriter(path, "<f4") as targets:
        for block in _blocks(given, rows, "targets"):
            if metric == "kl":
                targets.add(block / np.maximum(block.sum(1, keepdims=True), np.finfo(float).tiny))
            else:
                targets.add((1 + unit(block) / peak) / 2)
