"""timm architectures from scratch, on tiny ones: a ResNet, which has batch norm, and a ViT."""

import copy

import layouts
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from drawn_voc import draw_voc
from runs import EVERY_STEP, assert_same_run
from safetensors.torch import load_file
from tiny import TIMM, read_jsonl
from torch import nn

import ttn_fast
from ttn_fast.config.recipes import RECIPES, resolve
from ttn_fast.config.settings import JOINT, LAYERS
from ttn_fast.kernels import convolve
from ttn_fast.models.factory import new_network
from ttn_fast.models.operators import TrainingOperators
from ttn_fast.sources.jpeg import squash
from ttn_fast.train.trainer import Trainer

RESNET, VIT = (TIMM | {"model.backbone": name} for name in ("test_resnet", "test_vit"))
BOTH = pytest.mark.parametrize("settings", [RESNET, VIT], ids=["resnet", "vit"])


def network_of(settings):
    return new_network(resolve(None, settings).model, torch.full((6,), 1 / 6), seed=0)


@pytest.fixture(
    scope="module", params=[RESNET | {"train.batch_size": 8}, VIT | {"train.loss": "kl"}], ids=["resnet", "vit, kl"]
)
def model(request, work, tmp_path_factory):
    out = tmp_path_factory.mktemp("timm")
    ttn_fast.train_model(work / "targets", out, settings=request.param | {"train.steps": 100}, device="cpu")
    return out


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def operators_behind(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return [node.name() for node in found]


@pytest.mark.parametrize(
    ("options", "is_winograd"),
    [
        ({}, True),
        ({"bias": False, "groups": 2}, True),
        ({"stride": (1, 2)}, False),
        ({"dilation": 2}, False),
        ({"padding": (1, 0)}, False),
        ({"padding": "same"}, False),
        ({"kernel_size": (3, 1)}, False),
    ],
)
def test_only_a_plain_convolution_is_winograds(options, is_winograd):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(64, 192, **{"kernel_size": 3, "padding": 1} | options), torch.randn(16, 64, 8, 8)
    exact = copy.deepcopy(conv).double()
    with TrainingOperators():
        found = conv(x)
    assert ("_WinogradBackward" in operators_behind(found)) == is_winograd
    for y in (found, expected := exact(x.double())):
        y.square().mean().backward()
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    for ours, theirs in zip(conv.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


def test_a_resnet_computes_what_timms_own_does(monkeypatch):
    monkeypatch.setattr(convolve, "FEWEST_FILTERS", 1)
    network, plain = network_of(RESNET), timm.create_model("test_resnet", num_classes=0)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.ones_(norm.weight)  # a block's last starts at zero, which would hide its convolutions
    plain.double().load_state_dict(network.timm.state_dict())
    bgr = 64 * torch.randn(8, 3, 80, 80, generator=torch.Generator().manual_seed(0))
    found, expected = network.pool5(bgr), plain(bgr.flip(1).double() / 64)
    assert "_WinogradBackward" in operators_behind(found)
    assert network.timm.conv1[0].weight.is_contiguous(memory_format=torch.channels_last)
    for pool5 in (found, expected):
        pool5.square().mean().backward()
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    torch.testing.assert_close(network.timm.state_dict(), plain.state_dict(), atol=1e-4, rtol=0, check_dtype=False)
    for ours, theirs in zip(network.timm.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.02 * theirs.grad.norm()  # a ReLU may fall on the other side


@pytest.mark.parametrize(("default", "crop_size"), [("small", 112), ("paper", 224)])
def test_it_takes_the_recipe_of_a_caffenet(default, crop_size):
    recipe = resolve(None, {"model.backbone": "resnet18", "model.pretrained": False}, default)
    assert (recipe.name, recipe.train, recipe.model.crop_size) == (default, RECIPES[default].train, crop_size)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.backbone": "resnet_18"}, "no architecture resnet_18. Did you mean resnet18?"),
        ({"model.crop_size": 72}, "multiple of 16 .* such as 80"),
        ({"train.loss": "kl", "topics.method": "glove"}, "train.loss=kl needs LDA's topics"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_ingest(changes, message, source, tmp_path):
    with pytest.raises(ttn_fast.InputError, match=message):
        ttn_fast.run(source, tmp_path / "out", settings=VIT | changes, device="cpu")
    assert not (tmp_path / "out").exists()


def test_muon_takes_only_the_weights_that_mix_channels():
    vit, depthwise = (network_of(VIT | {"model.backbone": name}) for name in ("test_vit", "test_efficientnet"))
    assert {"timm.blocks.0.attn.qkv.weight", "timm.patch_embed.proj.weight", "fc6.weight"} <= set(vit.hidden_weights())
    assert not {"timm.cls_token", "timm.pos_embed"} & set(vit.hidden_weights())
    filters = {name for name, weight in depthwise.named_parameters() if weight.ndim == 4}
    assert filters - set(depthwise.hidden_weights()) == {name for name in filters if "conv_dw" in name} != set()


def test_it_learns_with_every_weight_and_statistic(model):
    last, trained = read_jsonl(model / "metrics.jsonl")[-1], load_file(model / "model.safetensors")
    assert last["held_out_loss"] < 0.8 * last["baseline_loss"]
    start = network_of(RESNET if "timm.bn1.running_mean" in trained else VIT).state_dict()
    assert [name for name in start if start[name].equal(trained[name])] == []


@pytest.mark.parametrize("settings", [RESNET, VIT | {"train.precision": "bf16", "train.optimizer": "adamw"}])
def test_it_resumes_to_the_same_bits(work, tmp_path, settings):
    same = {"train.schedule": "step", "train.crop_scale": 0.5, "train.batch_size": 4, "train.keep": "last"}
    for name, steps in ("whole", 4), ("resumed", 2), ("resumed", 4):
        chosen = EVERY_STEP | settings | same | {"train.steps": steps}
        ttn_fast.train_model(work / "targets", tmp_path / name, settings=chosen, device="cpu")
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@BOTH
def test_compiled_as_one_graph_it_learns_the_same(monkeypatch, settings):
    graphs, real = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    batch, found = (64 * torch.randn(2, 3, 80, 80), torch.eye(6)[:2]), []
    for compiles in (False, True):
        train = resolve("paper", settings | {"train.compile": compiles}).train
        trainer = Trainer(network_of(settings), train, torch.device("cpu"), torch.float32)
        for _ in range(2):
            trainer.step(*batch, learning_rate=0.01)
        found.append(trainer.weights())
    assert len(graphs) == 1
    torch.testing.assert_close(*found)


def test_its_exports_give_what_it_embeds(model, tmp_path):
    photos = [layouts.saved(tmp_path / f"{subject}.jpg", subject, 0) for subject in layouts.CLASSES]
    for photo, own in zip(photos, pixels := np.empty((3, 96, 96, 3), np.uint8), strict=True):
        squash(photo.read_bytes(), own)
    ttn_fast.export_model(model, tmp_path / "plain", format="torch")
    plain = torch.hub.load(str(tmp_path / "plain"), "model", source="local").layers(torch.from_numpy(pixels))
    loaded, layers = ttn_fast.load(model, device="cpu", precision="fp32"), [*LAYERS, JOINT]
    exports = [{layer: plain[layer].detach() for layer in layers}]
    if "timm.cls_token" in load_file(model / "model.safetensors"):  # tracing is slow, and a ViT is the harder
        ttn_fast.export_model(model, tmp_path / "net.onnx")
        outputs = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(layers, {"pixels": pixels})
        exports.append(dict(zip(layers, outputs, strict=True)))
    for layer in layers:
        ours = loaded.embed_images(photos, layer)
        for exported in exports:
            np.testing.assert_allclose(exported[layer], ours, atol=1e-4 * np.abs(ours).max(), err_msg=layer)


def test_its_index_is_searched(ttn, model, tmp_path):
    for subject in layouts.CLASSES:
        layouts.saved(tmp_path / "photos" / f"{subject}.jpg", subject, 0)
    assert ttn("embed", model, tmp_path / "photos", "--out", tmp_path / "index").status == 0
    assert "space.jpg" in str(ttn("search", tmp_path / "index", "--text=planet orbit", "--json").json["results"][0])


def test_every_evaluation_takes_it_but_detection(ttn, model, source, tmp_path):
    svm = ttn("eval", "voc-svm", model, layouts.voc(tmp_path / "scenes"), "--untrained", "--json").json["map"]
    assert list(svm) == ["max5", "pool5", "fc6", "fc7"]
    assert min(svm.values()) > 80
    assert ttn("eval", "pairs", model, source).status == 0
    assert ttn("eval", "wikipedia", model, layouts.wikipedia(tmp_path / "wikipedia")).status == 0

    voc, short = draw_voc(tmp_path / "voc", 4, 2), ["--set=train.steps=2", "--set=train.batch_size=4"]
    (run,) = ttn("eval", "voc-finetune", model, voc, *short, "--json").json["runs"].values()
    before, after = load_file(model / "model.safetensors"), load_file(f"{run['folder']}/tuned.safetensors")
    assert not any(before[name].equal(after[name]) for name in after if "running_mean" in name or "qkv.weight" in name)
    refused = ttn("eval", "voc-detect", model, voc)
    assert (refused.status, "pools from a CaffeNet's conv5" in refused.err) == (2, True)
