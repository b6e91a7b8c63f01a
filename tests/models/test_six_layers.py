"""The network for small images, against the definition in docs/evaluation.md."""

import numpy as np
import torch
from PIL import Image
from tiny import picture
from torch import nn

import ttn_fast
from ttn_fast.config.recipes import SIX_LAYER
from ttn_fast.models.factory import new_network


def test_it_is_the_documented_network():
    network = new_network(SIX_LAYER.model, torch.full([40], 1 / 40), seed=0).eval()
    convolutions = [nn.Conv2d(3, 384, 11, 4), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), nn.LocalResponseNorm(5)]
    for width in 384, 256:
        convolutions += [nn.Conv2d(384, width, 3, padding=1, groups=2), nn.ReLU()]
    dense = nn.Linear(6400, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 40)
    plain = nn.Sequential(*convolutions, nn.MaxPool2d(3, 2, ceil_mode=True), nn.Flatten(), *dense)
    plain.load_state_dict(dict(zip(plain.state_dict(), network.state_dict().values(), strict=True)))
    images = 60 * torch.randn(2, 3, 87, 87)
    torch.testing.assert_close(network(images), plain(images), rtol=1e-4, atol=1e-4)


def test_the_recipe_trains_embeds_and_exports(work, tmp_path):
    narrow = {"model.channels": [2, 2, 16, 16, 16], "model.hidden": 32, "train.batch_size": 16, "train.steps": 40}
    trained = ttn_fast.train_model(
        work / "targets", tmp_path / "six", recipe="six-layer", settings=narrow, device="cpu"
    )
    assert trained["held_out_loss"] < 6 * np.log(2) - 0.3  # where it starts
    ours = ttn_fast.load(tmp_path / "six", device="cpu", precision="fp32")
    vectors = ours.embed_images(photo := picture(tmp_path / "a.png"), "pool5")
    assert vectors.shape == (1, 16 * 5 * 5)
    ttn_fast.export_model(tmp_path / "six", tmp_path / "plain", format="torch")
    plain = torch.hub.load(str(tmp_path / "plain"), "model", source="local")
    with Image.open(photo) as image, torch.no_grad():
        np.testing.assert_allclose(plain(plain.preprocess(image)[None], "pool5"), vectors, atol=0.02 * vectors.max())
