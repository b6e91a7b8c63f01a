"""JPEG files a second, to the `paper` network's fc7 on disk: `ttn embed` against stock PyTorch behind a DataLoader.

The files are those that the corpus of TARGETS was made from. Each side embeds one batch to warm up, and is then timed
from the list of files to its saved result, loading its weights included. Stock PyTorch is fp32 on a CPU. Tuned, as it
always is on a GPU, it is channels-last, with autocast and weights in the precision that we compute in.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import race
import torch
from stock import flop_per_image, stock_caffenet

import ttn_fast
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.text.targets import Targets
from ttn_fast.utils.devices import DTYPES, choose_precision, tune_process
from ttn_fast.utils.parallel import thread_count

_BATCH = 64
_ON_A_CPU, _ON_A_GPU = 1024, 50_000  # files, if the corpus has as many
_CPU_PEERS, _GPU_PEERS = {"stock PyTorch": False, "tuned PyTorch": True}, {"tuned PyTorch": True}


def ours(work: Path, device: torch.device, files: list[str], out: Path) -> None:
    (listed := out / "files.txt").write_text("\n".join(files), encoding="utf-8")
    index = ttn_fast.build_index(work / "model", listed, out / "index", layer="fc7", device=str(device))
    assert index["rows"] == len(files)


@torch.inference_mode()
def stock(work: Path, device: torch.device, files: list[str], out: Path, tuned: bool, our_allocator: bool) -> None:
    from torchvision.datasets.folder import default_loader
    from torchvision.transforms import v2

    if our_allocator:
        tune_process(device)
    torch.backends.cudnn.benchmark = on_gpu = device.type == "cuda"
    prepare = v2.Compose([default_loader, v2.Resize((256, 256)), v2.CenterCrop(227), v2.PILToTensor()])
    batches = torch.utils.data.DataLoader(
        files,
        _BATCH,
        collate_fn=lambda paths: torch.stack([prepare(path) for path in paths]),
        num_workers=thread_count() if on_gpu else min(thread_count(), 4),
        pin_memory=on_gpu,
        multiprocessing_context="fork",
    )
    with torch.device("meta"):
        network = _up_to_fc7()
    network.load_state_dict(torch.load(work / "stock.pt"), assign=True)
    layout = torch.channels_last if tuned else torch.contiguous_format
    dtype = DTYPES[choose_precision("auto", device)[0]] if tuned else torch.float32
    network = network.to(device, dtype, memory_format=layout).eval()
    mean = torch.tensor(MEAN_BGR[::-1], dtype=dtype, device=device).view(3, 1, 1)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        rows = [network(pixels.to(device, non_blocking=True, memory_format=layout) - mean) for pixels in batches]
    np.save(out / "fc7.npy", torch.cat(rows).float().cpu().numpy())


def speed(embed: Callable[[list[str], Path], None], files: list[str]) -> race.Measures:
    for some in (files[:_BATCH], files):
        with TemporaryDirectory() as out:
            started = time.perf_counter()
            embed(some, Path(out))
            seconds = time.perf_counter() - started
    return {"speed": len(files) / seconds}


def compare(targets: Path, device: torch.device, rounds: int) -> dict[str, Any]:
    paths = dict.fromkeys(row["path"] for row in Targets(targets).corpus.images() if row["path"])
    if not (files := list(itertools.islice(paths, _ON_A_GPU if device.type == "cuda" else _ON_A_CPU))):
        raise SystemExit(f"The corpus of {targets} was not made from picture files, which this race reads.")
    with TemporaryDirectory() as folder:
        work, one_step = Path(folder), {"train.steps": 1, "train.batch_size": 8, "feed.held_out": 0}
        race.apart(ttn_fast.train_model, targets, work / "model", recipe="paper", settings=one_step, device="cpu")()
        torch.save(_up_to_fc7().state_dict(), work / "stock.pt")
        sides = {race.OURS: partial(ours, work, device)}
        for name, tuned in _CPU_PEERS.items() if device.type == "cpu" else _GPU_PEERS.items():
            peer = partial(stock, work, device, tuned=tuned)
            sides[name] = partial(peer, our_allocator=False)
            if device.type == "cpu":
                sides[f"{name}, our allocator settings"] = partial(peer, our_allocator=True)
        result = race.race({name: race.apart(speed, side, files) for name, side in sides.items()}, rounds, "images")
    flop = {f"{choose_precision('auto', device)[0]} FLOP": flop_per_image(_up_to_fc7(), trains=False)}
    return result | {"work": flop, "images": len(files)}


def _up_to_fc7() -> torch.nn.Sequential:
    return stock_caffenet()[:-2]
