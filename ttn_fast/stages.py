"""The stages that take a recipe. Each returns what its command's `--json` prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ttn_fast import recipes
from ttn_fast.config import checked_seed
from ttn_fast.corpus import ingest as ingesting
from ttn_fast.corpus.shares import Share, own_share
from ttn_fast.corpus.sources.base import ReadOptions
from ttn_fast.errors import InputError
from ttn_fast.files import PathLike, as_paths
from ttn_fast.progress import say
from ttn_fast.threads import is_follower
from ttn_fast.topics.targets import Targets

if TYPE_CHECKING:
    from ttn_fast.feed.batches import Batch
    from ttn_fast.train.setup import Training


def ingest(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    format: str | None = None,
    text_column: str | None = None,
    image_column: str | None = None,
    encoding: str | None = None,
    images: PathLike | None = None,
    download: str | None = None,
    text_only: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Pack illustrated articles into a CORPUS, or resume. Under torchrun or in a SLURM array, do one share.

    `images` is the folder of the source's pictures. `download`, the user's contact, fills a dump's from Wikimedia.
    """
    chosen = recipes.resolve(recipe, settings)
    options = ReadOptions(format, text_column, image_column, encoding, text_only, Path(images) if images else None)
    return ingest_share(as_paths(sources), Path(out), chosen, options, download, overwrite, own_share())


def fit_topics(
    corpus: PathLike,
    out: PathLike,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit the topic model, and store every article's topics as TARGETS."""
    from ttn_fast.topics import fit

    chosen = recipes.resolve(recipe, settings)
    return fit.fit_topics(corpus, out, chosen.topics, checked_seed(seed), overwrite).summary


def train_model(
    targets: PathLike,
    out: PathLike,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a MODEL, or resume the run that `out` holds. Under torchrun, the processes share each batch."""
    training, why = _training(targets, recipe, settings, device, seed, None if overwrite else Path(out))

    from ttn_fast.train.fit import fit_model

    if not is_follower():
        say(f"Recipe: {training.recipe} ({why}).")
    return fit_model(training, out, overwrite) | {"recipe": training.recipe}


def profile_training(
    targets: PathLike,
    out: PathLike = "ttn-profile",
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    seconds: float = 60,
    device: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Measure what limits training here. The result has the flags to use, and the time that the recipe will take."""
    training, _ = _training(targets, recipe, settings, device, seed, None)

    from ttn_fast.profile.write import write_profile

    return write_profile(training, out, seconds, overwrite)


def batches(
    targets: PathLike,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    loader: str = "auto",
    device: str = "auto",
    seed: int = 0,
    start: int = 0,
) -> Iterator[Batch]:
    """The trainer's batches from step `start` on, before mixup and without end."""
    from ttn_fast.feed import batches as feeding

    if start < 0:
        raise InputError(f"start must be 0 or more, not {start}.")
    named_loader = {} if loader == "auto" else {"feed.loader": loader}
    it, _ = _training(targets, recipe, {**(settings or {}), **named_loader}, device, seed, None)
    return feeding.batches(it.targets, it.feed, it.model, it.train.batch_size, it.seed, start, it.device)


def ingest_share(
    paths: Sequence[Path],
    out: Path,
    recipe: recipes.Recipe,
    options: ReadOptions,
    contact: str | None,
    overwrite: bool,
    share: Share,
) -> dict[str, Any]:
    if contact is not None:
        from ttn_fast.corpus.download.dumps import download_images

        download_images(paths, out, options, contact, recipe.ingest, recipe.download)
    return ingesting.ingest(paths, out, recipe.ingest, options, overwrite, share)


def _training(
    targets: PathLike,
    recipe: PathLike | None,
    settings: Mapping[str, Any] | None,
    device: str,
    seed: int,
    resumed: Path | None,
) -> tuple[Training, str]:
    """What is to be trained, and why with that recipe."""
    opened = Targets(targets)  # before torch, which takes seconds to import

    from ttn_fast.devices import choose_device
    from ttn_fast.train.resume import started_recipe
    from ttn_fast.train.setup import Training

    on, started = choose_device(device), resumed and started_recipe(resumed)
    default, why = recipes.suited_to(len(opened.corpus), has_gpu=on.type == "cuda")
    if started in recipes.RECIPES and started != default:
        default, why = str(started), "this run was started with it"
    if default == recipes.PAPER.name and not recipes.are_the_papers(opened.artefact.settings):
        default, why = recipes.PAPER_NETWORK.name, f"{why}; the topics are not the paper's"
    chosen = recipes.resolve(recipe, settings, default)
    why = why if chosen.name == default else "model.backbone names a pretrained model"
    training = Training(opened, chosen.name, chosen.model, chosen.feed, chosen.train, on, checked_seed(seed))
    return training, "as asked" if recipes.names_one(recipe) else why
