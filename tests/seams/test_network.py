"""A new image network is one class and one entry of NETWORKS."""

import json

import numpy as np
from tiny import TINY_FLAGS
from torch import nn

import ttn_fast
from ttn_fast.config.settings import NETWORKS, NetworkSpec
from ttn_fast.models.network import Network


class ColourNet(Network):
    """It sees only the mean colour of each quarter of a picture."""

    def __init__(self, settings, outputs, seed, loss):
        super().__init__(settings, outputs, seed, loss)
        self.mix = nn.Conv2d(3, 5, 1, bias=False)
        self.add_dense_layers(5 * 2 * 2, outputs)

    def trunk(self, images):
        colours = nn.functional.adaptive_avg_pool2d(self.unpacked(images), 2) / 64
        yield "colours", colours
        return self.mix(colours.to(self.mix.weight.dtype))


def test_a_toy_network_trains_embeds_and_is_searched(ttn, source, tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "colours", NetworkSpec(f"{__name__}:ColourNet"))
    flags = "--set=model.backbone=colours", "--set=model.crop_size=72", "--set=train.steps=150"
    result = ttn("run", source, "--out", tmp_path, *TINY_FLAGS, *flags, "--json").json
    assert (result["train"]["recipe"], "pretrained" in result) == ("small", False)

    found = ttn("search", tmp_path / "index", "--text=boat", "-k5", "--json").json["results"]
    assert ["sea-" in each["name"] for each in found] == [True] * 5
    photo = source.parent / json.loads(source.read_text().partition("\n")[0])["image"]
    model = ttn_fast.load(tmp_path / "model")
    assert model.embed_images(photo, "pool5").shape == (1, 20)
    np.testing.assert_allclose(model.embed_images(photo).sum(), 1, rtol=1e-5)

    assert ttn("report", tmp_path, "--out", tmp_path / "report.html").status == 0
    assert "The network colours, trained" in (tmp_path / "report.html").read_text()

    refused = ttn("export", tmp_path / "model", "--format=torch", "--out", tmp_path / "export")
    assert (refused.status, "no plain PyTorch form" in refused.err) == (2, True)
