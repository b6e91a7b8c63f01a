"""`ttn embed`: embed the inputs that the previous index lacks, and merge them with those that it has."""

import functools
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.index.catalogue import Catalogue, open_catalogue
from ttn_fast.index.chunks import IndexSettings, Options, done_parts, drop_damaged_parts, embed_units
from ttn_fast.index.format import INPUTS, SKIP_LOG
from ttn_fast.index.inputs import Inputs
from ttn_fast.index.merge import assemble_images, embed_articles
from ttn_fast.storage.artefact import Artefact, digest
from ttn_fast.storage.job import EVERYTHING, Share, Workshop, own_share
from ttn_fast.storage.output import Output, Plan, open_output
from ttn_fast.text.text_model import TextModel, has_text
from ttn_fast.utils.files import PathLike, as_paths
from ttn_fast.utils.log import logger


def build_index(
    model: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    layer: str | Iterable[str] = "prob",
    float16: bool = False,
    fps: float = 1.0,
    batch_size: int = 64,
    device: str = "auto",
    precision: str = "auto",
    loader: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Bring an INDEX up to date with pictures, videos, tars, folders, lists of files and corpora.

    What cannot be read is skipped and listed. While other processes' shares are to come, the result says `unfinished`.
    """
    layers = list(dict.fromkeys(layer.split(",") if isinstance(layer, str) else ",".join(layer).split(",")))
    options = Options(layers, "float16" if float16 else "float32", precision, float(fps), batch_size, device, loader)
    return update_index(Artefact.open(model, "model"), as_paths(inputs), Path(out), options, overwrite, own_share())


def update_index(
    model: Artefact, paths: Sequence[Path], out: Path, options: Options, overwrite: bool, share: Share = EVERYTHING
) -> dict[str, Any]:
    inputs = Inputs(paths, out, options.fps)
    with (
        open_output(out, "index", overwrite, [model.path, *paths], shared=share.of > 1) as output,
        Workshop(output, share, "embed", done_parts) as shop,
        open_catalogue(shop.scratch) as catalogue,
    ):
        with output.beside_others():
            listed = {"model": model.fingerprint, "input": catalogue.want(inputs.units()), "corpora": _corpora(inputs)}
        if catalogue.repeats:
            logger.info(f"{catalogue.repeats:,} files are named more than once, and count once.")
        plan = Plan(options.settings, listed, {"model": model.path})
        earlier = reusable_index(output, plan)
        is_same = earlier and not plan.differences(Plan.of(earlier))
        retries = earlier and earlier.summary["skipped"] and overwrite and share.of == 1
        if is_same and not retries and (finished := output.up_to_date(plan)):
            shop.clear(plan_of_a_picture(plan))  # a kill may have come between the manifest and the clearing up
            return finished.summary | {"other_files": inputs.other_files}

        if earlier:
            with output.beside_others():
                catalogue.add([earlier.path])
            check_what_leaves(catalogue, output)
        if retries:
            catalogue.retry_skipped()
        parts = shop.begin(plan_of_a_picture(plan))

        def embed(share: Share) -> None:
            to_do = partial(catalogue.to_do, share, in_index=bool(earlier))
            embed_units(model, to_do, inputs.corpora, options, parts, shop.scratch)

        drop_damaged_parts(parts, INPUTS)  # all that is read of them now; the last process checks the rest
        with output.beside_others():
            catalogue.add(done_parts(parts))
            embed(share)
        if not shop.has_company():
            catalogue.forget(drop_damaged_parts(parts, INPUTS))
            catalogue.add(done_parts(parts))
        if shop.has_company() or not all(done for _, done in catalogue):
            return {"rows": 0, "dimensions": 0, "skipped": 0, "unfinished": True}
        if damaged := drop_damaged_parts(parts):
            catalogue.forget(damaged)
            embed(EVERYTHING)
            catalogue.add(done_parts(parts))

        (staging := shop.scratch / "index").mkdir()
        summary = assemble_images(catalogue, earlier, options.layers, staging)
        if not summary["rows"]:
            shop.clear(plan_of_a_picture(plan))
            raise InputError(
                f"No usable image in {', '.join(map(str, paths))}: {_why_none(staging, summary)}. "
                "Give pictures, videos, tars, folders, a .txt list of files or a corpus."
            )
        summary |= {"layer": options.layers[0], "dimensions": summary["layers"][options.layers[0]]} | model.provenance
        summary["articles"] = _articles(model, inputs, earlier, staging)
        output.publish(plan, summary, sorted(staging.iterdir()))
        shop.clear(plan_of_a_picture(plan))
        return summary | {"other_files": inputs.other_files}


def is_plain_index_of(corpus: Path, index: Artefact) -> bool:
    """Whether it holds that corpus alone, embedded with the default options."""
    inputs = Inputs([corpus], index.path, 0)
    return (
        IndexSettings.stored(index.settings).by_name() == Options().settings
        and index.inputs["corpora"]["fingerprint"] == _corpora(inputs)
        and index.summary["rows"] == sum(map(len, inputs.corpora.values()))
    )


def _corpora(inputs: Inputs) -> str:
    return digest([corpus.artefact.fingerprint for corpus in inputs.corpora.values()])


def _why_none(staging: Path, summary: dict[str, Any]) -> str:
    with (staging / SKIP_LOG).open() as log:
        first = json.loads(log.readline() or "null")
    if not first:
        return "it holds no picture or video"
    return f"{summary['skipped']:,} cannot be read, such as {first['name']}: {first['detail'].rstrip('.')}"


def _articles(model: Artefact, inputs: Inputs, earlier: Artefact | None, staging: Path) -> int:
    if earlier and earlier.inputs["corpora"]["fingerprint"] == _corpora(inputs):
        for name in earlier.files:
            if name.startswith("articles"):
                shutil.copyfile(earlier.file(name), staging / name)
        return earlier.summary["articles"]
    corpora = list({corpus.artefact.fingerprint: corpus for corpus in inputs.corpora.values()}.values())
    return embed_articles(TextModel.of(model), corpora, staging) if corpora and has_text(model) else 0


def plan_of_a_picture(plan: Plan) -> Plan:
    """What decides one picture's vectors. While that stays, they are never computed again."""
    settings = {name: value for name, value in plan.settings.items() if name != "fps"}
    return Plan(settings, {"model": plan.inputs.get("model", "")})


def reusable_index(output: Output, plan: Plan) -> Artefact | None:
    """The index that is there, if its vectors still hold. New inputs update it; any other change needs `overwrite`."""
    if (earlier := output.previous) is None:
        return None
    was = Plan.of(earlier)
    problems = replace(plan, inputs=was.inputs | {"model": plan.inputs["model"]}).differences(was)
    copies_rows = output.overwrite or plan.differences(was)
    if damage := earlier.damage("whole" if copies_rows else "quick"):
        problems.append(damage)
    if problems:
        output.refuse_unless_overwriting(problems)
    return None if damage or plan_of_a_picture(plan).differences(plan_of_a_picture(was)) else earlier


def check_what_leaves(catalogue: Catalogue, output: Output) -> None:
    """Files come and go, but an INPUT that is left out, or a folder that looks unplugged, may be a mistake."""
    leaving, unplugged = 0, functools.cache(_unplugged)
    for path, origin, rows, has_others in catalogue.unwanted():
        leaving += rows
        file = Path(path)
        if rows and not has_others and not (path == origin and file.is_absolute() and _was_deleted(file)):
            where = os.path.normpath(output.path.resolve() / origin)
            output.refuse_unless_overwriting([f"it would lose the rows of {where}, which is not named now or is empty"])
        if rows and file.is_absolute() and (folder := unplugged(file.resolve().parent, origin)):
            cause = "which is empty or gone, as an unplugged drive would be"
            output.refuse_unless_overwriting([f"it would lose the rows of {folder}, {cause}"])
    if leaving:
        logger.info(f"{leaving:,} rows leave the index, as their files have changed or are no longer among the inputs.")


def _was_deleted(file: Path) -> bool:
    return file.parent.is_dir() and not file.exists()


def _unplugged(folder: Path, origin: str) -> Path | None:
    """A drive leaves an empty mount point behind, or takes away a folder that a link or a list led to."""
    nearest = next(above for above in (folder, *folder.parents) if above.is_dir())
    if not any(nearest.iterdir()):
        return nearest
    return folder if nearest != folder and not folder.is_relative_to(origin) else None
