"""A MODEL's card: what it says, and what becomes of a user's edits."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from format1.readings import unpacked
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny import picture

import ttn_fast
from ttn_fast.models import card_text
from ttn_fast.models.card import model_output
from ttn_fast.storage.artefact import Artefact

CARD, NEW_CARD = Path("model/README.md"), Path("model/README.new.md")


@pytest.fixture
def model(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Artefact.open(shutil.copytree(work / "model", "model"), "model")


def finish(folder="model"):
    """As every command ends that writes a MODEL, or finds it up to date."""
    with model_output(folder, False, []):
        pass
    return Path(folder, "README.md").read_text(encoding="utf-8", errors="replace")


def retrain(model):
    replace(model, fingerprint="0" * 32, summary=model.summary | {"held_out_loss": 123.456}).write_manifest(model.path)
    return finish()


def test_it_has_the_figures_beside_their_baselines_and_its_example_runs(model):
    card, figures = ModelCard.load(CARD), model.summary
    assert (card.data.library_name, card.data.language) == ("ttn-fast", "en")
    assert f"| {figures['held_out_recall']:.1%} | {figures['chance_recall']:.1%} | chance |" in card.text
    assert f"| {figures['held_out_loss']:.3f} | {figures['baseline_loss']:.3f} |" in card.text
    assert "those of step 7." in card_text.body(replace(model, summary=figures | {"kept_step": 7}))

    for name in "a.jpg", "b.jpg":
        picture(Path(name))
    [example] = [token.content for token in MarkdownIt().parse(card.text) if token.info == "python"]
    exec(example.replace("OWNER/NAME", "model").replace("what to find", "boat"), python := {})
    assert python["similarities"].shape == (1, 2)


def test_a_users_words_stay_text(model):
    name = "a`b ``\n\n# <img src=x> [c](d) | *e*"
    html = MarkdownIt().render(card_text.body(replace(model, summary=model.summary | {"recipe": name})))
    assert "<code>a`b `` # &lt;img src=x&gt; [c](d) | *e*</code>" in html


def test_what_a_user_added_stays_when_the_model_changes(model):
    own = CARD.read_text(encoding="utf-8").replace("tags:", "license: mit\nlanguage: cy\ntags:") + "\nThanks, Ada.\n"
    CARD.write_text(own.replace("OWNER/NAME", "ada/boats"), encoding="utf-8", newline="\r\n")
    assert ttn_fast.load("model").embed_texts("boat").sum() == pytest.approx(1)
    card = ModelCard(retrain(model))
    assert (card.data.license, card.data.language, NEW_CARD.exists()) == ("mit", "cy", False)
    assert all(part in card.text for part in ("| 123.456 |", 'load("ada/boats")', "Thanks, Ada."))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_card_that_a_user_rewrote_is_left_alone(model, encoding, capsys):
    CARD.write_bytes(own := CARD.read_text(encoding="utf-8").replace("An image", "My fine").encode(encoding))
    retrain(model)
    assert CARD.read_bytes() == own
    assert "| 123.456 |" in NEW_CARD.read_text(encoding="utf-8")
    assert "may not describe this model" in capsys.readouterr().err


def test_a_model_of_format_1_gets_one_too(tmp_path):
    root = unpacked(tmp_path)
    assert "LDA topics" in finish(root / "lda/model")
    assert "`glove` vector" in finish(root / "glove/model")
    assert "trained outside ttn-fast" in finish(root / "imported/model")
