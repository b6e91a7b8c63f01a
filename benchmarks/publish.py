"""Write the figures of the docs and of the README, and the chart, from the records in results/.

python benchmarks/publish.py
"""

import json
import re
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
_BF16, _FP32, _EQUAL_TIME, _UNSEEN = (
    json.loads((ROOT / f"benchmarks/results/{name}.json").read_bytes())
    for name in ("peers-bf16", "peers-fp32", "equal_time", "unseen_articles")
)

_TITLES = {
    "train": "Training the `paper` network from JPEGs",
    "train, resnet18": "Training ResNet-18 from scratch, from JPEGs",
    "embed": "Embedding JPEG files to fc7",
    "embed, DINOv2": "Embedding JPEG files with DINOv2-S",
    "embed, DINOv2, int8": "DINOv2-S with `--precision int8`",
    "embed, CLIP": "Embedding JPEG files with CLIP B/32",
    "embed, CLIP, int8": "CLIP B/32 with `--precision int8`",
    "host, files": "Reading and decoding alone, from 500×375 files",
    "host, tars": "Reading and decoding alone, from img2dataset's tars",
    "search, 256": "Exact KL top-10 over 1M × 40, 256 texts",
    "search, 1": "Exact KL top-10, one text",
    "search, pictures": "Exact KL top-10, 256 pictures",
    "cosine, 256": "Exact cosine top-10 over 1M × 512, 256 pictures",
    "cosine, 1": "Exact cosine top-10, one picture",
    "approximate": "Approximate cosine top-10, one picture",
    "topics": "Text to LDA targets",
    "ingest": "Ingest of large photographs",
    "loss": "Loss and gradient, 65,536 × 300",
    "loss, our allocator": "Loss, both with our allocator settings",
    "loss, small": "Loss and gradient, 128 × 40",
}
_HEADLINES = ("train", "embed", "search, 256", "topics")
_BLUE, _PALE_BLUE, _GREY = "#0072b2", "#9ccae3", "#777777"

Record = dict[str, Any]


def pages() -> dict[Path, str]:
    """Each page, with what stands between its `<!-- name -->` and `<!-- /name -->` made anew."""
    parts = {
        ROOT / "README.md": {"speed": _headlines(_BF16)},
        ROOT / "docs/performance.md": {
            "bf16": [*_peers(_BF16), "", *_other_measures(_BF16)],
            "fp32": _peers(_FP32),
            "quality": _quality(_FP32),
        },
        ROOT / "docs/results.md": {"equal time": _equal_time(*_EQUAL_TIME.values()), "unseen": _unseen(_UNSEEN)},
    }
    made = {page: page.read_text(encoding="utf-8") for page in parts}
    for page, named in parts.items():
        for name, lines in named.items():
            before, _, after = re.split(rf"<!-- /?{name} -->", made[page])
            made[page] = "\n".join([f"{before}<!-- {name} -->", *lines, f"<!-- /{name} -->{after}"])
    return made


def _machine(record: Record) -> str:
    machine = record["machine"]
    return f"{machine['device']}, with {machine['instructions']}, computing in {machine['precision']}"


def _races(record: Record) -> dict[str, Record]:
    races = dict(record["races"])
    for name, race in record["races"].items():
        if "int8_ratios" in race:
            races[f"{name}, int8"] = race | {"ours": f"{race['ours']}, int8", "ratios": race["int8_ratios"]}
    return {title: races[name] for name, title in _TITLES.items() if name in races}


def _speed(race: Record, contender: str) -> float:
    return race["results"][contender]["speed"]["median"]


def _share_of_limit(race: Record, limits: dict[str, float]) -> tuple[float, str]:
    """Of the resource that the plain algorithm would run out of first. Not every race counts its work."""
    if "work" not in race:
        return 0, ""
    share, name = max((_speed(race, race["ours"]) * work / limits[name], name) for name, work in race["work"].items())
    return share, f"{share:.0%} of {'arithmetic' if name.endswith('FLOP') else 'bandwidth'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _times(ratio: float) -> str:
    return f"{ratio:.{1 + (ratio < 1.2)}f}×"


def _headlines(record: Record) -> list[str]:
    lines = [f"| on {_machine(record)} | ttn-fast | times the peer's speed |", "|---" * 3 + "|"]
    for name in _HEADLINES:
        race = record["races"][name]
        peers = {peer: ratio["median"] for peer, ratio in race["ratios"].items() if "our allocator" not in peer}
        ratios = ", ".join(f"**{ratio:.1f}×** {peer}" for peer, ratio in peers.items())
        lines.append(f"| {_TITLES[name]} | {_number(_speed(race, race['ours']))} {race['unit']}/s | {ratios} |")
    return lines


def _peers(record: Record) -> list[str]:
    limits = ", ".join(
        f"{limit / 1e9:,.0f} GFLOP/s in {name.split()[0]} matrix products"
        if name.endswith("FLOP")
        else f"{limit / 1e9:,.0f} GB/s from {name.split()[0].upper()} memory"
        for name, limit in record["limits"].items()
    )
    lines = [f"On {_machine(record)}. Its measured limits: {limits}.", ""]
    lines += ["| stage | ttn-fast | of the limit | peer | its speed | ratio | lowest and highest |", "|---" * 7 + "|"]
    for title, race in _races(record).items():
        _, of_limit = _share_of_limit(race, record["limits"])
        ours = f"{title} | {_number(_speed(race, race['ours']))} {race['unit']}/s | {of_limit}"
        for peer, ratio in race["ratios"].items():
            ratios = f"**{_times(ratio['median'])}** | {min(ratio['rounds']):.2f}, {max(ratio['rounds']):.2f}"
            lines.append(f"| {ours} | {peer} | {_number(_speed(race, peer))} | {ratios} |")
            ours = "| |"
    return lines


def _other_measures(record: Record) -> list[str]:
    def of_two(race: str, measure: str, unit: str) -> str:
        sides = record["races"][race]["ours"], next(iter(record["races"][race]["ratios"]))
        results = record["races"][race]["results"]
        return " and ".join(f"{results[side][measure]['median']:.1f}{unit} for {side}" for side in sides)

    def median(race: str, measure: str) -> float:
        return record["races"][race]["results"][record["races"][race]["ours"]][measure]["median"]

    files, tars = (median(f"host, {kind}", "main_thread_us") for kind in ("files", "tars"))
    return [
        f"In reading alone, the main thread takes {files:.0f} µs for a file, and {tars:.0f} µs for a tar's sample.",
        f"Approximate search finds {median('approximate', 'recall'):.1%} of the exact top 10.",
        f"Training's peak memory is {of_two('train', 'peak_memory_gb', ' GB')}. A logistic regression on the LDA",
        f"targets finds an article's subject with an accuracy of {of_two('topics', 'subject_accuracy', '%')}.",
    ]


def _quality(record: Record) -> list[str]:
    rows = [f"| {run['steps']:,} | {run['minutes']:.1f} | {run['recall']:.1f} |" for run in record["quality"]["runs"]]
    return ["| steps | minutes | text → image recall at 10 |", "|---|---|---|", *rows]


def _equal_time(record: Record) -> list[str]:
    def cell(figures: list[float]) -> str:
        return f"{mean(figures):.1f}" + f" ({min(figures)} to {max(figures)})" * (len(figures) > 1)

    lines = [f"In {record['seconds']} s on {record['hardware']}, in {record['precision']}:", ""]
    lines += ["| network, loss | steps | recall at 10 by `joint` | by topics | VOC mAP of `pool5` |", "|---" * 5 + "|"]
    for name, entrant in record["entrants"].items():
        cells = (cell([seed[figure] for seed in entrant["seeds"]]) for figure in ("joint", "topics", "map"))
        lines.append(f"| {name} | {entrant['steps']} | {' | '.join(cells)} |")
    return lines


def _unseen(record: Record) -> list[str]:
    lines = ["| articles | seed | pictures | `confidence` | loss | guessing | KL | guessing |", "|---" * 8 + "|"]
    for name, runs in record.items():
        for run in runs:
            losses = " | ".join(f"{run[key]:.3f}" for key in ("loss", "baseline_loss", "kl", "baseline_kl"))
            lines.append(f"| {name} | {run['seed']} | {run['pictures']} | {run['confidence']} | {losses} |")
    return lines


def draw(record: Record, path: Path) -> None:
    figure = Figure(figsize=(12, 11), layout="constrained")
    ratios, limits = figure.subplots(1, 2, sharey=True, width_ratios=[5, 2])
    figure.suptitle(f"ttn-fast on {_machine(record)}", fontweight="bold")
    place, titles = 0.0, {}
    for title, race in _races(record).items():
        titles[place] = title.replace("`", "")
        share, of_limit = _share_of_limit(race, record["limits"])
        bar = limits.barh(place, 100 * share, color=_GREY)
        limits.bar_label(bar, [of_limit], padding=6, backgroundcolor="white")
        for number, (peer, ratio) in enumerate(race["ratios"].items()):
            ratios.barh(place, ratio["median"] - 1, left=1, color=_PALE_BLUE if number else _BLUE)
            ratios.plot(ratio["rounds"], [place] * len(ratio["rounds"]), "k|-", linewidth=0.8)
            label, end = f"{_times(ratio['median'])} {peer}", max(1, *ratio["rounds"])
            ratios.annotate(label, (end, place), (6, 0), textcoords="offset points", va="center")
            place += 1
        place += 0.5
    ratios.set_xscale("log")
    ratios.xaxis.set_major_formatter("{x:g}")
    ratios.set_yticks(list(titles), list(titles.values()))
    ratios.set_xlabel("times the peer's speed: the median, and each round")
    limits.set_xlabel("% of the machine's limit,\nby the plain algorithm's work")
    ratios.invert_yaxis()
    ratios.set_xlim(0.3, 400)
    for axes, level, room in ((ratios, 1, 0.45), (limits, 100, 1.7)):
        axes.axvline(level, color=_GREY, linewidth=0.8, linestyle=":", zorder=0)
        axes.margins(room, 0.02)
        axes.tick_params(left=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
    draw(_BF16, ROOT / "docs/performance.png")
