"""A new loss is one entry of LOSSES, which a network's entry names."""

import numpy as np
from tiny import TINY_FLAGS, read_jsonl

from ttn_fast.config.settings import CAFFENET, NETWORKS
from ttn_fast.models.losses import LOSSES, Loss

SQUARED_ERROR = Loss(
    function=lambda logits, targets: (logits - targets).square().sum(1).mean(),
    activation=lambda logits: logits,
    best_logits=lambda targets: targets,
    metric="cosine",
)


def test_a_toy_loss_brings_its_activation_and_its_metric(ttn, source, tmp_path, monkeypatch):
    monkeypatch.setitem(LOSSES, "squared-error", SQUARED_ERROR)
    monkeypatch.setitem(NETWORKS, "caffenet-bn", CAFFENET._replace(loss="squared-error"))
    assert ttn("run", source, "--out", tmp_path, *TINY_FLAGS, "--set=train.steps=150").status == 0
    assert read_jsonl(tmp_path / "model/metrics.jsonl")[0]["loss"] < 1  # sigmoid cross-entropy starts at 2.7
    assert np.load(tmp_path / "index/images-prob-00000.npy").min() < 0

    answer = ttn("search", tmp_path / "index", "--text=boat", "-k5", "--by=topics", "--json").json
    assert (answer["measure"], ["sea-" in each["name"] for each in answer["results"]]) == ("cosine", [True] * 5)
