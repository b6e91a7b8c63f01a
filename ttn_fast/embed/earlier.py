"""The index that is in `--out` already: what of it still holds, and what may leave it."""

import functools
import os
from dataclasses import replace
from pathlib import Path

from ttn_fast.artefact import Artefact
from ttn_fast.embed.catalogue import Catalogue
from ttn_fast.output import Output, Plan
from ttn_fast.progress import say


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
        say(f"{leaving:,} rows leave the index, as their files have changed or are no longer among the inputs.")


def _was_deleted(file: Path) -> bool:
    return file.parent.is_dir() and not file.exists()


def _unplugged(folder: Path, origin: str) -> Path | None:
    """A drive leaves an empty mount point behind, or takes away a folder that a link or a list led to."""
    nearest = next(above for above in (folder, *folder.parents) if above.is_dir())
    if not any(nearest.iterdir()):
        return nearest
    return folder if nearest != folder and not folder.is_relative_to(origin) else None
