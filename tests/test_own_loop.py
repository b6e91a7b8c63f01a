"""Networks that users train on `batches` themselves, saved as a MODEL."""

import copy
import itertools

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from tiny import TINY, contents, read_jsonl
from torch import nn

import ttn_fast
from ttn_fast import InputError
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR

SETTINGS = TINY | {"feed.held_out": 0.3}
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def as_they_come(batch):
    return batch.images


def as_for_imagenet(batch):
    return (batch.rgb - MEAN) / DEVIATION


def resnet(**options):
    torch.manual_seed(0)
    return timm.create_model("test_resnet", **{"num_classes": 6} | options)


def trained(network, targets, steps, preprocess=as_they_come):
    optimiser = torch.optim.AdamW(network.parameters(), 1e-2)
    for batch in itertools.islice(ttn_fast.batches(targets, settings=SETTINGS, device="cpu", seed=3), steps):
        optimiser.zero_grad()
        ttn_fast.sigmoid_cross_entropy(network(preprocess(batch)), batch.targets).backward()
        optimiser.step()
    return batch


def assert_same_outputs(model, batch, network, preprocess=as_they_come):
    with torch.no_grad():
        expected = copy.deepcopy(network).eval()(preprocess(batch))
        torch.testing.assert_close(ttn_fast.load(model, device="cpu").network(batch.images), expected)


@pytest.fixture(scope="module")
def batch(work):
    return next(ttn_fast.batches(work / "targets", settings=SETTINGS, device="cpu"))


@pytest.fixture(scope="module")
def saved(work, tmp_path_factory):
    network, out = resnet(drop_rate=0.1), tmp_path_factory.mktemp("own")
    ttn_fast.save_model(network, trained(network, work / "targets", 2), out, preprocess=as_they_come)
    return out


def test_what_a_loaded_network_had_trained_on_is_not_scored(work, batch, tmp_path):
    """`batch` holds out 18 pictures, and the model had trained on all but 9 of them."""
    summary = ttn_fast.save_model(ttn_fast.load(work / "model", device="cpu").network, batch, tmp_path / "model")
    before, after = (np.load(folder / "model/trained_on.npz")["hashes"] for folder in (work, tmp_path))
    assert (summary["images"], summary["images_held_out"]) == (42, 9)
    np.testing.assert_array_equal(after, before, strict=True)


def test_a_timm_models_card_asks_for_timm(saved):
    assert "its extra `pretrained`" in (saved / "README.md").read_text()


def test_our_network_learns_in_their_loop_and_is_searched(work, source, tmp_path):
    network = ttn_fast.create_network(work / "targets", settings=SETTINGS, device="cpu")
    batch = trained(network, work / "targets", 60)
    summary = ttn_fast.save_model(network, batch, model := tmp_path / "model")
    report = ttn_fast.write_report(model, tmp_path / "report.html", sample=1)
    assert (report["held_out"]["loss"], list(report["not_shown"])) == (summary["held_out_loss"], ["curves"])
    assert network.training
    assert summary["held_out_loss"] < summary["baseline_loss"]
    assert (summary["images"], summary["images_held_out"]) == (42, 18)
    assert_same_outputs(model, batch, network)
    assert "own loop" in (model / "README.md").read_text()

    ttn_fast.build_index(model, work / "corpus", tmp_path / "index", device="cpu")
    text = next(row["text"] for row in read_jsonl(source) if "sea-" in row["image"])
    found = ttn_fast.Searcher(tmp_path / "index").by_text(text, by="topics", k=5)["results"]
    assert sum("sea-" in each["name"] for each in found) >= 3
    assert ttn_fast.evaluate_pairs(model, work / "corpus", device="cpu")["images_trained_on"] == 42


def test_a_timm_model_keeps_its_normalisation_from_a_file_to_an_export(work, batch, source, tmp_path):
    network, model = resnet(), tmp_path / "model"
    trained(network, work / "targets", 3, as_for_imagenet)
    ttn_fast.save_model(network, batch, model, preprocess=as_for_imagenet, loss="kl")
    assert_same_outputs(model, batch, network, as_for_imagenet)

    with Image.open(next(source.parent.glob("images/*"))) as photo:
        photo.resize((80, 80)).save(file := tmp_path / "photo.png")
        pixels = torch.from_numpy(np.array(photo.resize((80, 80))))[None]
    ttn_fast.export_model(model, tmp_path / "export", format="torch")
    with torch.no_grad():
        expected = network.eval()((pixels[:, 6:73, 6:73].permute(0, 3, 1, 2) / 255 - MEAN) / DEVIATION).softmax(1)
        torch.testing.assert_close(torch.hub.load(str(tmp_path / "export"), "model", source="local")(pixels), expected)
    loaded = ttn_fast.load(model, device="cpu", precision="fp32")
    np.testing.assert_allclose(loaded.embed_images(file), expected, atol=2e-3)
    np.testing.assert_array_equal(loaded.embed_images(file, "fc7"), loaded.embed_images(file, "pool5"))


def test_rgb_is_the_picture(batch):
    bgr = batch.rgb.flip(1) * 255
    torch.testing.assert_close(bgr, bgr.round().clamp(0, 255), atol=1e-3, rtol=0)
    torch.testing.assert_close(bgr - torch.tensor(MEAN_BGR)[:, None, None], batch.images, atol=1e-3, rtol=0)


def test_wrappers_are_taken_off_and_saving_again_changes_nothing(batch, saved):
    network, before = ttn_fast.load(saved, device="cpu").network, contents(saved)
    same_run = next(ttn_fast.batches(batch.origin["targets"], settings=SETTINGS, device="cpu", seed=3))
    for wrapped in (
        torch.compile(nn.DataParallel(network), backend="eager"),
        torch.optim.swa_utils.AveragedModel(network),
    ):
        assert ttn_fast.save_model(wrapped, same_run, saved)["own_loop"]
    assert contents(saved) == before


def test_a_model_of_ttn_train_loses_its_joint_head_and_is_not_overwritten(work, batch, tmp_path):
    network = ttn_fast.load(work / "model", device="cpu").network
    ttn_fast.save_model(network, batch, tmp_path)
    assert network.joint and not ttn_fast.load(tmp_path).network.joint
    assert_same_outputs(tmp_path, batch, network)
    with pytest.raises(InputError, match="holds a run of `ttn train`"):
        ttn_fast.save_model(network, batch, work / "model", overwrite=True)


def test_only_the_first_rank_writes(batch, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert ttn_fast.save_model(resnet(), batch, tmp_path / "model", preprocess=as_they_come) == {}
    assert not (tmp_path / "model").exists()


def changed(change):
    change(network := resnet())
    return network


REFUSED = {
    "its weights changed": (resnet, {"overwrite": False}),
    "Say what your loop gives": (resnet, {"preprocess": None}),
    "more than reorder, scale and shift": (resnet, {"preprocess": lambda batch: batch.images.flip(3)}),
    "must keep the images' shape": (resnet, {"preprocess": lambda batch: batch.images[:, :, 3:]}),
    "has 7 outputs, and the targets have 6": (lambda: resnet(num_classes=7), {}),
    "classifier of this test_resnet has 0 layers": (lambda: resnet(num_classes=0), {}),
    "gives other outputs": (lambda: resnet(global_pool="max"), {}),
    "it has no 'timm.conv1.0.weight'": (lambda: changed(lambda it: setattr(it, "conv1", nn.Conv2d(3, 32, 3))), {}),
    "Sequential cannot be saved.*register a `Network`": (lambda: nn.Sequential(resnet()), {}),
    "diverged": (lambda: changed(lambda it: it.fc.bias.data.fill_(torch.nan)), {}),
    "not an? OrderedDict": (lambda: resnet().state_dict(), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause_and_loses_nothing(batch, saved, message):
    (make, options), before = REFUSED[message], contents(saved)
    with pytest.raises(InputError, match=message):
        ttn_fast.save_model(make(), batch, saved, **{"preprocess": as_they_come, "overwrite": True} | options)
    assert contents(saved) == before
