"""`ttn report`."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ttn_fast.apps.report import html, logs, neighbours, topics, units
from ttn_fast.apps.report.run import NotApplicable, Run
from ttn_fast.apps.report.sample import Sample, draw_sample
from ttn_fast.config import checked_seed
from ttn_fast.errors import InputError
from ttn_fast.index.model import new_encoder
from ttn_fast.models.bundle import load_network
from ttn_fast.utils.files import REPORT, PathLike, atomic

_MOST_PICTURES, _MOST_TEXTS = 20_000, 50


def write_report(
    folder: PathLike,
    out: PathLike | None = None,
    *,
    texts: str | Iterable[str] = (),
    sample: int = 2000,
    device: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Draw the figures of what `ttn run` wrote, of a MODEL or of an INDEX, in one HTML file."""
    queries = [texts] if isinstance(texts, str) else list(texts)
    _check(sample, queries)
    seed = checked_seed(seed)
    run, path = Run(Path(folder)), Path(folder, REPORT) if out is None else Path(out)
    neighbours.check_texts(run, queries)
    _check_replaceable(path, overwrite)

    network = load_network(run.model)
    figures = {
        "curves": _or_why_not(logs.curves, run),
        "drops": _or_why_not(logs.drops, run),
        "filters": _or_why_not(units.filters, run, network),
    }
    encoder = new_encoder(run.model, device, "auto", network)
    drawn = _or_why_not(draw_sample, run, encoder, sample, seed)
    of_the_sample: dict[str, Callable[[Run, Sample], Any]] = {
        "topics": partial(topics.topics, seed=seed),
        "by_text": partial(neighbours.by_text, texts=queries),
        "by_layer": neighbours.by_layer,
        "units": partial(units.units, encoder=encoder),
    }
    for name, figure in of_the_sample.items():
        figures[name] = _or_why_not(figure, run, drawn) if isinstance(drawn, Sample) else drawn

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as temporary:
        temporary.write_text(html.render(run=run, sample=drawn, **figures), encoding="utf-8")
    return {
        "report": str(path),
        "bytes": path.stat().st_size,
        "images": drawn.total if isinstance(drawn, Sample) else 0,
        "sample": len(drawn.pictures) if isinstance(drawn, Sample) else 0,
        "pretrained": run.pretrained,
        "not_shown": {name: str(why) for name, why in figures.items() if isinstance(why, NotApplicable)},
    }


def _check(sample: int, texts: list[str]) -> None:
    if not 1 <= sample <= _MOST_PICTURES:
        raise InputError(f"--sample must be from 1 to {_MOST_PICTURES:,}, not {sample}.")
    if len(texts) > _MOST_TEXTS:
        raise InputError(f"A report takes up to {_MOST_TEXTS} texts, not {len(texts):,}.")


def _check_replaceable(path: Path, overwrite: bool) -> None:
    """An earlier report is replaced without asking, since the run can give it again."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. Give --out a name such as {path / REPORT}.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if html.SIGNATURE.encode() not in file.read(512):
                raise InputError(f"{path} is not a report. Choose another --out, or add --overwrite.")


def _or_why_not(figure: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return figure(*arguments)
    except NotApplicable as why:
        return why
