"""`ttn eval` and its tasks."""

from collections.abc import Iterator
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared


@click.group("eval")
def command() -> None:
    """Measure how good a model is.

    pairs and folder take your own data. The rest are the paper's, on sets as their authors distribute them.
    """


def _add_task(name: str, help: str, *options: shared.Decorator) -> None:
    """`ttn eval some-task MODEL DATA` calls `ttn_fast.evaluate_some_task`, which returns a `Result`'s JSON."""

    def run(as_json: bool, **arguments: Any) -> None:
        from ttn_fast.evaluate.result import table

        result = getattr(ttn_fast, f"evaluate_{name.replace('-', '_')}")(**arguments)
        shared.show(result, as_json, table(result))

    untrained = click.option("--untrained", is_flag=True, help="Also score the same network from its starting weights.")
    cache = click.option(
        "--cache", metavar="FOLDER", help="Where work is kept for reuse. By default ~/.cache/ttn-fast."
    )
    usual = untrained, cache, shared.device, shared.usual
    command.command(name, help=help)(
        shared.together(click.argument("model"), click.argument("data"), *options, *usual)(run)
    )


@command.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.option("--layer", type=click.Choice(["prob", "joint"]), help="By default joint, if the model has it.")
@shared.source
@shared.device
@shared.usual
def pairs(as_json: bool, **arguments: Any) -> None:
    """Rank each article's own image among all, and the reverse.

    DATA is a SOURCE or a CORPUS. Pictures that the model was trained on are left out.
    """
    result = ttn_fast.evaluate_pairs(**arguments)
    shared.show(result, as_json, lines(result))


_features = shared.together(
    click.option(
        "--layer",
        "layers",
        multiple=True,
        metavar="NAME",
        help="max5, pool5, fc6, fc7 or prob. Repeatable. By default the first four.",
    ),
    click.option(
        "--join", metavar="MODEL|FILE.npy", multiple=True, help="Put these features beside MODEL's. Repeatable."
    ),
)
_add_task("wikipedia", "Retrieval on Rasiwasia's Wikipedia set (Table 8).")
_add_task("voc-svm", "VOC 2007 classification by SVMs (Tables 2 and 3).", _features)
_add_task(
    "sun397",
    "SUN397 classification by SVMs (Table 4).",
    _features,
    click.option("--partitions", default=3, help="How many of the ten to average."),
)
_add_task("stl10", "STL-10 classification by SVMs (Table 6).", _features)
_add_task("folder", "Cross-validate SVMs on your own classes. DATA has a sub-folder for each.", _features, shared.seed)

_tuning = shared.settings, shared.seed
_add_task("voc-finetune", "VOC 2007 classification, training every layer (Table 5).", *_tuning)
_add_task(
    "stl10-finetune",
    "STL-10 classification, training every layer (Table 6).",
    click.option("--folds", type=int, help="How many of the ten to train on as well. By default, all."),
    *_tuning,
)
_add_task(
    "voc-detect",
    "VOC 2007 detection with Fast R-CNN (Table 7).",
    click.option("--proposals", metavar="FOLDER", help="Fast R-CNN's .mat files. By default, selective search."),
    *_tuning,
)


def lines(result: dict[str, Any]) -> Iterator[str]:
    yield "               recall at 1    at 5   at 10   median rank"
    for direction in ("text_to_image", "image_to_text"):
        one, five, ten, median = result[direction].values()
        yield f"{direction.replace('_', ' ')}  {one:10.1f}% {five:6.1f}% {ten:6.1f}% {median:13g}"
    yield f"{result['articles']:,} articles and {result['images']:,} images."
    if wordless := result["articles_without_known_words"]:
        yield f"Ranked last, as they have no known word: {wordless:,} articles."
    if result["dropped"]:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in result["dropped"].items())
        yield f"Not scored: {counts}. `ttn ingest` on this data logs each one."
    yield from result["notes"]
