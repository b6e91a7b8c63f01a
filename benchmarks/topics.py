"""Seconds from text to LDA targets, with 40 topics and 5 passes: ttn-fast against stock gensim.

    python benchmarks/topics.py TABLE.parquet [--out benchmarks/results/topics.json]

The table has `title`, `subject` and `text`. Both sides read the corpus's Parquet file, clean it alike with the same
lemmatiser, and save every article's targets. They take turns, each in a new process whose start and imports count.
Targets are judged by how well a logistic regression on their square roots predicts the subject, over 3 folds.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

import ttn_fast
from ttn_fast.threads import thread_count

TOPICS, PASSES = 40, 5


def ours(corpus: Path, out: Path, seed: int) -> None:
    ttn_fast.fit_topics(corpus, out, settings={"topics.count": TOPICS, "topics.passes": PASSES}, seed=seed)


def stock(corpus: Path, out: Path, seed: int, multicore: bool) -> None:
    """As in gensim's LDA tutorial, in memory and with no perplexity estimates. simplemma caches recent lemmas."""
    import simplemma
    from gensim.corpora import Dictionary
    from gensim.models import LdaModel, LdaMulticore
    from threadpoolctl import threadpool_limits

    from ttn_fast.topics.settings import TopicSettings
    from ttn_fast.topics.words import split_forms, stop_words

    texts, stopped = pq.read_table(corpus / "articles.parquet", columns=["text"])["text"].to_pylist(), stop_words("en")
    documents = []
    for text in texts:
        words = (simplemma.lemmatize(form, "en").lower() for form in split_forms(text) if form not in stopped)
        documents.append([word for word in words if word not in stopped])
    dictionary = Dictionary(documents)
    dictionary.filter_extremes(min(max(len(texts) // 1000, 2), 20), TopicSettings.max_share, TopicSettings.max_words)
    counts = [dictionary.doc2bow(document) for document in documents]
    options = {"num_topics": TOPICS, "id2word": dictionary, "passes": PASSES, "eval_every": None, "random_state": seed}
    if multicore:  # its workers are forked, as they would be from a script, and each keeps to one core
        multiprocessing.set_start_method("fork", force=True)
        with threadpool_limits(1):
            lda = LdaMulticore(counts, **options)
    else:
        lda = LdaModel(counts, **options)
    gamma, _ = lda.inference(counts)
    np.save(out / "targets.npy", gamma / gamma.sum(axis=1, keepdims=True))


def in_new_process(job: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of processor time."""
    process, cpu, started = multiprocessing.get_context("spawn").Process(target=job), os.times(), time.perf_counter()
    process.start()
    process.join()
    if process.exitcode:
        sys.exit("A contender failed.")
    return time.perf_counter() - started, sum(os.times()[2:4]) - sum(cpu[2:4])


def accuracy(targets: np.ndarray, subjects: list[str]) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    return 100 * cross_val_score(LogisticRegression(max_iter=1000), np.sqrt(targets), subjects, cv=3).mean()


def summary(rounds: list[tuple[float, float, float]]) -> dict[str, object]:
    seconds, cpu_seconds, accuracies = zip(*rounds, strict=True)
    return {
        "seconds": round(statistics.median(seconds), 1),
        "rounds": [round(each, 1) for each in seconds],
        "cpu_seconds": round(statistics.median(cpu_seconds), 1),
        "subject_accuracy": round(statistics.mean(accuracies), 1),
    }


def main() -> None:
    import torch

    from ttn_fast.devices import describe_device

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a Parquet table of title, subject and text")
    parser.add_argument("--rounds", type=int, default=3, help="each has a seed of its own")
    parser.add_argument("--out", type=Path, help="write the result here too")
    arguments = parser.parse_args()

    contenders = {
        "ttn-fast": ours,
        "gensim LdaModel": partial(stock, multicore=False),
        "gensim LdaMulticore": partial(stock, multicore=True),
    }
    rounds: dict[str, list] = {name: [] for name in contenders}
    table = pq.read_table(arguments.source, columns=["title", "subject"]).to_pydict()
    subject_of = dict(zip(table["title"], table["subject"], strict=True))
    with TemporaryDirectory() as work:
        ttn_fast.ingest(arguments.source, corpus := Path(work, "corpus"), text_only=True)
        subjects = [subject_of[name] for name in pq.read_table(corpus / "articles.parquet")["name"].to_pylist()]
        in_new_process(partial(ours, corpus, Path(work, "warm-up"), 0))  # Numba compiles once for an install
        for seed in range(arguments.rounds):
            for name, contender in contenders.items():
                with TemporaryDirectory(dir=work) as out:
                    times = in_new_process(partial(contender, corpus, Path(out), seed))
                    rounds[name].append((*times, accuracy(np.load(Path(out, "targets.npy")), subjects)))
                print(f"{name}: {times[0]:.1f} s", file=sys.stderr)

    our_seconds, *stock_seconds = (statistics.median(each[0] for each in measured) for measured in rounds.values())
    record = {
        "ratio": round(stock_seconds[0] / our_seconds, 2),
        "ratio_to_multicore": round(stock_seconds[1] / our_seconds, 2),
        "results": {name: summary(measured) for name, measured in rounds.items()},
        "hardware": describe_device(torch.device("cpu")),
        "cores": thread_count(),
        "source": arguments.source.name,
        "articles": len(subjects),
        "versions": {name: metadata.version(name) for name in ("gensim", "simplemma", "numba", "numpy", "pyarrow")},
    }
    print(text := json.dumps(record, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
