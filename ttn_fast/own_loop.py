"""For a training loop of one's own on `ttn_fast.batches`: a network to start from, and a MODEL of the trained one.

A MODEL holds no code, so its network is built again from its settings. Before it is published, it is loaded as any
user would load it, and its outputs are compared with those of the network that was handed over.
"""

import copy
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ttn_fast.api import choose_run
from ttn_fast.config import recipes
from ttn_fast.config.settings import ModelSettings
from ttn_fast.data.loaders import Batch
from ttn_fast.errors import InputError
from ttn_fast.models.card import model_output
from ttn_fast.models.factory import RUN, WEIGHTS, load_network, new_network, save_network, save_trained_on
from ttn_fast.models.hub import refusing
from ttn_fast.models.losses import choose_loss
from ttn_fast.models.network import Network
from ttn_fast.models.plain import normalised
from ttn_fast.models.timm_classifier import NORMALISATION, TimmClassifier
from ttn_fast.storage.checksums import content_hash
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.text.text_model import copy_text_model
from ttn_fast.train.held_out import FIGURES
from ttn_fast.train.run import RunConfig
from ttn_fast.train.task import TopicTask
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger
from ttn_fast.utils.parallel import is_follower

Preprocess = Callable[[Batch], Tensor]

_PICTURES_COMPARED = 4
_TOLERANCE = 1e-4  # of the largest value. Our fused operators add float32 up in another order
_WITHOUT_JOINT = {"model.joint": 0, "model.text_encoder": "none"}  # `batches` has no texts to train that head on
_SAVABLE = (
    "A MODEL holds no code, so its network must come from `ttn_fast.create_network`, `ttn_fast.load` or "
    "`timm.create_model(name, num_classes=K)`, with no option or edit that changes its layers. For an architecture of "
    "your own, register a `Network` as docs/architecture.md describes. Until then, keep its weights with `torch.save`"
)


def create_network(
    targets: PathLike,
    *,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    seed: int = 0,
) -> Network:
    """The network that `train_model` would start from, without the joint head, for a training loop of your own.

    Args:
        targets, recipe, settings, device, seed: As for `batches`. Give both the same.

    Returns:
        A float32 `torch.nn.Module` in training mode, from `batch.images` to logits. They suit `sigmoid_cross_entropy`,
        or a softmax if you set `train.loss` to "kl".

    Example:
        >>> network = ttn_fast.create_network("out/targets", recipe="small")
    """
    config, _ = choose_run(targets, recipe, settings, device, seed, None)
    is_kl = config.train.loss == "kl" and "train.loss" in recipes.asked(recipe, settings)
    loss = choose_loss(config.model, config.targets.artefact, "kl" if is_kl else "sigmoid")
    network = new_network(config.model.changed(_WITHOUT_JOINT), config.mean_targets, config.seed, loss)
    return network.to(config.device).train()


def save_model(
    network: nn.Module,
    batch: Batch,
    out: PathLike,
    *,
    preprocess: Preprocess | None = None,
    loss: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Save a network that you trained on `batches` as a MODEL, if that gives the same outputs. Yours is not changed.

    Args:
        network: From `create_network`, `load` or `timm.create_model`. DDP, `torch.compile` or an EMA may wrap it.
        batch: Any of those that it trained on. It tells the targets, the pictures' size, and which were held out.
        out: The MODEL to write. `overwrite` replaces another.
        preprocess: For a timm model, how your loop makes its input of a batch: `lambda batch: batch.images`, or a
            normalisation such as `lambda batch: 2 * batch.rgb - 1`. It becomes part of the MODEL.
        loss: "sigmoid" or "kl", whichever made probabilities of the logits: sigmoids or a softmax. By default the
            network's own, and "sigmoid" for a timm model.

    Returns:
        The `held_out_loss` and `held_out_recall`, beside `baseline_loss` and `chance_recall`. Of several ranks, only
        the first writes, and the others return `{}` at once.

    Example:
        >>> ttn_fast.save_model(network, batch, "out/own-model")["held_out_loss"]
    """
    if loss not in (None, "sigmoid", "kl"):
        raise InputError(f'loss must be "sigmoid" or "kl", not {loss!r}.')
    if not isinstance(batch, Batch):
        raise InputError(
            "save_model takes the network, a batch from `ttn_fast.batches`, and the folder to write. In the place of "
            f"the batch it got a {type(batch).__name__}."
        )
    config, network = RunConfig.from_origin(batch.origin, batch.images.device), _unwrapped(network)
    if is_follower() or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        return {}
    if isinstance(network, Network) and preprocess:
        raise InputError("preprocess is for a timm model. This network takes `batch.images` as they are: leave it out.")
    loss = loss or ("kl" if isinstance(network, Network) and network.loss.name == "kl" else "sigmoid")
    few = _holding(batch, batch.images[:_PICTURES_COMPARED])
    with refusing("The network cannot be saved", _SAVABLE), torch.no_grad(), torch.random.fork_rng(devices=[]):
        theirs = copy.deepcopy(network).to("cpu", torch.float32).eval()
        if not all(tensor.isfinite().all() for tensor in theirs.parameters()):
            raise InputError("The network holds numbers that are not finite, so its training diverged.")
        ours = _resized(theirs, config) if isinstance(theirs, Network) else _from_timm(theirs, few, preprocess, config)
        expected = theirs((preprocess(few) if preprocess else few.images).cpu())
    if (outputs := expected.shape[1]) != (wanted := batch.targets.shape[1]):
        raise InputError(f"The network has {outputs:,} outputs, and the targets have {wanted:,} numbers each.")
    return _publish(ours, loss, config, few.images.cpu(), expected, out, overwrite)


def _unwrapped(network: nn.Module) -> nn.Module:
    """`torch.compile` keeps it as `_orig_mod`, and DDP and the moving averages of torch and timm as `module`."""
    if not isinstance(network, nn.Module):
        raise InputError(f"save_model takes the network itself, a torch.nn.Module, and not a {type(network).__name__}.")
    children = dict(network.named_children())
    if list(children) != ["module"] and list(children) != ["_orig_mod"]:
        return network
    if not type(network).__module__.startswith(("torch.", "timm.")):  # a user's own may compute something more
        return network
    return _unwrapped(*children.values())


def _holding(batch: Batch, images: Tensor) -> Batch:
    return replace(batch, images=images.detach(), targets=batch.targets[: len(images)], ids=batch.ids[: len(images)])


def _sizes(config: RunConfig) -> dict[str, int]:
    return {name: value for name, value in config.model.by_name().items() if name in recipes.SIZES}


def _resized(network: Network, config: RunConfig) -> Network:
    """It is to see pictures as it last trained on them."""
    if network.joint:
        logger.warning("The joint head is left out, as `batches` has no texts to keep it in step with the trunk.")
    network.settings, network.joint = network.settings.changed(_WITHOUT_JOINT | _sizes(config)), None
    return network


def _from_timm(model: Any, batch: Batch, preprocess: Preprocess | None, config: RunConfig) -> Network:
    if not (architecture := getattr(model, "pretrained_cfg", {}).get("architecture")):
        raise InputError(f"This {type(model).__name__} cannot be saved. {_SAVABLE}.")
    if not preprocess:
        raise InputError(
            "Say what your loop gives this timm model, as the MODEL must give it the same. For the images as they "
            "come, add `preprocess=lambda batch: batch.images`; or else your normalisation, such as "
            "`preprocess=lambda batch: 2 * batch.rgb - 1`."
        )
    normalisation = _normalisation(preprocess, batch)
    classifier = model.get_classifier()  # a distilled model has two
    heads = nn.ModuleList(classifier if isinstance(classifier, tuple) else [classifier])
    layers = [layer for layer in heads.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if len(layers) != 1:
        raise InputError(f"The classifier of this {architecture} has {len(layers)} layers, and needs one. {_SAVABLE}.")
    weight, bias = layers[0].weight.flatten(1), layers[0].bias
    own = {"model.backbone": architecture, "model.pretrained": False, "model.hidden": weight.shape[1]}
    network = TimmClassifier(ModelSettings().changed(own | _sizes(config) | {"model.dropout": 0.0}), len(weight))
    weights = {f"timm.{name}": tensor for name, tensor in model.state_dict().items()}
    weights |= {"fc8.weight": weight, "fc8.bias": weight.new_zeros(len(weight)) if bias is None else bias}
    weights[NORMALISATION] = normalisation
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    return network


def _normalisation(preprocess: Preprocess, batch: Batch) -> Tensor:
    """`preprocess` as a matrix for `normalised`, read off what it makes of plain colours."""

    def of_colour(bgr: Tensor) -> Tensor:
        images = torch.zeros_like(batch.images) + bgr.to(batch.images)[:, None, None]
        return preprocess(_holding(batch, images))[0, :, 0, 0].cpu()

    with refusing("preprocess failed", "It takes a batch, and returns the network's input"):
        given = preprocess(batch).cpu()
        if given.shape != batch.images.shape or given.dtype != torch.float32:
            raise InputError(
                f"preprocess must keep the images' shape and type, {list(batch.images.shape)} in float32, and it gave "
                f"{list(given.shape)} in {given.dtype}. For another size, set model.crop_size in `batches`."
            )
        offsets, step = of_colour(torch.zeros(3)), 128
        matrix = torch.stack([*((of_colour(step * unit) - offsets) / step for unit in torch.eye(3)), offsets], 1)
    if not _difference(normalised(batch.images.cpu(), matrix), given) <= _TOLERANCE:
        raise InputError(
            "preprocess does more than reorder, scale and shift the colours, which is all that a MODEL can store. "
            "Leave augmentation out of it."
        )
    return matrix


def _difference(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def _publish(
    network: Network, loss: str, config: RunConfig, images: Tensor, expected: Tensor, out: PathLike, overwrite: bool
) -> dict[str, Any]:
    source, corpus = config.targets.artefact, config.targets.corpus
    choose_loss(network.settings, source, loss)  # refuses one that does not suit the targets
    with model_output(out, overwrite, [source.path, corpus.artefact.path]) as output:
        if (output.path / RUN).exists():  # its checkpoints and log would pass for this model's
            raise InputError(f"{out} holds a run of `ttn train`. Choose another folder.")
        with open_output(output.staging / "trial", "model", False, []) as trial:
            save_network(network, network.state_dict(), trial.staging)
            copy_text_model(source, trial.staging)
            save_trained_on(corpus, config.images[0], trial.staging, network.seen)
            settings = {"train.loss": loss, "feed.held_out": config.feed.held_out, "seed": config.seed}
            inputs = {"targets": source.fingerprint, "corpus": corpus.artefact.fingerprint}
            inputs["weights"] = content_hash(trial.staging / WEIGHTS)[:32]
            plan = Plan(network.settings.by_name() | settings, inputs, {"targets": source.path})
            if finished := output.up_to_date(plan):
                return finished.summary
            saved = trial.publish(plan, {})
        with refusing("The network cannot be built again from its settings", _SAVABLE), torch.no_grad():
            with torch.random.fork_rng(devices=[]):
                loaded = load_network(saved)
            difference = _difference(loaded(images), expected)
        if not difference <= _TOLERANCE:
            raise InputError(f"Built again, the network gives other outputs, by up to {difference:.2%}. {_SAVABLE}.")
        summary = _summary(loaded, config, network.seen)
        for name in saved.files:
            saved.file(name).rename(output.staging / name)
        shutil.rmtree(saved.path)
        return output.publish(plan, summary).summary


@torch.no_grad()
def _summary(network: Network, config: RunConfig, seen: np.ndarray) -> dict[str, Any]:
    images, held_out = config.images
    held_out = held_out[~np.isin(config.targets.corpus.hashes_of(held_out), seen)]
    loader, _ = config.changed({"feed.loader": "cpu", "train.precision": "fp32"}).loader()
    guess = network.loss.best_logits(config.guess)
    task = TopicTask(config.targets, loader, config.sampler(), held_out, False, device=config.device, guess=guess)
    figures = task.evaluate(network.to(config.device))
    if figures and not figures["held_out_loss"] < figures["baseline_loss"]:
        logger.warning(
            f"On the held-out pictures its loss is {figures['held_out_loss']:.3f}, and always guessing the mean target "
            f"scores {figures['baseline_loss']:.3f}. It has learned too little or has memorised, or else `preprocess` "
            "or `loss` is not what your loop used."
        )
    summary = {"own_loop": True, "images": len(images), "images_held_out": len(held_out)}
    pretrained = {"pretrained": network.settings.backbone} if network.settings.is_pretrained else {}
    return summary | {name: figures.get(name) for name in (*FIGURES, "articles_held_out")} | pretrained
