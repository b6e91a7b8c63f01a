import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ttn_fast
from ttn_fast.apps.report import charts, figures, topics
from ttn_fast.apps.report.run import Run, draw_sample
from ttn_fast.apps.report.searches import Searches
from ttn_fast.apps.report.training import Training
from ttn_fast.config.settings import ModelSettings
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import new_encoder
from ttn_fast.index.searcher import Searcher
from ttn_fast.models.timm_classifier import TimmClassifier


@pytest.fixture(scope="module")
def run(work):
    return Run(Training.open(work))


@pytest.fixture(scope="module")
def sample(run):
    return draw_sample(run, new_encoder(run.model, "cpu", "auto"), 100, seed=0)


def names(found):
    return [hit["name"] for hit in found["results"]] if isinstance(found, dict) else [p.row["name"] for p in found]


def test_topics_are_numbered_as_in_the_arrays_and_show_their_own_subject(run, sample):
    found = topics.topics(run, sample)
    assert sorted(topic.number for topic in found) == list(range(6))
    seen = [picture for topic in found for picture in topic.predicted]
    assert len(set(seen)) == len(seen) >= 18
    assert sum(topic.share for topic in found) == pytest.approx(1)
    for topic in found:
        assert [word.text for word in topic.words] == run.targets.artefact.summary["topics"][topic.number][:6]
        assert all(0 < word.in_topic <= word.overall * 1.0001 for word in topic.words)
        shares = [share for _, share in topic.of_articles]
        assert shares == sorted(shares, reverse=True)
        best = list(run.targets.corpus.articles("name"))[run.targets.rows[:, topic.number].argmax()]["name"]
        pictures = [picture for picture, _ in topic.of_articles] + topic.predicted[:3]
        assert {picture.title.split()[0] for picture in pictures} == {best.split()[0]}


def test_a_short_article_does_not_carry_the_topics_that_only_its_prior_gives_it(monkeypatch):
    monkeypatch.setattr(topics, "_VALUES_AT_ONCE", 8)  # two articles at a time
    words = np.array([[1, 0, 0, 0], [90, 0, 10, 0], [0, 0, 0, 0], [30, 70, 0, 0], [0, 100, 0, 0]])
    weights = (words + 2) / (words + 2).sum(1, keepdims=True)
    assert (weights[:, 3].argmax(), weights[0, 3] > topics.LEAST_SHARE) == (2, True)
    found = topics.carriers(weights, words.any(1), prior=2, count=2)
    assert (found.count_K.tolist(), found.best_KN.tolist()) == ([3, 2, 0, 0], [[1, 0], [4, 3], [-1, -1], [-1, -1]])


def test_the_estimated_frequencies_are_near_the_counted_ones(run, sample):
    vocabulary, texts = run.text_model.vocabulary, list(run.targets.corpus.texts())
    counts = np.bincount(vocabulary.tokens(texts).words)
    for word in (word for topic in topics.topics(run, sample) for word in topic.words):
        assert word.overall == pytest.approx(counts[vocabulary.words.index(word.text)] / counts.sum(), rel=0.2)


@pytest.mark.parametrize("layer", ["prob", "fc7", "fc6", "pool5"])
def test_neighbours_are_those_that_a_search_finds(run, sample, work, tmp_path, layer):
    ttn_fast.build_index(work / "model", work / "corpus", tmp_path, layer=layer, device="cpu")
    searcher = Searcher(tmp_path)
    rows = {row["name"]: row["row"] for row in OpenIndex(tmp_path).rows(range(60))}
    for query, by_layer in figures.by_layer(run, sample):
        found = {hit["name"]: hit["distance"] for hit in searcher.by_row(rows[query.row["name"]], k=59)["results"]}
        # By distance, as rounding may swap two that all but tie.
        assert [found[name] for name in names(by_layer[layer])] == pytest.approx([*found.values()][:4], abs=1e-6)


def test_a_text_s_pictures_are_those_that_a_search_finds(run, sample, work):
    (found,) = Searches(run, "cpu").results(sample, ["boat"]).searches
    for pictures, by in (found.by_default, "auto"), (found.by_network, "joint"):
        assert names(pictures) == names(ttn_fast.search(work / "index", text="boat", k=6, by=by))


def test_occlusion_finds_where_a_unit_looks():
    def activations(pixels):  # unit 1 sees a spot near the top right, and unit 0 another
        return np.stack([pixels[:, 200:210, 30:40].mean((1, 2, 3)), pixels[:, 60:70, 180:190].mean((1, 2, 3))], 1)

    white = np.full((256, 256, 3), 255, np.uint8)
    bright = np.argwhere(np.asarray(figures.segmented(white, figures.discrepancy(white, activations, 1)))[..., 0] > 200)
    assert bright.mean(axis=0) == pytest.approx([65, 185], abs=8)
    assert 0.01 < len(bright) / 256**2 < 0.1


def test_top_units_are_selective_and_share_no_picture():
    activations = np.zeros((20, 5), np.float32)  # unit 0 is dead
    activations[:, 1] = 100  # always on
    activations[:5, 2], activations[1:6, 3], activations[10:12, 4] = [5, 6, 7, 8, 9], 3, 1
    assert {unit: places.tolist() for unit, places in figures.top_units(activations).items()} == {
        2: [4, 3, 2, 1, 0],
        4: [10, 11],
    }


def test_a_filter_is_drawn_like_the_picture_that_excites_it(run, work):
    network = ttn_fast.load(work / "model", device="cpu").network
    with torch.no_grad():
        network.conv1.weight.zero_()[3, 2, 0, :] = 1  # the red of BGR, along the top
    expected = Image.new("RGB", (11, 11), (128, 128, 128))
    expected.paste((255, 128, 128), (0, 0, 11, 1))
    assert figures.filters(run, network)[0].tobytes() == expected.tobytes()


@pytest.mark.parametrize(("order", "red"), [([0, 1, 2], 2), ([2, 1, 0], 0)], ids=["BGR", "RGB"])
def test_an_own_loop_s_filter_is_drawn_in_the_colours_that_it_was_fed(run, monkeypatch, order, red):
    settings = ModelSettings().changed({"model.backbone": "test_resnet", "model.pretrained": False})
    monkeypatch.setattr(run, "network_settings", settings)
    network = TimmClassifier(settings, 6)
    network.normalisation = torch.eye(3, 4)[order]
    with torch.no_grad():
        next(network.timm.parameters()).zero_()[3, red] = 1
    assert figures.filters(run, network)[0].getpixel((0, 0)) == (255, 128, 128)


@given(st.floats(0, 1e7, width=32), st.one_of(st.just(0), st.floats(1e-9, 1e7)))
def test_ticks_span_the_values(low, span):
    ticks = charts.ticks(low, low + span)
    assert 2 <= len(set(ticks)) == len(ticks) <= 7
    assert ticks[0] <= low * (1 + 1e-9) + 1e-12
    assert ticks[-1] >= (low + span) * (1 - 1e-6)


def test_a_long_log_is_thinned_to_its_means(work, tmp_path):
    model = shutil.copytree(work / "model", tmp_path / "model")
    records = ({"step": step, "loss": step % 2, "images_per_second": step} for step in range(1, 40_001))
    (model / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    loss, speed = charts.of_one(Training.open(model))
    assert loss.lines[0].points == [(step + 50.5, 0.5) for step in range(0, 40_000, 100)]
    assert speed.x_ticks == speed.y_ticks == [0, 10_000, 20_000, 30_000, 40_000]
