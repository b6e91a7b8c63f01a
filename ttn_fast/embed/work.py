"""One process's work: its units, through the network, into parts."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from ttn_fast.artefact import Artefact
from ttn_fast.corpus.store import Corpus
from ttn_fast.embed.contents import entries
from ttn_fast.embed.model import new_encoder
from ttn_fast.embed.options import Options
from ttn_fast.embed.parts import PartWriter
from ttn_fast.embed.units import Unit
from ttn_fast.embed.video import require_ffmpeg
from ttn_fast.progress import Progress, say
from ttn_fast.threads import local_process_count, thread_count


def embed_units(
    model: Artefact,
    to_do: Callable[[], Iterator[Unit]],
    corpora: Mapping[str, Corpus],
    options: Options,
    parts: Path,
    scratch: Path,
) -> None:
    """`to_do` is called twice, first to count. With nothing to do, torch is not loaded."""
    counts = Counter[str]()
    for unit in to_do():
        if unit.kind == "video" and not counts["video"]:
            require_ffmpeg(Path(unit.name))
        counts["picture" if unit.kind == "corpus" else unit.kind] += unit.size
    if not counts:
        return
    encoder = new_encoder(model, options.device, options.precision, loader=options.loader)
    what = ", ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in counts.items())
    say(f"Embedding {what} {encoder.description}.")
    with _tuned(options.device), Progress("embed", counts.total()) as progress:
        writer = PartWriter(parts, scratch, options.layers, options.dtype, progress)
        read = partial(entries, corpora=corpora, fps=options.fps, scratch=scratch)
        with closing(writer.follow(to_do(), read)) as stream:
            writer.write(encoder.encode_layers(stream, options.layers, writer.skip, options.batch_size, pad=True))


@contextmanager
def _tuned(device: str) -> Iterator[None]:
    import torch

    from ttn_fast.devices import choose_device, restoring_torch_settings, tune_process

    with restoring_torch_settings():
        tune_process(choose_device(device))
        if local_process_count() > 1:  # torchrun leaves each process one thread
            torch.set_num_threads(thread_count())
        yield
