"""`ttn demo`, on a corpus of drawn scenes, each with a made-up article on its subject."""

import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageDraw

from ttn_fast.api import run
from ttn_fast.errors import InputError
from ttn_fast.index.searcher import search
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

_SIDE = 256
_Colour = tuple[int, int, int]
_Shape = Callable[[ImageDraw.ImageDraw, float, float, float, _Colour], None]  # pen, x, y, size, colour


def _boat(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, colour: _Colour) -> None:
    pen.polygon(
        [(x - size, y), (x + size, y), (x + size * 0.6, y + size * 0.4), (x - size * 0.6, y + size * 0.4)], colour
    )
    pen.polygon([(x, y - size * 1.6), (x + size * 0.8, y - 3), (x, y - 3)], "white")


def _tree(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, colour: _Colour) -> None:
    pen.rectangle([x - size / 7, y, x + size / 7, y + size / 2], (90, 60, 30))
    pen.polygon([(x - size * 0.7, y), (x + size * 0.7, y), (x, y - size * 2.4)], colour)


def _tower(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, colour: _Colour) -> None:
    pen.rectangle([x - size * 0.6, y - size * 3, x + size * 0.6, y + size], colour)
    for floor in range(7):
        top = y - size * 2.8 + floor * size / 2
        pen.rectangle([x - size * 0.4, top, x + size * 0.4, top + size / 6], (250, 225, 130))


def _peak(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, colour: _Colour) -> None:
    pen.polygon([(x - size * 2.4, y), (x + size * 2.4, y), (x, y - size * 3.6)], colour)
    pen.polygon([(x - size * 0.8, y - size * 2.4), (x + size * 0.8, y - size * 2.4), (x, y - size * 3.6)], "white")


def _flower(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, colour: _Colour) -> None:
    for petal in range(6):
        angle = petal * math.tau / 6
        pen.circle((x + size * 0.5 * math.cos(angle), y + size * 0.5 * math.sin(angle)), size * 0.3, colour)
    pen.circle((x, y), size * 0.25, (250, 210, 60))


def _planet(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, colour: _Colour) -> None:
    y = 2.4 * y - 350  # spread over the whole sky
    pen.circle((x, y), size * 0.7, colour)
    pen.ellipse([x - size * 1.3, y - size * 0.25, x + size * 1.3, y + size * 0.25], outline="white", width=2)


SUBJECTS = {
    "sea": "boat sail harbour wave ocean tide anchor sailor coast voyage",
    "forest": "tree pine timber moss woodland trunk deer fern bark needle",
    "city": "tower street office traffic subway skyline mayor avenue tram district",
    "mountains": "peak snow glacier climber summit ridge valley avalanche rope slope",
    "garden": "flower petal bee pollen bloom seed rose gardener nectar meadow",
    "space": "planet orbit moon telescope comet rocket galaxy star astronomer ring",
}
_SCENES: dict[str, tuple[_Colour, _Colour, _Colour, _Shape]] = {  # sky, ground, the shapes' colour, the shape
    "sea": ((170, 210, 240), (30, 90, 170), (150, 70, 40), _boat),
    "forest": ((190, 220, 230), (90, 140, 70), (20, 90, 40), _tree),
    "city": ((230, 180, 150), (80, 80, 85), (60, 70, 95), _tower),
    "mountains": ((150, 190, 235), (200, 205, 210), (110, 105, 115), _peak),
    "garden": ((200, 230, 240), (110, 170, 80), (220, 70, 130), _flower),
    "space": ((12, 12, 35), (12, 12, 35), (210, 150, 90), _planet),
}
_COMMON_WORDS = "people year known large small early history region old famous"


def draw_corpus(folder: Path, articles: int, seed: int = 0) -> Path:
    """Write the pictures and their table, which is returned. An image is named after its subject."""
    (folder / "images").mkdir(parents=True)
    chance, rows = random.Random(seed), []
    for number in range(articles):
        subject = list(SUBJECTS)[number % len(SUBJECTS)]
        name = f"images/{subject}-{number:03}.jpg"
        _draw(subject, chance).save(folder / name, quality=90)
        words = chance.choices(SUBJECTS[subject].split(), k=24) + chance.choices(_COMMON_WORDS.split(), k=6)
        chance.shuffle(words)
        rows.append({"title": f"{subject.title()} {number}", "text": " ".join(words).capitalize() + ".", "image": name})
    table = folder / "articles.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return table


def _draw(subject: str, chance: random.Random) -> Image.Image:
    def varied(colour: _Colour) -> _Colour:
        red, green, blue = (min(255, max(0, level + chance.randint(-25, 25))) for level in colour)
        return red, green, blue

    sky, ground, colour, shape = _SCENES[subject]
    image = Image.new("RGB", (_SIDE, _SIDE), varied(sky))
    pen = ImageDraw.Draw(image)
    pen.rectangle([0, chance.randint(120, 155), _SIDE, _SIDE], varied(ground))
    for y in sorted(chance.uniform(160, 240) for _ in range(chance.randint(3, 6))):
        shape(pen, chance.uniform(20, 236), y, chance.uniform(18, 34), varied(colour))
    return image


_ARTICLES = 300
_SETTINGS = {"topics.count": len(SUBJECTS), "train.steps": 100, "train.batch_size": 32, "train.warmup": 10}
_QUERIES = ["boats sailing into the harbour", "snow on a summit", "a planet with rings"]


def demo(out: PathLike = "ttn-demo", *, device: str = "auto", seed: int = 0, overwrite: bool = False) -> dict[str, Any]:
    """The whole flow, offline, on a synthetic corpus that it draws itself.

    Args:
        out: The folder to write. The other arguments are `run`'s.

    Returns:
        What `run` returns, with the results of a few `searches`.

    Example:
        >>> ttn_fast.demo()["searches"]
    """
    logger.info(f"The demo's corpus is synthetic: {_ARTICLES} drawn pictures with made-up articles.")
    source = Path(out, "synthetic")
    if not source.exists():
        if Path(out).is_file() or (Path(out).is_dir() and any(Path(out).glob("[!.]*")) and not overwrite):
            raise InputError(f"{out} holds something else. Choose another --out, or add --overwrite.")
        Path(out).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=out) as scratch:
            draw_corpus(Path(scratch, source.name), _ARTICLES).parent.rename(source)
    results = run(
        source / "articles.jsonl",
        out,
        recipe="small",
        settings=_SETTINGS,
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    searches = {query: search(Path(out, "index"), text=query, k=4)["results"] for query in _QUERIES}
    return {"synthetic": True, **results, "searches": searches}
