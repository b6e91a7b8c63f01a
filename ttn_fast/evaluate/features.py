"""A set's pictures → frozen features, extracted once and kept as `.npy` files."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from ttn_fast.evaluate.cache import cache_folder, is_cached, keep
from ttn_fast.evaluate.datasets import refuse_unreadable
from ttn_fast.evaluate.pictures import Pictures
from ttn_fast.index.encoder import BATCH_SIZE, Encoder
from ttn_fast.models.bundle import load_network
from ttn_fast.models.start import untrained_like
from ttn_fast.storage.artefact import FORMAT, Artefact, digest
from ttn_fast.utils.devices import choose_device, choose_precision, restoring_torch_settings, tune_process
from ttn_fast.utils.files import PathLike, naming_full_disk
from ttn_fast.utils.log import Progress, logger


def extract(
    model: Artefact, pictures: Pictures, layers: Sequence[str], untrained: bool, device: str, cache: PathLike | None
) -> dict[str, np.ndarray]:
    """Each layer's float32 `[pictures, d]`, memory-mapped. Those that are not in the cache come from one pass."""
    on, folder = choose_device(device), cache_folder(cache)
    key = digest([FORMAT, model.fingerprint, untrained, choose_precision("auto", on)[0], pictures.fingerprint])
    files = {layer: folder / f"features-{key}-{layer}.npy" for layer in layers}
    if missing := [layer for layer, file in files.items() if not is_cached(file)]:
        encoder = _encoder(model, untrained, on)
        logger.info(f"Embedding {len(pictures):,} pictures{' untrained' * untrained} {encoder.description}.")
        # A scratch folder of its own, as runs may share a cache.
        with (
            restoring_torch_settings(),
            naming_full_disk(folder),
            TemporaryDirectory(prefix=".partial-", dir=folder) as scratch,
        ):
            tune_process(on)
            written = {layer: Path(scratch, layer) for layer in missing}
            _write(encoder, pictures, written)
            for layer, file in written.items():
                keep(file, files[layer])
    return {layer: np.load(file, mmap_mode="r") for layer, file in files.items()}


def _encoder(model: Artefact, untrained: bool, device: torch.device) -> Encoder:
    network = load_network(model)
    return Encoder(untrained_like(network) if untrained else network, device, "auto")


def _write(encoder: Encoder, pictures: Pictures, files: dict[str, Path]) -> None:
    """Goes on past an unreadable picture, so that one message names them all."""
    unreadable: list[str] = []
    batches = encoder.encode_layers(
        pictures.entries, list(files), lambda entry, why: unreadable.append(f"{entry.row['name']}: {why}"), BATCH_SIZE
    )
    with Progress("features", len(pictures)) as progress:
        for entries, features in batches:
            for layer, rows in features.items():
                with files[layer].open("ab") as file:
                    if not file.tell():
                        header = {"descr": "<f4", "fortran_order": False, "shape": (len(pictures), rows.shape[1])}
                        np.lib.format.write_array_header_1_0(file, header)
                    file.write(rows.astype("<f4").tobytes())
            progress.advance(len(entries))
    refuse_unreadable(unreadable, len(pictures))
