"""Every table of the paper whose data set is given, from models trained on CORPUS. The same command resumes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from figure7 import figure7
from study import Study, check_voc, conditions, is_pretrained, script
from table1 import table1

from ttn_fast.config import parse_assignment
from ttn_fast.config.recipes import SIX_LAYER
from ttn_fast.evaluate.datasets import Stl10, Sun397, Voc, Wikipedia
from ttn_fast.evaluate.result import table
from ttn_fast.utils.log import logger

_TABLES = {  # name → the option that gives its data, and its task; the quickest first
    "table8": ("wikipedia", "wikipedia"),
    "tables2and3": ("voc", "voc-svm"),
    "table4": ("sun397", "sun397"),
    "table5": ("voc", "voc-finetune"),
    "table6-svm": ("stl10", "stl10"),
    "table6-finetuned": ("stl10", "stl10-finetune"),
    "table7": ("voc", "voc-detect"),
}
_SIX_LAYERS = {f"model.{key}": getattr(SIX_LAYER.model, key) for key in ("backbone", "image_size", "crop_size")}
_READERS = {
    "voc": check_voc,
    "sun397": lambda folder: list(map(Sun397(folder).partition, (1, 2, 3))),
    "stl10": Stl10,
    "wikipedia": Wikipedia,
}


def all_tables(
    study: Study, skip: tuple[str, ...], proposals: str | None, tuning: tuple[str, ...], **data: Path | None
) -> None:
    sets = {name: folder for name, folder in data.items() if folder}
    if not sets:
        raise click.UsageError(f"Give at least one of {', '.join(f'--{name}' for name in data)}.")
    for name, folder in sets.items():
        _READERS[name](folder)  # a wrong layout fails now, not after days
    if "voc" in sets and not {"table5", "table7"} <= set(skip):
        Voc(sets["voc"]).split("trainval")
    if "voc" in sets and "table7" not in skip:
        Voc(sets["voc"]).annotations()
        from ttn_fast.evaluate.detection.scenes import find_mat_files  # refused without the `detect` extra

        if proposals:
            find_mat_files(proposals)
    changed = dict(map(parse_assignment, tuning))
    tuned = {"settings": {name: value for name, value in changed.items() if not name.startswith("detect.")}}
    options: dict[str, dict[str, Any]] = {
        "voc-finetune": tuned | {"seed": study.seed},
        "stl10-finetune": tuned | {"seed": study.seed},
        "voc-detect": {"settings": changed, "proposals": proposals, "seed": study.seed},
    }
    six_layers = replace(study, out=study.out / "six-layer", settings=study.settings | _SIX_LAYERS)

    done = []
    for name, (needs, task) in _TABLES.items():
        if needs in sets and name not in skip:
            model = (six_layers if needs == "stl10" else study).model()
            if task == "voc-detect" and is_pretrained(model):
                continue
            untrained = not is_pretrained(model)
            result = study.evaluate(task, model, sets[needs], untrained=untrained, **options.get(task, {}))
            trained = conditions(model, result)
            shortened = "; ".join(filter(None, [trained["shortened"], result["shortened"]])) or None
            result |= {"training": trained["training"], "shortened": shortened}
            study.save(name, result, table(result))
            done.append(name)
    for comparison in (table1, figure7):
        if "voc" in sets and comparison.__name__ not in skip:
            comparison(study, sets["voc"])
            done.append(comparison.__name__)
    if left := [name for name in (*_TABLES, "table1", "figure7") if name not in done]:
        logger.info(f"Not run, as skipped, not for this backbone or without data: {', '.join(left)}.")


main = script(
    *(click.option(f"--{name}", type=Path, metavar="FOLDER") for name in _READERS),
    click.option("--proposals", metavar="FOLDER", help="As for `ttn eval voc-detect`."),
    click.option("--set-tuning", "tuning", metavar="SECTION.KEY=VALUE", multiple=True, help="For Tables 5, 6 and 7."),
    click.option("--skip", type=click.Choice([*_TABLES, "table1", "figure7"]), multiple=True, help="Repeatable."),
)(all_tables)

if __name__ == "__main__":
    main()
