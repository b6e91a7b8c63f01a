"""Does the default model learn something that holds for other articles, or only memorise its own?

    python benchmarks/unseen_articles.py ARTICLES.jsonl --work DIR [--subject NAME] [--out FILE]

For each seed, a fifth of the articles is set aside before ingest, so it has no part in the topics, the training or the
choice of weights. The model is then scored on those articles' pictures, beside always guessing the mean of its corpus's
pictures' topics: by the training loss, and by KL(text ‖ image) on the vectors that `embed_images` gives.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from records import add_to_record
from scipy.special import rel_entr

import ttn_fast
from ttn_fast.api import choose_run
from ttn_fast.corpus.store import Corpus
from ttn_fast.data.loaders import choose_loader
from ttn_fast.data.sampler import in_order
from ttn_fast.storage.artefact import Artefact

SEEDS = (0, 1, 2)
_CPU = torch.device("cpu")


def write_split(articles: list[dict[str, Any]], seed: int, work: Path) -> None:
    order, fifth = np.random.default_rng(seed).permutation(len(articles)), len(articles) // 5
    work.mkdir(parents=True, exist_ok=True)
    for name, numbers in ("unseen", order[:fifth]), ("seen", order[fifth:]):
        if not (file := work / f"{name}.jsonl").exists():
            file.write_text("".join(f"{json.dumps(articles[number])}\n" for number in sorted(numbers)))


@torch.no_grad()
def scores(work: Path, images: Path, seed: int) -> dict[str, Any]:
    config, _ = choose_run(work / "targets", None, None, "cpu", seed, None)
    model, mean = ttn_fast.load(work / "model", device="cpu"), config.guess.numpy()
    corpus = Corpus(Artefact.open(work / "unseen", "corpus"))
    unseen = np.flatnonzero(~np.isin(_hashes(corpus), _hashes(config.targets.corpus)))  # books repeat some figures
    targets = model.embed_texts(list(corpus.texts()))[corpus.article_of_image[unseen]]

    loader, _ = choose_loader(config.feed, corpus, config.model, 64, _CPU, torch.float32)
    logits = torch.cat([model.network(batch) for _, batch in loader.load(in_order(unseen, 64, config.model))])
    loss, names = model.network.loss, [image["name"] for image in corpus.images()]
    guess = loss.best_logits(torch.from_numpy(mean)).expand_as(logits).contiguous()
    prob = model.embed_images([images / names[image] for image in unseen])
    figures = {
        "loss": loss.function(logits, torch.from_numpy(targets)),
        "baseline_loss": loss.function(guess, torch.from_numpy(targets)),
        "kl": rel_entr(targets, prob).sum(1).mean(),
        "baseline_kl": rel_entr(targets, mean).sum(1).mean(),
    }
    return {"pictures": len(unseen), "topics": len(mean)} | {name: round(float(x), 4) for name, x in figures.items()}


def _hashes(corpus: Corpus) -> np.ndarray:
    return corpus.hashes_of(np.arange(len(corpus)))


def measure(source: Path, subject: str | None, seed: int, work: Path) -> dict[str, Any]:
    articles = [json.loads(line) for line in source.read_bytes().splitlines()]
    write_split([article for article in articles if subject in (None, article.get("subject"))], seed, work)
    for name in ("seen", "unseen"):
        ttn_fast.ingest(work / f"{name}.jsonl", work / name, images=source.parent)
    ttn_fast.fit_topics(work / "seen", work / "targets", seed=seed)
    trained = ttn_fast.train_model(work / "targets", work / "model", device="cpu", seed=seed)
    return (
        {"seed": seed}
        | {name: trained[name] for name in ("steps", "kept_step", "confidence")}
        | scores(work, source.parent, seed)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--subject", help="take only the articles with this `subject`")
    parser.add_argument("--work", type=Path, required=True, help="keeps the runs, so the same command resumes")
    parser.add_argument("--out", type=Path, help="add the result to this record")
    given = parser.parse_args()
    name = given.subject or "all"
    runs = [measure(given.source, given.subject, seed, given.work / f"{name}-{seed}") for seed in SEEDS]
    add_to_record(given.out, name, runs)


if __name__ == "__main__":
    main()
