"""Write the table of docs/settings.md from the settings' own definitions. A test checks that it is current."""

import dataclasses
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from ttn_fast.config import describe
from ttn_fast.config.recipes import PAPER, RECIPES
from ttn_fast.config.settings import DetectSettings

PAGE = Path(__file__).parents[1] / "docs/settings.md"
MARK = "<!-- From here on, written by scripts/settings_reference.py. -->\n"


def table() -> str:
    lines = [["setting", "in `paper`", "where others differ", "takes", "meaning"], ["---"] * 5, *rows().values()]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rows() -> dict[str, list[str]]:
    found = {}
    for section in [*PAPER.sections().values(), DetectSettings()]:
        for field, (name, value) in zip(dataclasses.fields(section), section.by_name().items(), strict=True):
            found[name] = [f"`{name}`", _shown(value), _others(name, value), _takes(field), field.metadata["doc"]]
    return found


def _others(name: str, usual: Any) -> str:
    recipes = defaultdict(list)
    for recipe in RECIPES.values():
        for section in recipe.sections().values():
            if (value := section.by_name().get(name, usual)) != usual:
                recipes[_shown(value)].append(f"`{recipe.name}`")
    return "; ".join(f"{value} in {' and '.join(names)}" for value, names in recipes.items())


def _takes(field: dataclasses.Field) -> str:
    least, most = field.metadata["least"], field.metadata["most"]
    return describe(field.type) + ("" if least is None else f", from {least:,}") + (f" to {most:,}" if most else "")


def _shown(value: Any) -> str:
    return json.dumps(value).strip('"')


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + table(), encoding="utf-8")
