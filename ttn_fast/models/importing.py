"""`ttn import`: a CaffeNet's .caffemodel as a MODEL with no text side."""

import math
from typing import Any

import torch
from torch import Tensor

from ttn_fast.config.settings import ModelSettings
from ttn_fast.errors import InputError
from ttn_fast.models.caffemodel import Layer, read_layers
from ttn_fast.models.caffenet import CaffeNet
from ttn_fast.models.card import model_output
from ttn_fast.models.factory import RUN, WEIGHTS, save_tensors
from ttn_fast.storage.artefact import content_hash
from ttn_fast.storage.output import Plan
from ttn_fast.utils.files import PathLike, existing
from ttn_fast.utils.log import logger

_NAMES = ("conv1", "conv2", "conv3", "conv4", "conv5", "fc6", "fc7", "fc8")

_Step = tuple[str, dict[str, float]]  # a layer's type, and its options where they are not Caffe's defaults
_RELU: _Step = "ReLU", {}
_POOL: _Step = "Pooling", {"kernel_size": 3, "stride": 2}
_LRN: _Step = "LRN", {"alpha": 1e-4}
_DENSE: _Step = "InnerProduct", {}
_CAFFENET: list[_Step] = [
    ("Convolution", {"stride": 4}), _RELU, _POOL, _LRN,
    ("Convolution", {"pad": 2, "group": 2}), _RELU, _POOL, _LRN,
    ("Convolution", {"pad": 1}), _RELU,
    ("Convolution", {"pad": 1, "group": 2}), _RELU,
    ("Convolution", {"pad": 1, "group": 2}), _RELU, _POOL,
    _DENSE, _RELU, _DENSE, _RELU, _DENSE,
]  # fmt: skip
_DEFAULTS = {"stride": 1, "group": 1, "dilation": 1, "local_size": 5, "alpha": 1, "beta": 0.75, "k": 1}  # or else 0
_WITHOUT_EFFECT = ("Dropout", "Split", "Flatten")


def import_model(file: PathLike, out: PathLike, *, overwrite: bool = False) -> dict[str, Any]:
    """Make a MODEL of a CaffeNet's .caffemodel. It embeds and searches images, and has no text side.

    Args:
        file, out: The .caffemodel, and the MODEL to write. `overwrite` replaces another.

    Returns:
        The MODEL's summary.

    Example:
        >>> ttn_fast.import_model("caffenet.caffemodel", "model")
    """
    path = existing(file)
    with model_output(out, overwrite, reads=[path]) as output:
        if (output.path / RUN).exists():  # its checkpoints and log would pass for the imported model's
            raise InputError(f"{out} holds a training run. Choose another --out, or delete that one.")
        layers = read_layers(path)
        try:
            settings, weights = _as_caffenet(layers)
        except InputError as why:
            raise InputError(f"{path} cannot be imported: {why} Only CaffeNet can be, at any widths.") from None
        plan = Plan(settings.by_name() | {"seed": 0}, {"caffemodel": content_hash(path)[:32]})
        if finished := output.up_to_date(plan):
            return finished.summary
        save_tensors(weights, output.staging / WEIGHTS)
        names = [layer.name for layer in layers if layer.blobs]
        summary = {"imported_from": path.name, "layers": dict(zip(_NAMES, names, strict=True))}
        counts = {"outputs": len(weights["fc8.bias"]), "parameters": sum(map(torch.numel, weights.values()))}
        return output.publish(plan, summary | counts).summary


def _as_caffenet(layers: list[Layer]) -> tuple[ModelSettings, dict[str, Tensor]]:
    """Layers count by their order, as fine-tuning renames them."""
    places = [place for place, layer in enumerate(layers) if layer.blobs]
    if len(places) != len(_NAMES):
        raise InputError(f"it has {len(places)} layers with weights, and CaffeNet has {len(_NAMES)}.")
    _check_steps([layer for layer in layers[places[0] : places[-1] + 1] if layer.type not in _WITHOUT_EFFECT])

    weighted = [layers[place] for place in places]
    c1, c2, c3, c4, c5, hidden, _, outputs = (layer.blobs[-1].size for layer in weighted)
    for layer in weighted:
        if len(layer.blobs) != 2:
            raise InputError(f"{layer.name} does not have one blob of weights and one of biases.")
    settings, weights = ModelSettings(channels=(c1, c2, c3, c4, c5), hidden=hidden), {}
    with torch.device("meta"):
        wanted = CaffeNet(settings, outputs).state_dict()
    for name, layer in zip(_NAMES, weighted, strict=True):
        for key, blob in zip((f"{name}.weight", f"{name}.bias"), layer.blobs, strict=True):
            shape = wanted[key].shape
            if [n for n in blob.shape if n != 1] != [n for n in shape if n != 1]:  # older blobs always have 4 axes
                raise InputError(f"{layer.name} has the shape {list(blob.shape)}, where {key} is {list(shape)}.")
            weights[key] = torch.from_numpy(blob).reshape(shape)
            if not weights[key].isfinite().all():
                raise InputError(f"{layer.name} holds numbers that are not finite, so its training diverged.")
    return settings, weights


def _check_steps(layers: list[Layer]) -> None:
    """AlexNet has the same weights' shapes, and would give wrong features in silence."""
    steps = _CAFFENET
    if len(layers) == len(_NAMES):
        logger.warning("The file lists only its weights, so the layers between them are taken to be CaffeNet's.")
        steps = [step for step in steps if step[0] in ("Convolution", "InnerProduct")]
    for layer, (kind, wanted) in zip(layers, steps, strict=False):
        if layer.type != kind and layer.type:
            raise InputError(f"{layer.name} is {layer.type}, where CaffeNet has {kind}.")
        for option in (layer.options | wanted) if layer.options is not None else ():
            default = _DEFAULTS.get(option, 0)
            for value in (layer.options or {}).get(option, [default]):
                if not math.isclose(value, ours := wanted.get(option, default), rel_tol=1e-6):
                    raise InputError(f"{layer.name} has {option} {value:g}, where CaffeNet has {ours:g}.")
    if len(layers) != len(steps):
        raise InputError(f"it has {len(layers)} layers from conv1 to fc8, and CaffeNet has {len(steps)}.")
