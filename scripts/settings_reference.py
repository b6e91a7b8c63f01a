"""Write the table of docs/settings.md from the settings' own definitions. A test checks that it is current."""

import dataclasses
import json
from pathlib import Path

from ttn_fast.config import describe
from ttn_fast.recipes import RECIPES

PAGE = Path(__file__).parents[1] / "docs/settings.md"
MARK = "<!-- From here on, written by scripts/settings_reference.py. -->\n"


def table() -> str:
    values = [
        {name: value for section in recipe.sections().values() for name, value in section.by_name().items()}
        for recipe in RECIPES.values()
    ]
    rows = [["setting", *(f"`{name}`" for name in RECIPES), "takes", "meaning"], ["---"] * (len(RECIPES) + 3)]
    for section in RECIPES["paper"].sections().values():
        for field in dataclasses.fields(section):
            name = f"{section.section}.{field.name}"
            shown = (json.dumps(of_recipe[name]).strip('"') for of_recipe in values)
            rows.append([f"`{name}`", *shown, describe(field.type), field.metadata["doc"]])
    return "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + table(), encoding="utf-8")
