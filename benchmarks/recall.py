"""Does a text find its picture? Recall beside BM25 and a zero-shot CLIP. Each run adds its part to the record.

    python benchmarks/recall.py figures ARTICLES.jsonl QUERIES.jsonl --work DIR [--recipe R] [--clip NAME] [--out FILE]
    python benchmarks/recall.py photographs TRAIN.csv TEST.csv --work DIR [--recipe R] [--clip NAME] [--out FILE]

figures      One's own collection: `ttn run` on the articles, and `ttn search` with each `query` for its `image`.
             The peers' weights are tuned on the even lines, as ours were, and all are scored on the odd ones.
photographs  Pictures with no text: `ttn run` on TRAIN, and `ttn eval pairs` on TEST, by all captions and by each one.

With --clip, that model is the backbone, and also a peer: zero-shot, through its own library and preprocessing.
"""

import argparse
import csv
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
import Stemmer
import torch
import torch.nn.functional as F
from PIL import Image
from records import add_to_record

import ttn_fast
from ttn_fast.models import hub
from ttn_fast.utils.devices import DTYPES, choose_precision, describe_device
from ttn_fast.utils.parallel import batched

_TITLE_WEIGHTS, _TEXT_WEIGHTS = (0, 0.1, 0.3, 0.5, 1), (0.2, 0.3, 0.5, 0.75, 1, 1.5)  # beside the caption's 1
_K1, _B = (0.9, 1.2, 1.5), (0.5, 0.75)
_BM25_WEIGHTS = (1, 2, 3, 4, 6, 8)  # beside the CLIP's z-score
_TUNED, _REPORTED = slice(1, None, 2), slice(0, None, 2)  # the first line is line 1


def recall(ranks: Sequence[int] | np.ndarray) -> dict[str, float]:
    return {f"at_{k}": round(100 * float(np.mean(np.asarray(ranks) <= k)), 1) for k in (1, 10)}


def recall_of(scores_QI: np.ndarray, own_Q: np.ndarray, lines: slice = slice(None)) -> dict[str, float]:
    """A tie counts half, as it would by chance."""
    scores, own = scores_QI[lines], np.take_along_axis(scores_QI[lines], own_Q[lines, None], 1)
    return recall((scores > own).sum(1) + ((scores == own).sum(1) + 1) / 2)


def best_tuned(candidates: Any, own: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
    return max(candidates, key=lambda candidate: recall_of(candidate[1], own, _TUNED)["at_10"])


def bm25_candidates(articles: list[dict[str, Any]], queries: list[str]) -> Any:
    """bm25s on each field, with Snowball's stemmer and NLTK's stop words."""

    def tokens(texts: list[str]) -> list[list[str]]:
        options = {"stopwords": "en_plus", "return_ids": False, "show_progress": False}
        return bm25s.tokenize(texts, stemmer=Stemmer.Stemmer("english"), **options)

    def scores(documents: list[list[str]], k1: float, b: float) -> np.ndarray:
        (index := bm25s.BM25(k1=k1, b=b)).index(documents, show_progress=False)
        return np.stack([index.get_scores(query or [""]) for query in asked])

    owner = [number for number, article in enumerate(articles) for _ in article["images"]]
    asked, captions = tokens(queries), tokens([caption for article in articles for caption in article["captions"]])
    titles, texts = (tokens([article[field] for article in articles]) for field in ("title", "text"))
    for k1, b in itertools.product(_K1, _B):
        caption, title, text = scores(captions, k1, b), scores(titles, k1, b)[:, owner], scores(texts, k1, b)[:, owner]
        for of_title, of_text in itertools.product(_TITLE_WEIGHTS, _TEXT_WEIGHTS):
            yield {"k1": k1, "b": b, "title": of_title, "text": of_text}, caption + of_title * title + of_text * text


@torch.no_grad()
def zero_shot(name: str, pictures: Sequence[Path], texts: Sequence[str]) -> np.ndarray:
    """Cosines, `[texts, pictures]`, in the precision that ttn-fast uses here."""
    if hub.is_open_clip(folder := hub.find_backbone(name)):
        import open_clip

        model, _, prepare = open_clip.create_model_and_transforms(f"local-dir:{folder}")
        tokenizer, model = open_clip.get_tokenizer(f"local-dir:{folder}"), model.eval()
        encoders = (
            lambda some: model.encode_text(tokenizer(some)),
            lambda some: model.encode_image(torch.stack([prepare(Image.open(path)) for path in some])),
        )
    else:
        from transformers import AutoModel, AutoProcessor

        model, processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        encoders = (
            lambda some: model.get_text_features(**processor(text=some, **options)).pooler_output,
            lambda some: model.get_image_features(**processor(images=list(map(str, some)), **options)).pooler_output,
        )
    dtype = DTYPES[choose_precision("auto", torch.device("cpu"))[0]]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        halves = zip(encoders, (texts, pictures), strict=True)
        text, picture = (torch.cat(list(map(encode, batched(items, 32)))).float() for encode, items in halves)
    return (F.normalize(text) @ F.normalize(picture).T).numpy()


def cached_zero_shot(name: str, pictures: Sequence[Path], texts: Sequence[str], work: Path) -> np.ndarray:
    if not (file := work / "zero-shot.npy").exists():
        np.save(file, zero_shot(name, pictures, texts))
    return np.load(file)


def figures(source: Path, asked: Path, clip: str | None, work: Path) -> dict[str, Any]:
    articles, lines = ([json.loads(line) for line in file.read_bytes().splitlines()] for file in (source, asked))
    names, queries = [name for article in articles for name in article["images"]], [line["query"] for line in lines]
    own, searcher = np.array([names.index(line["image"]) for line in lines]), ttn_fast.Searcher(work / "index")

    def rank(line: dict[str, str], by: str) -> int:
        try:
            found = [hit["name"] for hit in searcher.by_text(line["query"], by=by)["results"]]
        except ttn_fast.InputError:  # no known word
            found = []
        return found.index(line["image"]) + 1 if line["image"] in found else len(names)

    weights, bm25 = best_tuned(bm25_candidates(articles, queries), own)
    result = {
        "pictures": len(names),
        "queries": len(lines[_REPORTED]),
        "BM25": recall_of(bm25, own, _REPORTED) | weights,
    }
    if clip:
        cosines = cached_zero_shot(clip, [source.parent / name for name in names], queries, work)
        z = (cosines - cosines.mean(1, keepdims=True)) / cosines.std(1, keepdims=True)
        shares = bm25 / np.maximum(bm25.max(1, keepdims=True), 1e-9)
        weights, both = best_tuned((({"bm25": weight}, z + weight * shares) for weight in _BM25_WEIGHTS), own)
        result |= {"zero-shot": recall_of(cosines, own, _REPORTED), "both": recall_of(both, own, _REPORTED) | weights}
    ours = {by: recall([rank(line, by) for line in lines[_REPORTED]]) for by in ("auto", "words", "joint", "topics")}
    return result | {"ttn-fast": ours}


def photographs(_: Path, test: Path, clip: str | None, work: Path) -> dict[str, Any]:
    with test.open(newline="") as file:
        rows = [(str(test.resolve().parent / row["image"]), row["caption"]) for row in csv.DictReader(file)]
    with (singly := work / "one-caption.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "image", "caption"), *((number, *row) for number, row in enumerate(rows))])

    def ours(table: Path, layer: str) -> dict[str, float]:
        scores = ttn_fast.evaluate_pairs(work / "model", table, layer=layer)["text_to_image"]
        return {f"at_{k}": round(scores[f"recall_at_{k}"], 1) for k in (1, 10)}

    tables = {"all captions": test, "one caption": singly}
    result: dict[str, Any] = {"joint": {query: ours(table, "joint") for query, table in tables.items()}}
    result["topics"] = {"all captions": ours(test, "prob")}
    if clip:
        places = {name: place for place, name in enumerate(dict.fromkeys(name for name, _ in rows))}
        cosines = cached_zero_shot(clip, list(map(Path, places)), [caption for _, caption in rows], work)
        result["zero-shot"] = {"one caption": recall_of(cosines, np.array([places[name] for name, _ in rows]))}
    return result


def main() -> None:
    tasks = {task.__name__: task for task in (figures, photographs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("source", type=Path, help="what `ttn run` learns from")
    parser.add_argument("queries", type=Path)
    parser.add_argument("--recipe")
    parser.add_argument("--clip", help="a CLIP-like model's name on Hugging Face")
    parser.add_argument("--work", type=Path, required=True, help="keeps the runs, so the same command resumes")
    parser.add_argument("--out", type=Path, help="add the result to this record")
    arguments = parser.parse_args()

    name = f"{arguments.task}, {arguments.clip or arguments.recipe or 'default'}".partition("@")[0]
    work = arguments.work / name.replace(", ", "-").replace("/", "-")
    settings = {"model.backbone": arguments.clip} if arguments.clip else {}
    ttn_fast.run(arguments.source, work, recipe=arguments.recipe, settings=settings, device="cpu")
    result = tasks[arguments.task](arguments.source, arguments.queries, arguments.clip, work)
    result["hardware"] = describe_device(torch.device("cpu"))
    add_to_record(arguments.out, name, result)


if __name__ == "__main__":
    main()
