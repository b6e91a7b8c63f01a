"""The verdicts on one run and on several, from records that are written here."""

import pytest

from ttn_fast.apps.report import comparison
from ttn_fast.apps.report.training import Training
from ttn_fast.apps.report.verdict import judge
from ttn_fast.config.recipes import SMALL

GOOD = {"steps": 1000, "kept_step": 1000, "images": 2000, "loss": 5.0, "images_held_out": 200, "articles_held_out": 200}
GOOD |= {"held_out_recall": 0.6, "chance_recall": 0.05, "held_out_loss": 5.2, "baseline_loss": 6.0, "sure_gain": 0.7}
AT_CHANCE, NO_GAIN = {"held_out_recall": 0.055}, {"held_out_loss": 5.995}


def few(count, recall):
    held_out = {"images_held_out": count, "articles_held_out": count}
    return held_out | {"chance_recall": min(10 / count, 1), "held_out_recall": recall}


def trained(changes, name="a", losses=(), targets="lda"):
    """`changes` are to the summary, or to the settings. `losses` are the held-out ones, every 100 steps."""
    settings = SMALL.by_name() | {"seed": 0, "train.keep": "last"}
    settings |= {key: value for key, value in changes.items() if key in settings}
    log = [{"step": 100 * place, "held_out_loss": loss} for place, loss in enumerate(losses, 1)]
    return Training(name, None, "a MODEL", settings, {"corpus": "c", "targets": targets}, GOOD | changes, log)


def test_the_verdict_is_one_sentence_with_every_figure():
    verdict = judge(trained({}))
    assert verdict.sentence == (
        "Training worked: on 200 held-out pictures, recall at 10 is 60% where chance gives 5.0%, "
        "and the loss is 5.2 where guessing the mean gives 6."
    )
    assert "95% interval is 53% to 67%" in verdict.caveats[1]


@pytest.mark.parametrize(
    ("changes", "losses", "outcome", "words"),
    [
        ({"held_out_recall": 0.2}, (), "worked", "`--set train.steps=4000`"),
        ({"held_out_recall": 0.2}, (5.2, 5.3), "worked", "few to learn from scratch"),
        (AT_CHANCE, (), "partly", "search is no clear gain"),
        (AT_CHANCE | NO_GAIN | {"own_loop": True, "steps": None}, (), "failed", "your loop's own loss"),
        (NO_GAIN, (), "partly", "loss is no clear gain"),
        ({"sure_gain": 0}, (), "partly", "loss is no clear gain"),  # lower, but within the noise
        (AT_CHANCE | NO_GAIN, (), "failed", "memorised its 2,000 training pictures"),
        (AT_CHANCE | {"held_out_loss": 8}, (5.5, 8), "failed", "`--set train.keep=best`"),
        (AT_CHANCE | {"held_out_loss": 9, "loss": 9}, (), "failed", "`--set train.learning_rate=0.002`"),
        (few(9, 1), (), "unknown", "`--set feed.held_out=0.05`"),  # all are among the first ten
        (few(32, 13 / 32), (), "unknown", "Too little was held out"),  # within the noise of chance's 10
        (few(32, 24 / 32), (), "worked", "Training worked:"),
        (few(12, 1) | {"images": 60}, (), "unknown", "cannot spare enough"),
        ({"images_held_out": 0, "articles_held_out": 0, "held_out_loss": None}, (), "unknown", "no picture was held"),
        ({"held_out_recall": None, "baseline_loss": None}, (), "unknown", "the loss is 5.2, but"),
    ],
)
def test_a_poor_or_unsure_run_is_told_what_to_change(changes, losses, outcome, words):
    verdict = judge(trained(changes, losses=losses))
    assert (verdict.outcome, words in verdict.sentence) == (outcome, True), verdict.sentence


def test_the_best_of_many_evaluations_has_more_to_prove():
    borderline, losses = few(32, 16 / 32), [5.2] * 10
    assert judge(trained(borderline, losses=losses)).outcome == "worked"
    verdict = judge(trained(borderline | {"train.keep": "best"}, losses=losses))
    assert (verdict.outcome, "optimistic" in verdict.caveats[-1]) == ("unknown", True)


@pytest.mark.parametrize(
    ("changes", "targets", "headline", "caveat"),
    [
        ({"held_out_recall": 0.8}, "lda", "b did best", None),
        ({"held_out_recall": 0.63, "held_out_loss": 1}, "lda", "No run is clearly best", None),
        ({"held_out_recall": 0.3, "held_out_loss": 1}, "other", "a did best", "other targets"),
        ({"held_out_recall": 0.3, "held_out_loss": 1, "train.loss": "kl"}, "lda", "a did best", "other loss"),
        ({"held_out_recall": 0.9, "seed": 1}, "lda", "These runs cannot be ranked", "other pictures"),
        ({"held_out_recall": None}, "lda", "These runs cannot be ranked", "No held-out recall"),
    ],
)
def test_runs_are_ranked_only_by_recall_on_the_same_pictures(changes, targets, headline, caveat):
    verdict = comparison.winner([trained({}), trained(changes, "b", targets=targets)])
    assert verdict.headline == headline
    assert [caveat in each for each in verdict.caveats] == [True] * bool(caveat)
