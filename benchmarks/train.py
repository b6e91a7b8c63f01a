"""Images per second of the `paper` network, from JPEGs at batch 128 on the CPU: ttn-fast against stock PyTorch.

    python benchmarks/train.py SOURCE [--out benchmarks/results/train.json]

Both read the same 256×256 JPEGs and targets. They take turns, each in a new process, so that neither inherits the
other's allocator settings. Stock runs with and without DataLoader workers, and the faster counts.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import ttn_fast
from ttn_fast.devices import choose_precision, describe_device
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.topics.targets import Targets

BATCH_SIZE, WARM_UP = 128, 2


def ours(work: Path, steps: int) -> float:
    """The real trainer, timed by its own metrics. One more step follows, so the last timed one still decodes ahead."""
    settings = {"train.steps": WARM_UP + steps + 1, "train.log_every": 1, "feed.held_out": 0}
    with TemporaryDirectory(dir=work) as model:
        ttn_fast.train_model(work / "targets", model, recipe="paper", settings=settings, device="cpu")
        records = map(json.loads, Path(model, "metrics.jsonl").read_text().splitlines()[WARM_UP:-1])
        return statistics.harmonic_mean(record["images_per_second"] for record in records)


def stock(work: Path, steps: int, workers: int) -> float:
    from stock import stock_caffenet
    from torchvision import datasets
    from torchvision.transforms import v2

    targets = torch.from_numpy(np.load(work / "image_targets.npy"))
    centre = v2.Normalize(MEAN_BGR[::-1], (1, 1, 1))
    transform = v2.Compose(
        [v2.PILToTensor(), v2.RandomCrop(227), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32), centre]
    )
    images = datasets.ImageFolder(work / "jpegs", transform)
    images.samples = [(path, targets[int(Path(path).stem)]) for path, _ in images.samples]
    sampler = torch.utils.data.RandomSampler(images, num_samples=BATCH_SIZE * (WARM_UP + steps + 2 * workers))
    context = "fork" if workers else None
    batches = iter(
        torch.utils.data.DataLoader(
            images, BATCH_SIZE, sampler=sampler, num_workers=workers, multiprocessing_context=context
        )
    )
    network = stock_caffenet(targets.shape[1])
    optimiser = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9, weight_decay=5e-4)
    finished = []
    for _ in range(WARM_UP + steps):
        pixels, topics = next(batches)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(network(pixels), topics, reduction="sum")
        optimiser.zero_grad()
        (loss / BATCH_SIZE).backward()
        optimiser.step()
        finished.append(time.perf_counter())
    return steps * BATCH_SIZE / (finished[-1] - finished[WARM_UP - 1])


def prepare(source: Path, work: Path) -> None:
    ttn_fast.ingest(source, work / "corpus")
    ttn_fast.fit_topics(work / "corpus", work / "targets")
    targets = Targets(work / "targets")
    np.save(work / "image_targets.npy", targets.of_images(np.arange(len(targets.corpus))))
    (work / "jpegs/all").mkdir(parents=True)
    for image in range(len(targets.corpus)):
        (work / f"jpegs/all/{image}.jpg").write_bytes(targets.corpus.jpeg(image))


def with_peak_memory(job: Callable[[], float | None]) -> tuple[float | None, float]:
    result, peak = job(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def in_new_process(job: Callable[[], float | None]) -> tuple[float | None, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(with_peak_memory, job).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="any SOURCE that `ttn ingest` reads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a round")
    parser.add_argument("--out", type=Path, help="write the result here too")
    arguments = parser.parse_args()

    workers = min(torch.get_num_threads(), 4)
    contenders = {"ttn-fast": ours} | {
        f"stock, {count} workers": partial(stock, workers=count) for count in (0, workers)
    }
    rounds: dict[str, list] = {name: [] for name in contenders}
    with TemporaryDirectory() as work:
        in_new_process(partial(prepare, arguments.source, Path(work)))
        for _ in range(arguments.rounds):
            for name, contender in contenders.items():
                rounds[name].append(in_new_process(partial(contender, Path(work), arguments.steps)))
                print(f"{name}: {rounds[name][-1][0]:.1f} images/s", file=sys.stderr)

    results = {
        name: {
            "images_per_second": round(statistics.median(speed for speed, _ in measured), 1),
            "rounds": [round(speed, 1) for speed, _ in measured],
            "peak_memory_gb": round(max(peak for _, peak in measured), 2),
        }
        for name, measured in rounds.items()
    }
    our_speed, *stock_speeds = (result["images_per_second"] for result in results.values())
    cpu = torch.device("cpu")
    record = {
        "ratio": round(our_speed / max(stock_speeds), 2),
        "results": results,
        "hardware": describe_device(cpu),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "precision": choose_precision("auto", cpu)[0],
        "source": "/".join(arguments.source.parts[-2:]),
        "steps": arguments.steps,
        "versions": {name: metadata.version(name) for name in ("torch", "torchvision", "numba", "pillow")},
    }
    print(text := json.dumps(record, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
