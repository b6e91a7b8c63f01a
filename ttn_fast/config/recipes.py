"""A recipe is a named set of every component's settings."""

import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ttn_fast.config import Settings, completed, suggestion
from ttn_fast.config.settings import (
    NETWORKS,
    DownloadSettings,
    FeedSettings,
    IngestSettings,
    ModelSettings,
    TopicSettings,
    TrainSettings,
)
from ttn_fast.errors import InputError
from ttn_fast.utils.files import PathLike

IMAGES_FOR_PAPER = 50_000
SIZES = ("model.image_size", "model.crop_size")
_PATCH = 16  # a CaffeNet's crops are odd, and other networks want whole patches or strides
_FORMER_SMALL = {  # in results of format 1
    "topics.count": 40,
    "feed.held_out": 0.02,
    "model.channels": [48, 96, 128, 128, 128],
    "train.steps": 10_000,
}
_ADAMW = {"train.learning_rate": 0.001, "train.weight_decay": 0.05}  # those of SGD or Muon would not suit it
MAX_BYTES = 2**16  # of a recipe file


@dataclass(frozen=True)
class Recipe:
    name: str
    download: DownloadSettings = field(default_factory=DownloadSettings)
    ingest: IngestSettings = field(default_factory=IngestSettings)
    topics: TopicSettings = field(default_factory=TopicSettings)
    feed: FeedSettings = field(default_factory=FeedSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    train: TrainSettings = field(default_factory=TrainSettings)

    def __post_init__(self) -> None:
        if self.train.loss == "joint" and not self.model.joint:
            raise InputError("train.loss=joint needs that head. Add --set model.joint=128.")
        if self.train.crop_scale and self.model.is_frozen:
            raise InputError(
                "train.crop_scale needs a network that sees each crop, and a frozen backbone's features are computed "
                "once. Leave it out, or set model.finetune=true."
            )

    def sections(self) -> dict[str, Settings]:
        return {name: section for name, section in vars(self).items() if isinstance(section, Settings)}

    def by_name(self) -> dict[str, Any]:
        return {name: value for section in self.sections().values() for name, value in section.by_name().items()}

    def changed(self, values: Mapping[str, Any]) -> "Recipe":
        known = self.by_name()
        for name in values:
            if name not in known:
                raise InputError(f"There is no setting {name}.{suggestion(name, known)}")
        sections: dict[str, Any] = {name: section.changed(values) for name, section in self.sections().items()}
        return Recipe(self.name, **sections)


PAPER = Recipe(
    "paper",
    ingest=IngestSettings(min_words=50, min_side=256, jpeg_only=True),
    topics=TopicSettings(min_articles=20, alpha="auto", start="random", names_and_urls=False),
)

LARGE_BATCH = replace(
    PAPER,
    name="large-batch",
    train=TrainSettings(
        steps=65_000, batch_size=1024, learning_rate=0.008, drop_every=31_250, warmup=1000, checkpoint_every=1000
    ),
)

SIX_LAYER = replace(PAPER, name="six-layer", model=ModelSettings(backbone="caffenet-6", image_size=96, crop_size=87))

SMALL = Recipe(
    "small",
    topics=TopicSettings(count="auto", language="auto"),
    feed=FeedSettings(held_out="auto"),
    model=ModelSettings(
        backbone="caffenet-bn",
        channels=(48, 96, 128, 128, 384),
        hidden=512,
        dropout=0.3,
        image_size=128,
        crop_size=115,
        average_flip=True,
        joint=128,
    ),
    train=TrainSettings(
        steps="auto",
        batch_size=64,
        optimizer="muon",
        learning_rate=0.02,
        schedule="linear",
        warmup=50,
        weight_decay=0.15,
        mixup=True,
        keep="best",
        checkpoint_every=200,
    ),
)

PAPER_NETWORK = replace(SMALL, name="paper-network", feed=PAPER.feed, model=PAPER.model, train=PAPER.train)

PRETRAINED = Recipe(
    "pretrained",
    topics=SMALL.topics,
    feed=SMALL.feed,
    model=ModelSettings(  # its sizes give way to those of another backbone
        backbone="facebook/dinov2-small", hidden=512, dropout=0.3, crop_size=224, joint=128, text_encoder="auto"
    ),
    train=replace(SMALL.train, batch_size=256, learning_rate=0.02, cuda_graph=False, checkpoint_every=500),
)

RECIPES = {recipe.name: recipe for recipe in (PAPER, PAPER_NETWORK, LARGE_BATCH, SIX_LAYER, SMALL, PRETRAINED)}


def resolve(recipe: PathLike | None, settings: Mapping[str, Any] | None, default: str = "small") -> Recipe:
    """The named recipe or TOML file, or else `default`, with `settings` on top.

    A pretrained backbone brings the recipe `pretrained`. A timm network from scratch takes what a CaffeNet would.
    """
    name, from_file = _read(recipe)
    values = from_file | dict(settings or {})
    if values.get("model.backbone", "caffenet") not in NETWORKS and values.get("model.pretrained", True):
        default = PRETRAINED.name
    chosen = RECIPES[name or default]
    if values.get("train.optimizer") == "adamw":
        values = _ADAMW | values
    if values.get("model.backbone", chosen.model.backbone) in NETWORKS:
        return chosen.changed(values)
    sizes = {size: values[given] for size in SIZES for given in SIZES if given in values}  # one stands for both
    if not sizes and not values.get("model.pretrained", True):
        sizes = {"model.crop_size": chosen.model.crop_size // _PATCH * _PATCH}
    return chosen.changed(sizes | values)


def asked(recipe: PathLike | None, settings: Mapping[str, Any] | None) -> set[str]:
    """The settings that the user gave, in a file or one by one."""
    return {*_read(recipe)[1], *(settings or {})}


def as_begun(recipe: Recipe, stored: Mapping[str, Any], given: Collection[str]) -> Recipe:
    """For a stored result: a default that is newer than it, or came from its backbone or corpus, stays as it was."""
    sections, was = {name.partition(".")[0] for name in stored}, completed(stored)
    own = {name: value for name, value in recipe.by_name().items() if name.partition(".")[0] in sections}
    has_backbones = recipe.model.is_pretrained and ModelSettings.stored(stored).is_pretrained
    derived = [*SIZES * has_backbones, *["topics.language"] * (recipe.topics.language == "auto")]
    small = SMALL.by_name()
    former = [name for name, value in _FORMER_SMALL.items() if was[name] == value and own.get(name) == small[name]]
    kept = {name: was[name] for name in own if name not in stored or name in derived or name in former}
    kept = {name: value for name, value in kept.items() if name not in given}
    with suppress(InputError):  # they do not go with what was given, so this is another run anyway
        return recipe.changed(kept)
    return recipe


def names_one(recipe: PathLike | None) -> bool:
    """False where the choice is left to the corpus and the device."""
    return _read(recipe)[0] is not None


def suited_to(images: int, has_gpu: bool) -> tuple[str, str]:
    """A recipe's name, and the reason for it."""
    if images < IMAGES_FOR_PAPER:
        return "small", f"the corpus has under {IMAGES_FOR_PAPER:,} images"
    return ("paper", f"{images:,} images and a GPU") if has_gpu else ("small", "`paper` takes weeks without a GPU")


def are_the_papers(topics: Mapping[str, Any]) -> bool:
    """Whether targets with these settings were fitted as in the paper, with however many topics."""
    return all(
        topics[name] == PAPER.topics.by_name()[name] for name in ("topics.method", "topics.start", "topics.alpha")
    )


def _read(recipe: PathLike | None) -> tuple[str | None, dict[str, Any]]:
    if recipe is None or str(recipe) in RECIPES:
        return None if recipe is None else str(recipe), {}
    choices = f"Choose {', '.join(RECIPES)}"
    if not Path(recipe).is_file():
        raise InputError(
            f"There is no recipe {recipe}.{suggestion(str(recipe), RECIPES)} {choices}, or give a TOML file."
        )
    if Path(recipe).stat().st_size > MAX_BYTES:
        raise InputError(f"{recipe} has over {MAX_BYTES:,} bytes, so it is no recipe. {choices}, or give a TOML file.")
    try:
        tables = tomllib.loads(Path(recipe).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{recipe} is not TOML in UTF-8: {error}.") from None
    base = tables.pop("base", None)
    if base is not None and str(base) not in RECIPES:
        raise InputError(f"{recipe}: base {base!r} is no recipe.{suggestion(str(base), RECIPES)} {choices}.")
    values = {name: table for name, table in tables.items() if not isinstance(table, dict)}
    for section, table in tables.items():
        if isinstance(table, dict):
            values |= {f"{section}.{key}": value for key, value in table.items()}
    return base, values
