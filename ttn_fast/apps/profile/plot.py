"""A profile as a picture."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ttn_fast.apps.profile import table

_BLUE, _ORANGE, _GREEN, _PALE_ORANGE = "#0072b2", "#d55e00", "#009e73", "#f0b98d"


def draw(profile: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    speeds, layers = figure.subplots(1, 2)
    figure.suptitle(next(table.lines(profile)), fontweight="bold")
    figure.supxlabel("\n".join(textwrap.fill(line, 150) for line in table.verdict(profile)), fontsize=10)

    steps = [trial for trial in profile["step_trials"] if "images_per_second" in trial]
    groups = {
        ("loader alone", _BLUE): profile["loaders"],
        ("step alone", _ORANGE): {table.step_name(trial): trial["images_per_second"] for trial in steps},
        ("together", _GREEN): {table.run_name(run): run["images_per_second"] for run in table.runs(profile)},
    }
    for (label, colour), values in groups.items():
        speeds.scatter(list(values.values()), list(values), color=colour, s=60, label=label, zorder=2)
        for name, value in values.items():
            speeds.annotate(f"{value:,.0f}", (value, name), (8, -3), textcoords="offset points", fontsize=9)
    speeds.set(xscale="log", xlabel="images per second (log scale)")
    speeds.margins(0.15, 0.08)
    speeds.grid(axis="y", alpha=0.3)

    names, forward, backward = (
        [row[key] for row in profile["layers"]] for key in ("name", "forward_ms", "backward_ms")
    )
    layers.barh(names, forward, color=_PALE_ORANGE, label="forward")
    layers.barh(names, backward, left=forward, color=_ORANGE, label="backward and update")
    layers.set(xlabel="milliseconds in a step")
    for axes in (speeds, layers):
        axes.invert_yaxis()
        axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
