"""`ttn run` and its stages, which take a recipe. Each returns what its command's `--json` prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ttn_fast.config import checked_seed, recipes
from ttn_fast.config.settings import TopicSettings
from ttn_fast.corpus import ingest as ingesting
from ttn_fast.corpus.updated import UPDATED, follow_source, remove_updated
from ttn_fast.errors import InputError
from ttn_fast.index.options import Options, require_faiss
from ttn_fast.models import hub
from ttn_fast.sources.base import ReadOptions
from ttn_fast.storage.artefact import MANIFEST, Artefact
from ttn_fast.storage.job import Shard
from ttn_fast.utils.files import PathLike, as_paths
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import is_follower, process_count

if TYPE_CHECKING:
    from ttn_fast.data.loaders import Batch
    from ttn_fast.train.run import RunConfig


def run(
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
    exclude: str | Iterable[str] = (),
    download: str | None = None,
    device: str = "auto",
    seed: int = 0,
    approximate: bool | None = None,
    update: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Ingest, fit topics, train and embed, skipping what is up to date.

    Args:
        sources: As for `ingest`, and so are the arguments from `format` to `download`.
        out: The folder that gets `corpus`, `targets`, `model` and `index`.
        recipe: A recipe's name, or a TOML file. By default the corpus and the device decide.
        settings: Changes to the recipe, such as `{"train.steps": 1000}`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        seed: Decides every random choice.
        approximate: As for `build_index`.
        update: If the sources have changed, keep the model, and bring only the index up to date with them.
        overwrite: Replace a result of other inputs or settings.

    Returns:
        Each stage's result, under `ingest`, `topics`, `train` and `embed`. Once the index has followed the sources
        beyond what the model was trained on, `update` has their counts, as `ingest` does.

    Example:
        >>> ttn_fast.run("captions.csv", "out", recipe="pretrained")["embed"]["rows"]
    """
    from ttn_fast.index.build import update_index
    from ttn_fast.models.published import default_layers

    if process_count() > 1:
        raise InputError("`ttn run` is one process. Under torchrun, use `ttn ingest`, `ttn train` and `ttn embed`.")
    if update and overwrite:
        raise InputError("--update keeps the model, and --overwrite trains it again. Choose one.")
    corpus, targets, model, index = (Path(out, name) for name in ("corpus", "targets", "model", "index"))
    chosen = recipes.resolve(recipe, settings)
    _check_later_stages(chosen, model, device, seed)
    if approximate:
        require_faiss()

    options = _read_options(format, text_column, image_column, encoding, images, exclude)
    paths, own_index = as_paths(sources), _own_index(index)  # before its corpus changes
    _download(paths, corpus, chosen, options, download, overwrite or update)
    searched = follow_source(paths, corpus, chosen.ingest, options, overwrite, update)
    stages = {"ingest": corpus} | ({"update": searched} if searched != corpus else {})
    results = {stage: Artefact.read_manifest(folder).summary for stage, folder in stages.items()}
    logger.info(ingesting.describe(results.get("update", results["ingest"]), searched))
    names_training = recipe or seed or any(not name.startswith(("ingest.", "download.")) for name in settings or ())
    if update and not names_training and (finished := _finished_training(model, corpus)):
        results |= finished
    else:
        shared: dict[str, Any] = {"recipe": recipe, "settings": settings, "seed": seed, "overwrite": overwrite}
        results["topics"] = fit_topics(corpus, targets, **shared)
        logger.info(f"{len(results['topics']['topics'])} topics over {results['topics']['vocabulary']:,} words.")
        results["train"] = train_model(targets, model, device=device, **shared)
    trained = Artefact.open(model, "model")
    has_trained_on = own_index is not None and own_index.inputs["model"]["fingerprint"] != trained.fingerprint
    embedding = Options(default_layers(trained), device=device, approximate=approximate)
    either = [corpus, corpus.with_name(UPDATED)]
    results["embed"] = update_index(trained, [searched], index, embedding, overwrite or has_trained_on, replaces=either)
    if searched == corpus:
        remove_updated(corpus)
    return results | trained.provenance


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
    exclude: str | Iterable[str] = (),
    download: str | None = None,
    text_only: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Pack illustrated articles into a CORPUS, or resume. Under torchrun or in a SLURM array, do this rank's shard.

    Args:
        sources: Tables, folders of pages, archives or dumps.
        out: The CORPUS to write. `recipe`, `settings` and `overwrite` are as in `run`.
        format: A reader's name, such as "csv" or "zim". By default it is recognised.
        text_column, image_column: A table's columns, if they have unusual names.
        encoding: Of text that is not UTF-8.
        images: The folder of the source's pictures.
        exclude: Patterns of a folder's files to pass over, as in a .gitignore.
        download: Your email address, to fill `images` from Wikimedia for a dump.
        text_only: Keep no pictures.

    Returns:
        The numbers of `articles` and `images`, and of those `dropped` for each reason.

    Example:
        >>> ttn_fast.ingest("captions.csv", "out/corpus", images="Photos")["images"]
    """
    chosen = recipes.resolve(recipe, settings)
    options = _read_options(format, text_column, image_column, encoding, images, exclude, text_only)
    paths, shard = as_paths(sources), Shard.from_environment()
    _download(paths, Path(out), chosen, options, download, overwrite)
    return ingesting.ingest(paths, out, chosen.ingest, options, overwrite, shard)


def fit_topics(
    corpus: PathLike,
    out: PathLike,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit the text encoder, by default LDA, and store every article's topics.

    Args:
        corpus, out: The CORPUS to read, and the TARGETS to write. The other arguments are `run`'s.

    Returns:
        The size of the `vocabulary`, and the top words of each of the `topics`.

    Example:
        >>> ttn_fast.fit_topics("out/corpus", "out/targets", settings={"topics.count": 100})["topics"][0]
    """
    from ttn_fast.text import fit

    chosen = recipes.resolve(recipe, settings)
    if stored := _targets_of(Path(corpus), Path(out)):
        begun = recipes.as_begun(chosen, stored.settings, recipes.asked(recipe, settings))
        # New defaults alone never replace topics, not even with `overwrite`, as a long run may depend on them.
        topics = replace(begun.topics, count=begun.topics.count_for(stored.summary["articles"]))
        chosen = begun if topics == TopicSettings.stored(stored.settings) else chosen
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
    """Train the network, or resume the run that `out` holds. Under torchrun, the ranks share each batch.

    Args:
        targets, out: The TARGETS to learn, and the MODEL to write. The other arguments are `run`'s.

    Returns:
        The `steps`, the last `loss` and `held_out_loss`, and `images_per_second`.

    Example:
        >>> ttn_fast.train_model("out/targets", "out/model", settings={"train.steps": 1000})["held_out_loss"]
    """
    config, why = choose_run(targets, recipe, settings, device, seed, None if overwrite else Path(out))

    from ttn_fast.train.run import train

    if not is_follower():
        logger.info(f"Recipe: {config.recipe} ({why}).")
    return train(config, out, overwrite) | {"recipe": config.recipe}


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
    """The trainer's batches, before mixup and without end, for a training loop of your own.

    Args:
        loader: A value of `feed.loader`.
        start: The first step. The other arguments are `train_model`'s.

    Returns:
        Batches with `images` (or as `rgb`) and `targets` on the device, and the images' `ids` in the corpus.

    Example:
        >>> next(ttn_fast.batches("out/targets", recipe="paper")).images.shape
    """
    from ttn_fast.data.loaders import user_batches, with_targets

    if start < 0:
        raise InputError(f"start must be 0 or more, not {start}.")
    named_loader = {} if loader == "auto" else {"feed.loader": loader}
    config, _ = choose_run(targets, recipe, {**(settings or {}), **named_loader}, device, seed, None)
    chosen, _ = config.changed({"train.precision": "fp32"}).loader()
    loaded = with_targets(chosen, config.sampler().starting_at(start), config.targets, config.device)
    return user_batches(loaded, config.model.crop_size, config.origin())


def choose_run(
    targets: PathLike,
    recipe: PathLike | None,
    settings: Mapping[str, Any] | None,
    device: str,
    seed: int,
    resumed: Path | None,
) -> tuple[RunConfig, str]:
    """The run to train, and the reason for its recipe. A run in the folder `resumed` keeps its own."""
    from ttn_fast.text.targets import Targets

    opened = Targets(targets)  # before torch, which takes seconds to import

    from ttn_fast.train.resume import FREE_TO_CHANGE, started
    from ttn_fast.train.run import RunConfig
    from ttn_fast.utils.devices import choose_device

    on, (begun_as, stored) = choose_device(device), started(resumed) if resumed else (None, {})
    default, why = recipes.suited_to(len(opened.corpus), has_gpu=on.type == "cuda")
    if begun_as in recipes.RECIPES and begun_as != default:
        default, why = str(begun_as), "this run was started with it"
    if default == recipes.PAPER.name and not recipes.are_the_papers(opened.artefact.settings):
        default, why = recipes.PAPER_NETWORK.name, f"{why}; the topics are not the paper's"
    chosen = recipes.resolve(recipe, settings, default)
    given = recipes.asked(recipe, settings)
    if stored:
        chosen = recipes.as_begun(chosen, stored, given | FREE_TO_CHANGE)
    elif chosen.model.is_pretrained and given.isdisjoint(recipes.SIZES):
        own_size = hub.own_size(hub.find_backbone(chosen.model.backbone))
        chosen = chosen.changed(dict(zip(recipes.SIZES, own_size, strict=True)))
    why = why if chosen.name == default else "model.backbone names a pretrained model"
    config = RunConfig(opened, chosen.name, chosen.model, chosen.feed, chosen.train, on, checked_seed(seed))
    return config, "as asked" if recipes.names_one(recipe) else why


def _read_options(
    format: str | None,
    text_column: str | None,
    image_column: str | None,
    encoding: str | None,
    images: PathLike | None,
    exclude: str | Iterable[str],
    text_only: bool = False,
) -> ReadOptions:
    folder, patterns = Path(images) if images else None, (exclude,) if isinstance(exclude, str) else tuple(exclude)
    return ReadOptions(format, text_column, image_column, encoding, text_only, folder, exclude=patterns)


def _download(
    paths: Sequence[Path], out: Path, recipe: recipes.Recipe, options: ReadOptions, contact: str | None, overwrite: bool
) -> None:
    if contact is not None:
        from ttn_fast.sources.download import download_images

        download_images(paths, out, options, contact, recipe.ingest, recipe.download, overwrite)


def _check_later_stages(recipe: recipes.Recipe, model: Path, device: str, seed: int) -> None:
    """Refuse now, and not after hours of ingest."""
    import torch

    from ttn_fast.models.factory import new_network
    from ttn_fast.text import text_encoder
    from ttn_fast.text.words import stop_words
    from ttn_fast.utils.devices import choose_device

    choose_device(device)
    checked_seed(seed)
    if text_encoder(recipe.topics.method).metric != "kl" and recipe.train.loss == "kl":
        raise InputError(f"train.loss=kl needs LDA's topics, not {recipe.topics.method}'s vectors. Leave one out.")
    if (language := recipe.topics.language) != "auto":
        stop_words(language)
    if (model / MANIFEST).exists():
        return
    if recipe.model.is_timm:  # only building it shows whether it exists, and takes that size
        new_network(recipe.model, torch.full([2], 0.5), seed)
    is_clip_like = recipe.model.is_pretrained and hub.has_text_tower(hub.find_backbone(recipe.model.backbone))
    is_known = not language == recipe.model.text_encoder == "auto"  # or else the corpus's language chooses the encoder
    if recipe.model.joint and not is_clip_like and is_known and (name := hub.sentence_encoder(recipe.model, language)):
        hub.find_backbone(name, called="model.text_encoder")


def _targets_of(corpus: Path, folder: Path) -> Artefact | None:
    """By the manifests alone: fitting checks the corpus's files, and names what is wrong with them."""
    with suppress(InputError, OSError):
        stored, source = Artefact.read_manifest(folder), Artefact.read_manifest(corpus)
        if stored.kind == "targets" and stored.inputs["corpus"]["fingerprint"] == source.fingerprint:
            return stored
    return None


def _finished_training(model: Path, corpus: Path) -> dict[str, Any]:
    """The results of `topics` and `train`, whatever their settings were, if the model is finished on that corpus."""
    with suppress(InputError):
        targets = (trained := Artefact.open(model, "model")).input("targets")
        if targets.input("corpus").path == corpus.resolve():
            return {"topics": targets.summary, "train": trained.summary}
    return {}


def _own_index(index: Path) -> Artefact | None:
    """The index, if it is as `run` made it. Remaking that for a model that has trained on loses nothing."""
    from ttn_fast.index.build import is_plain_index_of

    for corpus in index.with_name(UPDATED), index.with_name("corpus"):
        with suppress(InputError):
            stored = Artefact.open(index, "index")
            if stored.inputs["model"].get("path") == "../model" and is_plain_index_of(corpus, stored):
                return stored
    return None
