"""Train the detector on VOC's first few pictures and score it on the same ones. A sound detector nears an AP of 100."""

from pathlib import Path
from typing import Any

import click

import ttn_fast
from ttn_fast.cli import shared
from ttn_fast.evaluate.datasets import Voc
from ttn_fast.evaluate.result import table


def few_pictures(voc: Voc, count: int, folder: Path) -> Path:
    """A set whose trainval and test are the same."""
    (lists := folder / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    for name in ("JPEGImages", "Annotations"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to((voc.root / name).resolve())
    split = voc.split("trainval")
    for name, labels in zip(voc.classes, split.labels[:count].T, strict=True):
        lines = "".join(f"{id} {label}\n" for id, label in zip(split.ids, labels, strict=False))
        for each in ("trainval", "test"):
            (lists / f"{name}_{each}.txt").write_text(lines)
    return folder


@click.command(help=__doc__)
@click.argument("model")
@click.argument("voc")
@click.option("--out", type=Path, required=True, help="A new folder, for the small set and the training run.")
@click.option("--pictures", default=20)
@shared.settings
@shared.device
def main(model: str, voc: str, out: Path, pictures: int, **options: Any) -> None:
    data = few_pictures(Voc(voc), pictures, out / "voc")
    click.echo("\n".join(table(ttn_fast.evaluate_voc_detect(model, data, cache=out / "cache", **options))))


if __name__ == "__main__":
    main()
