"""Held-out figures, and the weights that a model keeps."""

import numpy as np
import pytest
import torch
from runs import EVERY_STEP, assert_same_run
from safetensors.torch import load_file
from scipy.stats import ttest_1samp
from tiny import TINY, read_jsonl

import ttn_fast
from ttn_fast.api import choose_run
from ttn_fast.config.recipes import RECIPES, as_begun
from ttn_fast.config.settings import FeedSettings, TopicSettings, TrainSettings
from ttn_fast.data.sampler import in_order
from ttn_fast.models.losses import LOSSES
from ttn_fast.train import task
from ttn_fast.train.held_out import BestWeights, loss_figures, recall_figures


def test_recall_counts_an_article_by_its_nearest_picture():
    images, owners = np.eye(24, dtype=np.float32), np.arange(24) // 2
    texts = images[::2].copy()
    texts[:3] = 1 - images[:6:2] - images[1:6:2]  # these prefer all the others' pictures
    figures = recall_figures(texts, images, owners, "cosine")
    assert figures == pytest.approx({"held_out_recall": 9 / 12, "chance_recall": 1 - 14 / 24 * 13 / 23})


def test_a_model_that_tells_no_pictures_apart_finds_none():
    same = np.full((20, 4), 0.25, np.float32)
    assert recall_figures(same, same, np.arange(20), "kl") == {"held_out_recall": 0, "chance_recall": 0.5}


@pytest.mark.parametrize("name", ["sigmoid", "kl"])
def test_logits_that_are_five_times_too_sure_are_drawn_back_to_the_truth(name):
    loss, targets = LOSSES[name], torch.randn(500, 6, generator=torch.Generator().manual_seed(0)).softmax(1)
    truth, guess = loss.best_logits(targets), loss.best_logits(targets.mean(0))
    raw, scaled = (
        loss_figures(loss, guess.lerp(truth, 5), targets, np.arange(500), guess, scales) for scales in (False, True)
    )
    assert raw["held_out_loss"] > raw["baseline_loss"] == scaled["baseline_loss"] > scaled["held_out_loss"]
    assert (raw["sure_gain"], scaled["confidence"]) == (0, 0.2)
    assert scaled["held_out_loss"] == pytest.approx(float(loss.function(truth, targets)), abs=1e-5)


def test_the_sure_gain_is_the_lower_end_of_students_interval():
    targets = torch.randn(20, 6, generator=torch.Generator().manual_seed(0)).softmax(1)
    gains = (targets * (6 * targets).log()).sum(1).numpy()
    figures = loss_figures(LOSSES["kl"], targets.log(), targets, np.arange(20), torch.zeros(6), False)
    assert figures["sure_gain"] == pytest.approx(ttest_1samp(gains, 0).confidence_interval().low, 1e-4)


def test_a_gain_that_comes_from_one_article_is_taken_for_luck():
    targets, guess = torch.eye(4)[torch.arange(40) % 4], torch.zeros(4)
    logits = targets * (torch.arange(40) < 20)[:, None]
    by_one, by_many = (
        loss_figures(LOSSES["kl"], logits, targets, owners, guess, True)
        for owners in (np.maximum(np.arange(40) - 19, 0), np.arange(40))
    )
    assert (by_one["confidence"], by_many["confidence"]) == (0.02, 1)
    assert by_one["sure_gain"] == 0 < by_many["sure_gain"]


@pytest.mark.parametrize(
    ("gains", "kept"),
    [([(2, 1), (5, 4), (3, 2)], 2), ([(5, 3), (4, 2), (2.5, 2)], 2), ([(1, 0), (-1, 0)], 2), ([(1, 0.5), (-1, 0)], 1)],
)
def test_later_weights_are_kept_unless_earlier_ones_were_clearly_better(gains, kept):
    best = BestWeights(weights := {"fc8.weight": torch.ones(1), "fc8.bias": torch.ones(1)}, torch.zeros(1))
    for step, (gain, sure) in enumerate(gains, 1):
        best.offer(step, weights, {"baseline_loss": 9, "held_out_loss": 9 - gain, "sure_gain": sure, "confidence": 1})
    assert best.step == kept


def test_softmax_kl_is_torchs():
    logits, targets = torch.randn(8, 5), torch.eye(5)[[0, 1, 2, 3, 4, 0, 1, 2]].lerp(torch.eye(5)[0], 0.3)
    expected = torch.nn.functional.kl_div(logits.log_softmax(1), targets, reduction="batchmean")
    torch.testing.assert_close(LOSSES["kl"].function(logits, targets), expected)


@pytest.fixture
def best_at_step_six(monkeypatch):
    """Step 6 is made to look best, and the confidence is a half."""
    real = task.TopicTask.evaluate
    monkeypatch.setattr("ttn_fast.train.held_out._CONFIDENCES", [0.5])

    def evaluate(self, network):
        figures = real(self, network)
        return figures | {"sure_gain": 10.0 * (int(network.step) == 6)}

    monkeypatch.setattr(task.TopicTask, "evaluate", evaluate)


@pytest.mark.parametrize("loss", ["sigmoid", "kl"])
def test_the_model_has_the_best_weights_and_scores_what_its_summary_says(train, work, tmp_path, best_at_step_six, loss):
    result = train(recipe="small", loss=loss, precision="fp32")
    line = read_jsonl(tmp_path / "model/metrics.jsonl")[5]
    assert (result["steps"], result["kept_step"], result["held_out_recall"]) == (9, 6, line["held_out_recall"])

    config, _ = choose_run(work / "targets", "small", EVERY_STEP | {"train.precision": "fp32"}, "cpu", 0, None)
    held_out, network = config.images[1], ttn_fast.load(tmp_path / "model", device="cpu").network
    ((_, images),) = config.loader()[0].load(in_order(held_out, 1000, config.model))
    targets, mean = (
        torch.from_numpy(config.targets.of_images(each)) for each in (held_out, np.concatenate(config.images))
    )
    guess = LOSSES[loss].best_logits(mean.mean(0)).repeat(len(targets), 1)
    with torch.no_grad():
        assert float(LOSSES[loss].function(network(images), targets)) == pytest.approx(result["held_out_loss"], 1e-4)
        torch.testing.assert_close(network.features(images, "prob"), LOSSES[loss].activation(network(images)))
    assert float(LOSSES[loss].function(guess, targets)) == pytest.approx(result["baseline_loss"], 1e-4)


@pytest.mark.parametrize("recipe", ["small", "paper"])
def test_a_single_held_out_picture_is_scored(work, tmp_path, recipe):
    settings = TINY | {"feed.held_out": 0.01, "train.steps": 1}
    result = ttn_fast.train_model(work / "targets", tmp_path, recipe=recipe, settings=settings, device="cpu")
    assert (result["images_held_out"], result["held_out_recall"], result["chance_recall"]) == (1, 1, 1)


def test_the_best_weights_survive_a_stop(train, tmp_path, best_at_step_six, before_step):
    def stop(_):
        raise KeyboardInterrupt

    train("whole", recipe="small")
    before_step(8, stop)
    with pytest.raises(KeyboardInterrupt):
        train("resumed", recipe="small")
    assert train("resumed", recipe="small")["kept_step"] == 6
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_the_papers_recipes_keep_the_last_weights_as_they_are(train, tmp_path, best_at_step_six):
    assert [name for name, recipe in RECIPES.items() if recipe.train.keep == "best"] == ["small", "pretrained"]
    assert train()["kept_step"] == 9
    last = load_file(tmp_path / "model/checkpoints/step-000000009.safetensors")
    assert all(last[name].equal(weight) for name, weight in load_file(tmp_path / "model/model.safetensors").items())


@pytest.mark.parametrize(("loss", "moves"), [("sigmoid", True), ("joint", False)])
def test_under_the_joint_loss_the_topics_do_not_shape_the_trunk(train, tmp_path, monkeypatch, loss, moves):
    monkeypatch.setattr(task, "_JOINT_WEIGHT", 0)
    for name, rate in ("start", 0), ("end", 0.02):
        train(name, recipe="small", loss=loss, steps=2, keep="last", weight_decay=0, learning_rate=rate)
    start, end = (load_file(tmp_path / name / "model.safetensors") for name in ("start", "end"))
    assert not start["fc7.weight"].equal(end["fc7.weight"])
    assert start["conv3.weight"].allclose(end["conv3.weight"]) != moves

    network = ttn_fast.load(tmp_path / "end", device="cpu").network.train()  # as for fine-tuning, with no texts
    network(torch.randn(2, 3, *[network.settings.crop_size] * 2)).sum().backward()
    assert network.conv3.weight.grad.any()


@pytest.mark.parametrize(
    ("images", "steps"), [(200, 200), (5000, 1875), (26_000, 9750), (2_000_000, 86_602), (10**8, 1_562_500)]
)
def test_steps_follow_the_corpus(images, steps):
    assert TrainSettings(steps="auto", batch_size=64).total_steps(images) == steps


@pytest.mark.parametrize(
    ("articles", "topics", "held_out"), [(60, 20, 9), (671, 26, 32), (5000, 71, 100), (2e6, 400, 4e4)]
)
def test_topics_and_held_out_articles_follow_the_corpus(articles, topics, held_out):
    assert TopicSettings(count="auto").count_for(articles) == topics
    assert FeedSettings(held_out="auto").held_out_share(articles) * articles == pytest.approx(held_out)


def test_the_cosine_schedule_is_torchs():
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule, ours = (
        torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 10),
        TrainSettings(learning_rate=0.1, schedule="cosine"),
    )
    for step in range(10):
        assert ours.learning_rate_at(step, 10) == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()


def test_a_picture_finds_an_unsure_models_articles_by_the_joint_layer(source, work, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ttn_fast.train.held_out._CONFIDENCES", [0.02])
    ttn_fast.train_model(work / "targets", tmp_path / "model", settings=TINY, device="cpu")
    ttn_fast.build_index(tmp_path / "model", work / "corpus", out=tmp_path / "index")
    picture = source.parent / "images/sea-000.jpg"
    for folder, measure in (work, "kl"), (tmp_path, "cosine"):
        searcher = ttn_fast.Searcher(folder / "index")
        answers = searcher.by_image(picture, find="articles"), searcher.by_row(0, find="articles")
        assert [answer["measure"] for answer in answers] == [measure] * 2
        capsys.readouterr()
        ttn_fast.annotate(folder / "model", picture)
        assert ("near the corpus's mean" in capsys.readouterr().err) == (measure == "cosine")


def test_a_run_begun_with_the_narrower_small_network_keeps_it():
    small, narrower = RECIPES["small"], (48, 96, 128, 128, 128)
    stored = small.by_name() | {"model.channels": list(narrower)}
    assert as_begun(small, stored, given=()).model.channels == narrower
    assert as_begun(small, stored, given=["model.channels"]).model.channels == small.model.channels != narrower
