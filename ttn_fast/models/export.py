"""`ttn export`: a MODEL's image side, for use without ttn-fast."""

import json
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ttn_fast.config.settings import CAFFENET, JOINT, PRETRAINED, TIMM, ModelSettings
from ttn_fast.errors import InputError, require
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.models import plain
from ttn_fast.models.factory import WEIGHTS, load_network, save_tensors
from ttn_fast.models.losses import LOSSES, choose_loss
from ttn_fast.models.network import Network
from ttn_fast.models.pretrained import PretrainedNet
from ttn_fast.models.published import name_of, open_trained
from ttn_fast.models.timm_classifier import TimmClassifier
from ttn_fast.models.timm_net import TimmNet
from ttn_fast.storage.artefact import FORMAT_1, MANIFEST, Artefact
from ttn_fast.storage.output import Plan, open_output
from ttn_fast.utils.files import PathLike, atomic, write_json

_OUTPUTS = ("prob", "fc7", "fc6", "pool5")
_PLAIN_LOSSES = LOSSES["sigmoid"], LOSSES["signed-sigmoid"], LOSSES["kl"]
_OPSET = 18
_MOST_ONNX_BYTES = 3 * 2**29  # beyond this, the exporter no longer writes one file


def export_model(model: PathLike, out: PathLike, *, format: str = "onnx", overwrite: bool = False) -> dict[str, Any]:
    """Write one ONNX file, or a folder that `torch.hub.load` opens. Both state their preprocessing.

    Args:
        model: A MODEL's folder, or its name on Hugging Face.
        out: The file for the `format` "onnx", or the folder for "torch". `overwrite` replaces it.

    Returns:
        Its `input`, `outputs` and `preprocessing`, and the `measure` to compare `prob` by.

    Example:
        >>> ttn_fast.export_model("out/model", "model.onnx")["outputs"]
    """
    if format not in ("onnx", "torch"):
        raise InputError(f"--format must be onnx or torch, not {format!r}.")
    trained = open_trained(model)
    settings = ModelSettings.stored(trained.settings)
    if settings.spec not in (CAFFENET, PRETRAINED, TIMM) or choose_loss(settings, trained) not in _PLAIN_LOSSES:
        raise InputError(
            f"{settings.backbone}, with this loss, has no plain PyTorch form in models/plain.py to export."
        )
    config = (_write_onnx if format == "onnx" else _write_torch)(trained, Path(out), overwrite)
    facts = {key: config[key] for key in ("input", "outputs", "preprocessing", "measure")}
    return {"format": format, "path": str(out)} | facts | trained.provenance


def _write_torch(trained: Artefact, out: Path, overwrite: bool) -> dict[str, Any]:
    with open_output(out, "export", overwrite, reads=[trained.path]) as output:
        network = load_network(trained)
        plan, config = Plan({}, {"model": trained.fingerprint}), _config(network, trained)
        if not output.up_to_date(plan):
            shutil.copyfile(plain.__file__, output.staging / "hubconf.py")
            save_tensors(_image_side(network), output.staging / WEIGHTS)
            write_json(output.staging / "config.json", config)
            output.publish(plan, {})
    return config


def _write_onnx(trained: Artefact, out: Path, overwrite: bool) -> dict[str, Any]:
    require("onnx", "--format onnx", "onnx", "onnxscript")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name the file to write, such as {out / 'model.onnx'}.")
    if out.resolve() in [(trained.path / name).resolve() for name in (*trained.files, MANIFEST)]:
        raise InputError(f"--out {out} is part of the model. Choose another.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or add --overwrite.")
    if trained.files[WEIGHTS] > _MOST_ONNX_BYTES:
        raise InputError(
            f"{name_of(trained)} has over 1.5 GiB of weights, too much for one ONNX file. Use --format torch."
        )
    network = load_network(trained)
    config = _config(network, trained)
    (standalone := plain.TextTopicNet(config)).load_state_dict(_image_side(network))

    program = _traced(standalone)
    program.model.doc_string = config["preprocessing"]
    stated = {key: value for key, value in config.items() if key != "pretrained"}
    program.model.metadata_props.update({"preprocessing": config["preprocessing"], "ttn-fast": json.dumps(stated)})
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as temporary:
        program.save(temporary, external_data=False)
    return config


def _image_side(network: Network) -> dict[str, Tensor]:
    weights = network.state_dict()
    return {name: weights[name] for name in weights if name.startswith("joint.image.") or not name.startswith("joint.")}


class _EveryLayer(nn.Module):
    def __init__(self, network: plain.TextTopicNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self.network.layers(pixels).__getitem__, self.network.config["outputs"]))


def _traced(network: plain.TextTopicNet) -> Any:
    side, log = network.config["image_size"], logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own deprecations
            program: Any = torch.onnx.export(
                _EveryLayer(network).eval(),
                (torch.zeros(2, side, side, 3, dtype=torch.uint8),),
                input_names=["pixels"],
                output_names=list(network.config["outputs"]),
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot write this backbone as ONNX: {cause}. Use --format torch.") from None
    finally:
        log.setLevel(level)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _config(network: Network, trained: Artefact) -> dict[str, Any]:
    settings = network.settings
    side, black = settings.image_size, torch.zeros(1, 3, settings.crop_size, settings.crop_size)
    outputs = [*_OUTPUTS, *[JOINT] * bool(network.joint)]
    with torch.no_grad():
        widths = {name: values.shape[1] for name, values in network.features_of(black, outputs).items()}
    return {
        "format": FORMAT_1,
        "model": trained.fingerprint,
        "input": {"name": "pixels", "dtype": "uint8", "shape": ["batch", side, side, 3]},
        "outputs": {name: widths[name] for name in outputs},
        "preprocessing": (
            f"Open the picture upright, as sRGB on white, and squash it to {side}x{side} (bicubic, antialiased, no "
            f"crop). Give it as uint8 RGB, [batch, {side}, {side}, 3]. Cropping and normalising happen inside."
        ),
        "measure": network.loss.metric,
        "loss": network.loss.name,
        **{name.removeprefix("model."): value for name, value in settings.by_name().items()},
        "mean_bgr": MEAN_BGR,
        "fc6_inputs": getattr(network, "fc6", network.fc8).in_features,
        "topics": network.fc8.out_features,
        "pretrained": network.backbone.description if isinstance(network, PretrainedNet) else None,
        "timm": network.architecture if isinstance(network, TimmNet) else None,
        "timm_classifier": isinstance(network, TimmClassifier),
    }
