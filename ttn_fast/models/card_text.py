"""What a model card says. All of it comes from the MODEL's own files, and none of it is a word of the corpus."""

import re
from collections.abc import Iterator

from ttn_fast.config.settings import JOINT, ModelSettings
from ttn_fast.models import hub, losses, published
from ttn_fast.models.published import TRAINED_ON, text_layers
from ttn_fast.storage.artefact import Artefact
from ttn_fast.storage.private import public_name
from ttn_fast.text import text_model
from ttn_fast.utils.log import printable

NAME = "OWNER/NAME"  # stands for the repository, which only its owner knows
OPENING = """---
library_name: ttn-fast
pipeline_tag: image-feature-extraction
tags:
- texttopicnet
---

# A TextTopicNet model

<!-- Describe your data and the model's purpose here, and add a line such as `license: cc-by-4.0` above. -->

"""
_LOSSES = {
    "sigmoid": "sigmoid cross-entropy on the targets, as in the paper",
    "kl": "the KL divergence between the targets and a softmax",
    "joint": "that of the `joint` layer, which alone trained the trunk",
}
_METRICS = {"kl": "KL divergence", "cosine": "cosine"}
_CREDIT = """The method is that of Yash Patel, Lluis Gomez, Raul Gomez, Marçal Rusiñol, Dimosthenis Karatzas and C. V.
Jawahar, [*TextTopicNet: Self-Supervised Learning of Visual Features Through Embedding Images on Semantic Text
Spaces*](https://arxiv.org/abs/1807.02110), 2018. Cite their paper if you use it. ttn-fast is independent of them."""


def metadata(model: Artefact) -> dict[str, str]:
    """The keys of the front matter that depend on the model. The Hub refuses a value that it does not know."""
    keys = {}
    if "pretrained" in model.summary and not model.inputs.keys() & {"backbone", "weights"}:  # or it may be a folder
        keys["base_model"] = hub.hub_name(model.summary["pretrained"]).partition("@")[0]
    if text_model.has_text(model) and re.fullmatch("[a-z]{2}", language := text_model.language(model)):
        keys["language"] = language
    return keys


def body(model: Artefact) -> str:
    sections = {
        "What it is": _nature(model),
        "How to use it": _use(model),
        "How it was trained": _training(model),
        "Results": _results(model),
        "What its files reveal": _disclosures(model),
        "Credit": iter([_CREDIT]),
    }
    parts = ([f"## {title}", *text] for title, each in sections.items() if (text := list(each)))
    return "".join(f"{paragraph}\n\n" for part in parts for paragraph in part)


def _nature(model: Artefact) -> Iterator[str]:
    settings, summary = ModelSettings.stored(model.settings), model.summary
    if "imported_from" in summary:
        yield f"A CaffeNet that ttn-fast imported from the Caffe file {_code(summary['imported_from'])}."
    else:
        start = "pretrained and " + ("frozen" if settings.is_frozen else "fine-tuned")
        how = "" if "own_loop" in summary else f", {start if settings.is_pretrained else 'trained from scratch'}"
        yield (
            f"An image network that learned to predict, from a picture, {_targets(model)}. Its backbone is "
            f"{_code(settings.backbone)}{how}."
        )
    pictures = f"It squashes a picture to {settings.image_size} px, and reads the central {settings.crop_size}."
    layers = f"Its layers are {', '.join(map(_code, published.layers(model)))}."
    compared = [
        f"`{layer}` by {_METRICS.get(name := losses.metric(model, layer), name)}" for layer in text_layers(model)
    ]
    texts = f"Texts and pictures are compared in {', or in '.join(compared)}." if compared else "It has no text side."
    yield f"{pictures} {layers} {texts}"
    if borrowed := dict.fromkeys(summary[key] for key in ("pretrained", "text_encoder") if key in summary):
        yield f"It holds the weights of {' and '.join(map(_code, borrowed))}, whose terms apply to them."


def _targets(model: Artefact) -> str:
    if not text_model.has_text(model):
        return "a vector that its author gave for it"
    stored = text_model.TextModel.of(model)
    count, text = stored.encoder.dimensions, "the text that the picture illustrates"
    if stored.method == "lda":
        return f"the shares of {count:,} LDA topics in {text}"
    return f"a {_code(stored.method)} vector, of {count:,} dimensions, of {text}"


def _use(model: Artefact) -> Iterator[str]:
    borrows = bool(model.summary.keys() & {"pretrained", "text_encoder"})
    extra = ", and its extra `pretrained`" * (borrows or ModelSettings.stored(model.settings).is_timm)
    yield f"It needs ttn-fast{extra}. For `{NAME}`, give this repository's name, or this folder."
    layer = next(iter(text_layers(model)), "pool5")
    query = '--text "what to find"' if text_layers(model) else "--image a.jpg"
    option = "" if text_layers(model) else f" --layer {layer}"
    yield f"```sh\nttn embed {NAME} photos --out index{option}\nttn search index {query}\n```"
    lines = ["import ttn_fast", "", f'model = ttn_fast.load("{NAME}")']
    lines += [f'pictures = model.embed_images(["a.jpg", "b.jpg"], "{layer}")']
    lines += [f'texts = model.embed_texts(["what to find"], "{layer}")'] * bool(text_layers(model))
    lines += ["similarities = texts @ pictures.T"] * (layer == JOINT)
    yield "\n".join(["```python", *lines, "```"])


def _training(model: Artefact) -> Iterator[str]:
    settings, summary = model.settings, model.summary
    if "imported_from" in summary:
        yield "It was trained outside ttn-fast, which knows neither its data nor its loss."
        return
    if "train.optimizer" not in settings:
        yield "It was trained in its author's own loop, so ttn-fast knows neither its steps nor its optimiser."
        return
    steps, kept = summary["steps"], summary.get("kept_step", summary["steps"])
    best = f"; the weights are those of step {kept:,}" * (kept != steps)
    loss = settings.get("train.loss", "sigmoid")
    facts = {
        "Data": f"{summary['images']:,} pictures",
        "Steps": f"{steps:,}, of {settings['train.batch_size']:,} pictures each{best}",
        "Loss": _LOSSES[loss] + ", and that of the `joint` layer" * (loss != JOINT and JOINT in text_layers(model)),
        "Optimiser": f"{_code(settings['train.optimizer'])}, at a rate of up to {settings['train.learning_rate']:g}",
        "Recipe": f"{_code(summary['recipe'])}, with seed {settings['seed']}; `manifest.json` has every setting",
        "Hardware": f"{_code(summary['device'])}, in {summary['precision']}"
        + f", in each of {summary.get('processes')} processes" * (summary.get("processes", 1) > 1),
    }
    yield "\n".join(f"- {name}: {fact}." for name, fact in facts.items())


def _results(model: Artefact) -> Iterator[str]:
    summary = model.summary
    rows = [
        f"| {name} | {_figure(summary[key], style)} | {_figure(summary.get(baseline), style)} | {guess} |"
        for name, key, baseline, guess, style in (
            ("text → image recall at 10 ↑", "held_out_recall", "chance_recall", "chance", ".1%"),
            ("loss ↓", "held_out_loss", "baseline_loss", "always guessing the mean target", ".3f"),
        )
        if summary.get(key) is not None
    ]
    if not rows:
        yield "ttn-fast has not measured it on held-out pictures. `ttn eval` scores it on your own data."
        return
    articles = f" from {summary['articles_held_out']:,} articles" if "articles_held_out" in summary else ""
    yield f"On {summary['images_held_out']:,} pictures{articles} of the same collection, which it was not trained on:"
    yield "\n".join(["| measure | this model | baseline | the baseline is |", "|---|---|---|---|", *rows])
    if summary.get("held_out_recall") is not None:
        yield "Recall is the share of their articles whose text finds a picture of its own among the first ten."
    if model.settings.get("train.keep") == "best":
        yield "These pictures also chose which weights to keep, so the figures are somewhat optimistic."
    yield "It may do much worse on pictures of another kind. `ttn eval pairs` scores it on your own."


def _disclosures(model: Artefact) -> Iterator[str]:
    if text_layers(model):
        yield "They hold none of the texts or pictures, but they list the texts' words, including rare ones and names."
    if TRAINED_ON in model.files:
        yield f"`{TRAINED_ON}` has a hash of each training picture, so whoever has a picture can tell if it was one."


def _figure(value: float | None, style: str) -> str:
    return "not measured" if value is None else format(value, style)


def _code(text: str) -> str:
    """A user's name for something, as inline code that nothing in it can end."""
    line = printable(" ".join(public_name(text).split()))
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
