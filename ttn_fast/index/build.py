"""`ttn embed`: embed the inputs that the previous index lacks, and merge them with those that it has."""

import itertools
import json
import shutil
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.config.settings import JOINT
from ttn_fast.index.catalogue import Catalogue
from ttn_fast.index.chunks import is_damaged
from ttn_fast.index.format import INPUTS, SKIP_LOG, Vectors
from ttn_fast.index.inputs import Inputs
from ttn_fast.index.leaving import check_leaving_rows
from ttn_fast.index.merge import Merge
from ttn_fast.index.options import IndexSettings, Options, require_faiss
from ttn_fast.index.texts import index_texts
from ttn_fast.index.video import require_ffmpeg
from ttn_fast.models import published
from ttn_fast.sources.pictures import extra_advice, is_readable_now
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.job import UNSHARDED, DamagedChunks, Job, Merged, NothingUsable, Shard
from ttn_fast.storage.output import Output, Plan
from ttn_fast.utils.files import PathLike, as_paths
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import map_ahead


def build_index(
    model: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    layer: str | Iterable[str] | None = None,
    float16: bool = False,
    fps: float = 1.0,
    exclude: str | Iterable[str] = (),
    approximate: bool | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    loader: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Create or update an INDEX, embedding only what it lacks. Under torchrun or in a SLURM array, do one shard.

    Args:
        model: A MODEL or a published backbone, by its folder or its name on Hugging Face. See `load`.
        inputs: Pictures, videos, tars, folders, lists of files and corpora. What cannot be read is skipped and listed.
        out: The INDEX folder.
        layer: One or several of `pool5`, `fc6`, `fc7`, `prob` and `joint`. By default, those that a text can search.
        float16: Store the vectors at half the size.
        fps: Frames taken from each second of a video. 0 passes over videos.
        exclude: Patterns of files and folders to pass over, as in a `.gitignore`.
        approximate: Add what makes a search of millions of rows fast but not exact. By default, as the index has it.
        batch_size, device, precision, loader: How the network runs, and what decodes its JPEGs. See `load`.
        overwrite: Replace an index of another model or other options, and try the skipped files again.

    Returns:
        The counts of `rows`, `dimensions` and `skipped`, those of `other_files` and of what was `passed_over`, and
        `unfinished` while other ranks have yet to finish.

    Example:
        >>> ttn_fast.build_index("work/model", ["photos", "trip.mp4"], "index")["rows"]
    """
    opened = published.open_model(model)
    asked = published.default_layers(opened) if layer is None else [layer] if isinstance(layer, str) else layer
    layers = [published.require_layer(opened, name) for name in dict.fromkeys(",".join(asked).split(","))]
    dtype = "float16" if float16 else "float32"
    options = Options(layers, dtype, precision, float(fps), batch_size, device, loader, approximate)
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    return update_index(opened, as_paths(inputs), Path(out), options, overwrite, Shard.from_environment(), patterns)


def update_index(
    model: Artefact,
    paths: Sequence[Path],
    out: Path,
    options: Options,
    overwrite: bool,
    shard: Shard = UNSHARDED,
    exclude: Sequence[str] = (),
    replaces: Iterable[Path] = (),
) -> dict[str, Any]:
    """The rows of the corpora in `replaces` may leave without `overwrite`."""
    inputs = Inputs(paths, out, options.fps, exclude)
    job = _EmbedJob(model, inputs, options, list(map(inputs.link, replaces)))
    if summary := job.run(out, [model.path, *paths], overwrite, shard):
        for reason, count in summary.get("skipped_by_reason", {}).items():
            if advice := extra_advice(reason):
                logger.warning(f"{count:,} of the pictures are skipped. {advice}, and run this again.")
        return summary | {"other_files": inputs.other_files, "passed_over": dict(inputs.passed_over)}
    return {"rows": 0, "dimensions": 0, "skipped": 0, "unfinished": True}


class _EmbedJob(Job):
    kind, command, chunk_pattern = "index", "embed", "part-*"
    chunks_outlast_inputs = True

    def __init__(self, model: Artefact, inputs: Inputs, options: Options, replaced: Sequence[str]) -> None:
        super().__init__()
        self._model, self._inputs, self._options, self._replaced = model, inputs, options, replaced

    def plan(self) -> tuple[Plan, Plan]:
        listed = self._inputs.list_into(self.scratch / "inputs") | {"corpora": self._inputs.corpora_fingerprint}
        plan = Plan(self._options.settings, {"model": self._model.fingerprint} | listed, published.links(self._model))
        return plan, _vector_plan(plan)

    def up_to_date(self, plan: Plan) -> Artefact | None:
        """An index that is out of date has its inputs catalogued, so that those that are known keep their vectors."""
        self._previous = previous = _reusable_index(self.output, plan)
        was_approximate = bool(self.output.previous and self.output.previous.summary.get("approximate"))
        self._is_approximate = was_approximate if self._options.approximate is None else self._options.approximate
        may_stay = self._is_approximate == was_approximate
        retries_all = self.output.overwrite and self.shard.world_size == 1
        if previous and may_stay and not previous.summary["skipped"] and not plan.differences(Plan.of(previous)):
            return self.output.up_to_date(plan)
        with self.output.unlocked():
            self._catalogue = catalogue = Catalogue(self._inputs.wanted(), self.scratch)
            if previous:
                catalogue.add_previous(
                    previous, self._options.fps, lambda reason: retries_all or is_readable_now(reason)
                )
        if catalogue.repeats:
            logger.info(f"{catalogue.repeats:,} files are named more than once, and count once.")
        if not previous:
            return None
        # The same inputs, perhaps in another order or as format 1 listed them, with none to try again.
        reordered = replace(plan, inputs=plan.inputs | {"input": previous.inputs["input"]["fingerprint"]})
        if may_stay and not reordered.differences(Plan.of(previous)) and catalogue.is_unchanged():
            return self.output.up_to_date(reordered)
        check_leaving_rows(catalogue, self.output, self._inputs.unreadable_folders, self._replaced)
        return None

    def resume(self) -> None:
        if self._is_approximate:
            require_faiss()
        self.discard(self._damaged(INPUTS))  # only that file is read before the merge, which checks the rest

    def compute(self, shard: Shard) -> None:
        self._catalogue.add_chunks(self.folder.glob(self.chunk_pattern))
        wanted, to_do = self._catalogue.wanted, self._catalogue.to_do(shard)
        if len(videos := to_do["video"]):
            require_ffmpeg(Path(wanted.take(videos[:1])["name"][0].as_py()))
        if any(map(len, to_do.values())):
            from ttn_fast.index.embedding import embed_inputs  # only now, as torch takes seconds

            corpora = list(self._inputs.corpora.values())
            embed_inputs(self._model, wanted, to_do, corpora, self._options, self.folder, self.scratch)

    def is_complete(self) -> bool:
        self.resume()
        self._catalogue.add_chunks(self.folder.glob(self.chunk_pattern))
        return not len(self._catalogue.lacking)

    def merge(self) -> Merged:
        if damaged := self._damaged("*"):
            raise DamagedChunks(damaged)
        self._catalogue.add_chunks(self.folder.glob(self.chunk_pattern))
        (staging := self.scratch / "index").mkdir()
        model, layers, previous = self._model, self._options.layers, self._previous
        merge = Merge(self._catalogue, self._inputs, previous, staging)
        with ThreadPoolExecutor(1) as beside:
            inputs = beside.submit(merge.write_inputs)
            merge.write_table()
        skipped = inputs.result()
        if not merge.rows:
            raise NothingUsable(
                f"No usable image in {', '.join(map(str, self._inputs.paths))}: {_why_none(staging, skipped.total())}. "
                "Give pictures, videos, tars, folders, a .txt list of files or a corpus."
            )
        shards = {layer: merge.write_vectors(layer) for layer in layers}
        widths = {layer: Vectors(shards[layer][:1], "images", layer).dimensions for layer in layers}
        summary = {"rows": merge.rows, "layers": widths, "layer": layers[0]}
        summary |= {"dimensions": widths[layers[0]], "skipped": skipped.total()} | model.provenance
        summary |= {"skipped_by_reason": dict(sorted(skipped.items()))}
        summary |= {"published": model.summary["published"]} if published.is_published(model) else {}
        texts, kept = index_texts(model, self._inputs.corpora.values(), staging, previous, self._options.device)
        kept += [file.name for files in shards.values() for file in files if file.parent != staging]
        if self._is_approximate:
            from ttn_fast.index.approximate import write_approximate  # and with it Numba

            kept += write_approximate(model, shards, staging, previous)
            summary["approximate"] = True
        return Merged(summary | texts, sorted(staging.iterdir()), kept)

    def discard(self, chunks: Collection[Path]) -> None:
        for chunk in chunks:
            logger.warning(f"{chunk} is damaged, so its pictures are embedded again.")
            shutil.rmtree(chunk)
        self._catalogue.forget(chunks)

    def _damaged(self, pattern: str) -> list[Path]:
        chunks = list(self.folder.glob(self.chunk_pattern))
        return list(itertools.compress(chunks, map_ahead(partial(is_damaged, pattern=pattern), chunks)))


def is_plain_index_of(corpus: Path, index: Artefact) -> bool:
    """Whether it holds that corpus alone, embedded with the default options."""
    inputs = Inputs([corpus], index.path, 0)
    return (
        IndexSettings.stored(index.settings).by_name()
        in (Options(["prob"]).settings, Options(["prob", JOINT]).settings)
        and index.inputs["corpora"]["fingerprint"] == inputs.corpora_fingerprint
        and index.summary["rows"] == sum(map(len, inputs.corpora.values()))
    )


def _why_none(staging: Path, skipped: int) -> str:
    if not skipped:
        return "it holds no picture or video"
    with (staging / SKIP_LOG).open() as log:
        first = json.loads(log.readline())
    return f"{skipped:,} cannot be read, such as {first['name']}: {first['detail'].rstrip('.')}"


def _vector_plan(plan: Plan) -> Plan:
    """The part of `plan` that decides a picture's vectors. Chunks and rows are reused while it stays the same."""
    settings = {name: value for name, value in plan.settings.items() if name != "fps"}
    return Plan(settings, {"model": plan.inputs.get("model", "")})


def _reusable_index(output: Output, plan: Plan) -> Artefact | None:
    """The index that is there, if its vectors still hold. New inputs update it; any other change needs `overwrite`."""
    if (previous := output.previous) is None:
        return None
    was = Plan.of(previous)
    problems = replace(plan, inputs=was.inputs | {"model": plan.inputs["model"]}).differences(was)
    if damage := previous.damage("whole" if output.overwrite else "quick"):  # the merge checks what it copies
        problems.append(damage)
    if problems:
        output.refuse_unless_overwriting(problems)
    return None if damage or _vector_plan(plan).differences(_vector_plan(was)) else previous
