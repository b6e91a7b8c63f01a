"""Figure 7: a model for each number of topics in CORPUS, judged by fc7 on VOC's val. The same command resumes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from study import TOPICS, Study, check_voc, chosen, conditions, only, script

from ttn_fast.evaluate.result import footnotes, grid
from ttn_fast.utils.files import atomic

_COUNTS = (10, 20, TOPICS, 80, 160)


def figure7(study: Study, voc: Path, counts: Sequence[int] = _COUNTS, only: Sequence[str] = ()) -> None:
    check_voc(voc)
    scores = {}
    for method, count in chosen(only, [("lda", count) for count in sorted(counts)]).values():
        model = study.model(method, count)
        result = study.evaluate("voc-svm", model, voc, layers=["fc7"])
        scores[str(count)] = {"val": result["val_map"]["fc7"], "test": result["map"]["fc7"]}
    if only:
        return
    record = {"task": "figure7", "map": scores} | conditions(model, result)
    record["notes"] += ["The val score is of SVMs fitted on train, each with its best C, so it flatters a little."]
    record["notes"] += [f"The paper's best is at {TOPICS} topics, on ImageCLEF."] if record["official_data"] else []
    study.save("figure7", record, [*grid("topics, fc7 mAP %", ["val", "test"], [*scores.items()]), *footnotes(record)])
    with atomic(study.out / "figure7.png") as file:
        plot(record).savefig(file, format="png", dpi=110)


def plot(record: dict[str, Any]) -> Figure:
    counts, training = list(map(int, record["map"])), record["training"]
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for split, colour, line in (("val", "#0072b2", "o-"), ("test", "#d55e00", "s--")):
        label = f"{split}, {record['data'][f'{split} pictures']:,} pictures"
        axes.plot(counts, [row[split] for row in record["map"].values()], line, color=colour, label=label)
    axes.set(xscale="log", xlabel="LDA topics (log scale)", ylabel="VOC mAP %, SVMs on fc7")
    axes.set_xticks(counts, list(record["map"]))
    axes.minorticks_off()
    axes.margins(0.06, 0.3)
    axes.set_title(
        f"{'Short runs' if record['shortened'] else 'Runs'} of {training['steps']:,} steps on {training['images']:,} "
        f"images, one for each point{'' if record['official_data'] else '; a subset of VOC'}",
        fontsize=10,
    )
    axes.legend(frameon=False, ncols=2)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


main = script(
    click.argument("voc", type=Path),
    click.option("--topics", "counts", type=int, multiple=True, default=_COUNTS, help="A number to try. Repeatable."),
    only,
)(figure7)

if __name__ == "__main__":
    main()
