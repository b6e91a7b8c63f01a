"""Whether training worked, in one sentence, from the figures of the held-out pictures."""

import math
from typing import Any, Literal, NamedTuple, Self

from scipy.stats import binomtest

from ttn_fast.apps.report.training import Training
from ttn_fast.config.recipes import IMAGES_FOR_PAPER
from ttn_fast.config.settings import ModelSettings
from ttn_fast.utils.log import counted

Outcome = Literal["worked", "partly", "failed", "unknown"]

_TOO_FEW, _WORTH_A_RUN, _ENOUGH = 20, 50, 100  # held-out articles
_MARGIN = 0.002  # of the baseline. A smaller gain is of no use, however sure
_MOST_TO_HOLD_OUT = 0.2
_SIGNIFICANCE = 0.05
_GOOD_RECALL = 0.5
_MEASURE = "measure it on new pictures with `ttn eval pairs MODEL SOURCE`"
_PRETRAINED = "start from a pretrained backbone with `--recipe pretrained`"


class HeldOut(NamedTuple):
    """The kept weights' figures. A model may lack any of them. Recall is at 10, and a share of the articles."""

    images: int | None
    articles: int | None
    recall: float | None
    chance_recall: float | None
    loss: float | None
    baseline_loss: float | None

    @classmethod
    def of(cls, summary: dict[str, Any]) -> Self:
        figures = "held_out_recall", "chance_recall", "held_out_loss", "baseline_loss"
        return cls(*map(summary.get, ("images_held_out", "articles_held_out", *figures)))

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of the recall."""
        return tuple(self._test().proportion_ci(1 - _SIGNIFICANCE, "wilson"))

    def beats_chance(self, tries: int) -> bool:
        """The best of several evaluations has had that many tries at being lucky."""
        return self._test(self.chance_recall, "greater").pvalue * tries < _SIGNIFICANCE

    def _test(self, *against: Any) -> Any:
        assert self.articles and self.recall is not None
        return binomtest(round(self.recall * self.articles), self.articles, *against)

    def in_words(self) -> str:
        pictures = counted(self.images, "held-out picture") if self.images else "its held-out pictures"
        if self.articles and self.articles != self.images:
            pictures += f" of {counted(self.articles, 'article')}"
        loss = f"the loss is {self.loss:.4g}"
        if self.recall is None or self.chance_recall is None:
            return f"on {pictures}, {loss}"
        return (
            f"on {pictures}, recall at 10 is {percent(self.recall)} where chance gives {percent(self.chance_recall)}, "
            f"and {loss} where guessing the mean gives {self.baseline_loss:.4g}"
        )


class Verdict(NamedTuple):
    outcome: Outcome
    headline: str
    rest: str  # of the sentence
    caveats: tuple[str, ...] = ()

    @property
    def sentence(self) -> str:
        return f"{self.headline}: {self.rest}."

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.sentence, "outcome": self.outcome, "caveats": list(self.caveats)}


def percent(share: float) -> str:
    return f"{share:.0%}" if round(share, 3) >= 0.1 or not share else f"{share:.1%}"


def judge(training: Training) -> Verdict:
    summary, held_out = training.summary, HeldOut.of(training.summary)
    if training.model is None:
        return _unfinished(training, held_out)
    if "imported_from" in summary:
        way_out = "measure it on your own classes with `ttn eval folder MODEL FOLDER`"
        return Verdict("unknown", "This model was imported", f"it comes with no held-out figures, so {way_out}")
    if not held_out.images or held_out.loss is None:
        rest = f"no picture was held out; {_hold_out_more(training)}"
        return Verdict("unknown", "Nothing shows whether training worked", rest)
    if held_out.recall is None or held_out.baseline_loss is None:
        rest = f"{held_out.in_words()}, but it was trained before recall and the baseline were recorded; {_MEASURE}"
        return Verdict("unknown", "This model's record cannot show whether training worked", rest)
    return _from_figures(training, held_out)


def chose_the_weights(training: Training) -> int:
    """How many evaluations the kept weights are the best of. Without its log, that is at least 2."""
    if training.settings.get("train.keep") != "best":
        return 1
    return len(training.curve("held_out_loss")) or 2


def _unfinished(training: Training, held_out: HeldOut) -> Verdict:
    headline = f"Training is unfinished, at step {training.summary['steps']:,} of {training.settings['train.steps']:,}"
    so_far = "it has no held-out figures yet"
    if held_out.loss is not None:
        so_far = f"at step {training.summary['step']:,}, {held_out.in_words()}"
    return Verdict("unknown", headline, f"{so_far}; if it has stopped, the same command resumes it")


def _from_figures(training: Training, held_out: HeldOut) -> Verdict:
    _, articles, recall, chance, loss, baseline = held_out
    assert articles and recall is not None and chance is not None and loss is not None and baseline is not None
    finds, is_lower = held_out.beats_chance(chose_the_weights(training)), loss < (1 - _MARGIN) * baseline
    predicts = is_lower and training.summary.get("sure_gain") != 0

    def verdict(outcome: Outcome, headline: str, advice: str = "", *more: str) -> Verdict:
        rest = "; ".join(filter(None, [held_out.in_words(), advice]))
        return Verdict(outcome, headline, rest, (*more, *_caveats(training, held_out)))

    looks_good, advice = recall > chance and is_lower, _what_to_change(training, baseline)
    if not finds and (articles <= _TOO_FEW or (looks_good and articles < _ENOUGH)):
        headline = "Too little was held out to tell whether training worked"
        return verdict(
            "unknown", headline, _hold_out_more(training), f"If its searches are poor, the likely cause: {advice}."
        )
    if finds and predicts and recall >= _GOOD_RECALL:
        return verdict("worked", "Training worked")
    if finds and predicts:
        return verdict("worked", "Training worked, though most texts miss their picture", advice)
    if finds:
        return verdict("partly", "Search beats chance, but the loss is no clear gain on guessing", advice)
    if predicts:
        return verdict("partly", "The loss beats guessing, but search is no clear gain on chance", advice)
    return verdict("failed", "Training shows no sign of having worked", advice)


def _caveats(training: Training, held_out: HeldOut) -> tuple[str, ...]:
    caveats = ["Recall at 10 is how often a held-out article finds a picture of its own among the first 10."]
    if held_out.chance_recall == 1:
        caveats.append("Among so few pictures, it always does.")
    else:
        low, high = map(percent, held_out.interval())
        caveats.append(f"On this sample its 95% interval is {low} to {high}. Among more pictures it would be lower.")
    if chose_the_weights(training) > 1:
        caveats.append(
            "These pictures also chose the weights to keep, and how confident they are, so the figures are a little "
            "optimistic."
        )
    return tuple(caveats)


def _hold_out_more(training: Training) -> str:
    summary = training.summary
    images = summary["images"] + summary["images_held_out"]
    held_out = summary.get("articles_held_out") or 0
    articles = images * held_out / summary["images_held_out"] if held_out else images  # an estimate
    share = min(math.ceil(100 * _ENOUGH / articles) / 100, _MOST_TO_HOLD_OUT)
    if share * articles > max(_WORTH_A_RUN, 1.5 * held_out):
        return f"train again with `--set feed.held_out={share:g}`, or {_MEASURE}"
    return f"{images:,} pictures cannot spare enough, so {_MEASURE}"


def _what_to_change(training: Training, baseline: float) -> str:
    """The likeliest cause of poor figures, with its remedy."""
    summary, settings, model = training.summary, training.settings, ModelSettings.stored(training.settings)
    if summary.get("own_loop"):
        return "it may have trained too little or memorised, so compare your loop's own loss with the guess"
    images, steps = summary["images"], summary["steps"]
    held_out = training.curve("held_out_loss") or [(steps, summary["held_out_loss"])]
    (best_step, best), (last_step, last) = min(held_out, key=lambda point: point[1]), held_out[-1]
    gain_in_training, epochs = baseline - (summary["loss"] or baseline), steps * settings["train.batch_size"] / images
    is_small = not model.is_pretrained and images < IMAGES_FOR_PAPER

    # It has seen each picture several times, and under half of its gain on them holds for others.
    if epochs >= 3 and gain_in_training > max(0.02 * baseline, 2 * (baseline - last)):
        if settings["train.keep"] == "last" and best < min(0.99 * last, baseline):
            return f"after step {best_step:,} it memorised its pictures, so train again with `--set train.keep=best`"
        remedy = "freeze the backbone with `--set model.finetune=false`" if model.finetune else _PRETRAINED
        return (
            f"it memorised its {images:,} training pictures, so add more{'' if model.is_frozen else f', or {remedy}'}"
        )
    if epochs >= 3 and gain_in_training < -0.1 * baseline:
        rate = f"`--set train.learning_rate={settings['train.learning_rate'] / 10:.2g}`"
        return f"even its training loss is worse than the guess, so lower the rate with {rate}"
    if best_step == last_step or epochs < 3:
        longer = f"`--set train.steps={max(4 * steps, 200)}`{f', or {_PRETRAINED}' * is_small}"
        return f"{steps:,} steps look too few, so train longer with {longer}"
    if is_small:
        return f"{images:,} pictures are few to learn from scratch, so {_PRETRAINED}"
    return "it had stopped improving, so check that the texts describe their pictures, or try a larger `model.backbone`"
