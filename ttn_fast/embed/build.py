"""`ttn embed`: the units that no earlier run has embedded go into parts, and the last process assembles the INDEX."""

import json
import shutil
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.artefact import Artefact, digest
from ttn_fast.corpus.shares import EVERYTHING, Share, own_share
from ttn_fast.corpus.workshop import Workshop
from ttn_fast.embed.assembly import assemble_images, embed_articles
from ttn_fast.embed.catalogue import open_catalogue
from ttn_fast.embed.earlier import check_what_leaves, plan_of_a_picture, reusable_index
from ttn_fast.embed.index import INPUTS, SKIP_LOG
from ttn_fast.embed.options import IndexSettings, Options
from ttn_fast.embed.parts import done_parts, drop_damaged_parts
from ttn_fast.embed.units import Inputs
from ttn_fast.embed.work import embed_units
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike, as_paths
from ttn_fast.output import Plan, open_output
from ttn_fast.progress import say
from ttn_fast.topics.text_model import TextModel, has_text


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
            say(f"{catalogue.repeats:,} files are named more than once, and count once.")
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
