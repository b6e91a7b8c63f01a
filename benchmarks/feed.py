"""The host's share of training: the real loop and loaders around a step that costs nothing. It needs no GPU.

    python benchmarks/feed.py TARGETS --out benchmarks/results/feed.json

TARGETS are of a few thousand photographs, whose rows are repeated into a table of 4.2M. A run crosses an epoch's end,
a held-out pass and a checkpoint of the `paper` network's 456 MB. Without a GPU, what a GPU would do is left out: the
crop's launch is prepared but not made, and the checkpoint is written but not first copied.

Flat out, every step waits for its decoding. So each loader runs again with a step that sleeps, as the host would for a
GPU that takes two thirds of that speed: any wait is then a stall. One more such run has the host copy the checkpoint.
"""

import argparse
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import race
import simplejpeg
import torch

from ttn_fast.config.recipes import PAPER
from ttn_fast.data.decoders import missing, new_pool
from ttn_fast.data.loaders import DecodingLoader
from ttn_fast.data.sampler import split
from ttn_fast.kernels import cuda
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text.targets import HAS_WORDS, TARGETS, Targets
from ttn_fast.train.checkpoints import Checkpoints
from ttn_fast.train.metrics import Metrics
from ttn_fast.train.run import RunConfig, TopicTrainer
from ttn_fast.utils.devices import choose_device, describe_device, tune_process
from ttn_fast.utils.files import write_json
from ttn_fast.utils.log import muted
from ttn_fast.utils.parallel import thread_count

_IMAGES_PER_ARTICLE = 2
_BATCHES_A_TURN = 20
_PACE = 2 / 3
_HOST = torch.device("cpu")


class Course(NamedTuple):
    rows: int = 4_200_000
    steps: int = 600
    batch_size: int = 128
    hidden: int = PAPER.model.hidden  # it decides the checkpoint's size


def repeated(targets: Targets, rows: int, folder: Path) -> Path:
    """TARGETS whose corpus has that many rows, which point into the same JPEGs. A fifth of those are held out."""
    corpus, articles, owners = targets.corpus, rows // _IMAGES_PER_ARTICLE, np.arange(rows) // _IMAGES_PER_ARTICLE
    distinct = SimpleNamespace(article_of_image=owners, offsets={"shard": 0, "start": np.arange(rows)})
    sides = split(SimpleNamespace(corpus=distinct, has_words=np.ones(articles, bool)), PAPER.feed.held_out, seed=0)
    pictures = np.empty(rows, np.int64)
    for side, own in zip(sides, np.split(np.arange(len(corpus)), [len(corpus) * 4 // 5]), strict=True):
        pictures[side] = np.resize(own, len(side))
    with open_output(folder / "corpus", "corpus", False, []) as output:
        offsets = corpus.offsets[pictures]
        offsets["article"] = owners
        np.save(output.staging / "offsets.npy", offsets)
        np.save(output.staging / "hashes.npy", corpus.hashes_of(np.arange(len(corpus)))[pictures])
        for shard in corpus.artefact.path.glob("images-*.bin"):
            (output.staging / shard.name).symlink_to(shard.resolve())
        made = output.publish(Plan({}, {}), {"articles": articles})
    with open_output(folder / "targets", "targets", False, []) as output:
        np.save(output.staging / TARGETS, np.resize(targets.rows, (articles, targets.rows.shape[1])))
        np.save(output.staging / HAS_WORDS, np.ones(articles, bool))
        return output.publish(Plan({}, {"corpus": made.fingerprint}, {"corpus": made.path}), {}).path


def loop(targets: Path, device: torch.device, loader: str, course: Course, pause: float, copies: bool) -> race.Measures:
    """The first third warms up. The second is timed for speed, and the last holds all that could stall."""
    steps, size, third = course.steps, course.batch_size, course.steps // 3
    recipe = PAPER.changed(
        {"feed.loader": loader, "model.hidden": course.hidden, "train.cuda_graph": False, "train.batch_size": size}
    )
    training = RunConfig(Targets(targets), recipe.name, recipe.model, recipe.feed, recipe.train, device, seed=0)
    done = max(len(training.images[0]) // size - 2 * third - third // 8, 0)
    training = training.changed(
        {"train.checkpoint_every": done + 2 * third + third // 4, "train.checkpoint_seconds": 0}
    )
    starts, ends, loss = [], [], torch.zeros((), device=device)

    def step(*_: torch.Tensor) -> torch.Tensor:
        starts.append((time.perf_counter(), time.thread_time(), time.process_time()))
        if pause:
            time.sleep(pause)
        ends.append(time.perf_counter())
        return loss

    with ExitStack() as stack, muted():
        if device == _HOST:
            stack.enter_context(patch.multiple(cuda, is_gpu=_yes, has_kernel=_yes, run=lambda *_: None))
        trainer = TopicTrainer(training)
        trainer._step = step
        trainer.network.stages = lambda images: [("prob", loss.new_zeros(len(images), training.targets.rows.shape[1]))]
        folder = Path(stack.enter_context(TemporaryDirectory()))
        checkpoints, metrics = map(stack.enter_context, [Checkpoints(folder, folder), Metrics(folder, 0)])
        if device == _HOST and not copies:
            checkpoints.reserve(trainer.state_dict())
            trainer.state_dict, checkpoints.reserve = lambda: checkpoints._copy, lambda _: None
        trainer.network.step.fill_(done)
        trainer.train(trainer.task, done + steps, checkpoints, metrics)
    wall, main_thread, all_threads = np.diff(starts, axis=0)[third : 2 * third].mean(axis=0)
    waits = (np.array(starts)[1:, 0] - ends[:-1])[third:]
    return {
        "speed": size / wall,
        "main_thread_ms": 1000 * main_thread,
        "core_us_an_image": 1e6 * all_threads / size,
        "usual_wait_ms": 1000 * np.median(waits),
        "longest_wait_ms": 1000 * waits.max(),
    }


def decoding(targets: Path, course: Course) -> race.Measures:
    """Ours from the corpus's files, and simplejpeg alone. They take short turns, as a shared machine's speed drifts."""
    tune_process(_HOST)
    threads, chance, corpus = thread_count(), np.random.default_rng(0), Targets(targets).corpus
    corpus.article_of_image.max()  # training has read the table before its first step
    loader = DecodingLoader(new_pool("cpu", _HOST, threads), corpus, PAPER.model, torch.float32)

    def simplejpeg_alone(jpegs: list[bytes]) -> None:
        pixels = np.empty((256, 256, 3), np.uint8)
        for jpeg in jpegs:
            simplejpeg.decode_jpeg(jpeg, buffer=pixels)

    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(1 + course.steps // _BATCHES_A_TURN):
            images = chance.integers(len(corpus), size=(_BATCHES_A_TURN, course.batch_size))
            started = time.perf_counter()
            deque(loader.pixels(images), maxlen=0)
            ours = time.perf_counter() - started
            jpegs, started = corpus.jpegs(images.ravel()), time.perf_counter()
            list(pool.map(simplejpeg_alone, [jpegs[first::threads] for first in range(threads)]))
            seconds.append((ours, time.perf_counter() - started))
    speed, alone = images.size / np.mean(seconds[1:], axis=0)
    return {"speed": speed, "simplejpeg": alone, "share_of_simplejpeg": speed / alone}


def measure(path: Path, device: torch.device, rounds: int, course: Course) -> dict[str, Any]:
    found: dict[str, list[race.Measures]] = defaultdict(list)
    with TemporaryDirectory() as folder:
        large = repeated(Targets(path), course.rows, Path(folder))
        for _ in range(rounds):
            found["decoding"].append(race.apart(decoding, large, course)())
            for loader in [name for name in ("cpu", "dali") if not missing(name, device)]:
                run = partial(race.apart, loop, large, device, loader, course)
                found[f"{loader}, flat out"].append(flat_out := run(0, False)())
                pause = course.batch_size / (_PACE * flat_out["speed"])
                found[f"{loader}, paced"].append(run(pause, False)())
                if loader == "cpu" and device == _HOST:
                    found["cpu, paced, with the copy"].append(run(pause, True)())
    results = {name: {key: race.spread([one[key] for one in each]) for key in each[0]} for name, each in found.items()}
    return {"device": describe_device(device), **course._asdict(), "results": results}


def _yes(*_: object) -> bool:
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("feed.json"))
    given = parser.parse_args()
    write_json(given.out, measure(given.targets, choose_device(given.device), given.rounds, Course()))
