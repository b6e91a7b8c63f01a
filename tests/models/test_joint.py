"""The second head: what it learns from, and that queries are read as its texts were."""

import shutil

import numpy as np
import pytest
import torch
from backbones import HEAD, JOINT_WIDTH, saved
from tiny import TINY, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.config.recipes import PRETRAINED, RECIPES, SMALL
from ttn_fast.corpus.store import Corpus
from ttn_fast.data.passages import Passages
from ttn_fast.models import hub
from ttn_fast.models.joint import Texts
from ttn_fast.models.joint_text import JointText
from ttn_fast.models.text_tower import TextTower
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text import bags
from ttn_fast.text.tokens import Tokens

QUERIES = ["boats in the harbour", "snow snow snow on a summit"]


def test_only_small_and_pretrained_have_it():
    assert [name for name, recipe in RECIPES.items() if recipe.model.joint] == ["small", "pretrained"]


def test_bare_pictures_are_found_by_a_word_that_only_captions_have(source, tmp_path):
    rows = [row | {"image": str(source.parent / row["image"])} for row in read_jsonl(source)]
    rows = [row | {"caption": "zorblat" if "/sea-" in row["image"] else "quux"} for row in rows]
    ttn_fast.run(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path, settings=TINY | {"train.steps": 100})
    ttn_fast.build_index(tmp_path / "model", source.parent / "images", tmp_path / "bare")
    hits = ttn_fast.search(tmp_path / "bare", text="zorblat", k=8)["results"]
    assert ["/sea-" in hit["name"] for hit in hits] == [True] * 8
    with pytest.raises(ttn_fast.InputError, match="does not know zorblat"):
        ttn_fast.search(tmp_path / "bare", text="zorblat", by="topics")


def test_a_picture_draws_its_own_captions_and_its_article(tmp_path):
    names = [picture(tmp_path / f"{seed}.png", seed).name for seed in range(3)]
    rows = [
        {"text": "harbour", "images": names[:2], "captions": ["boat", ""]},
        {"text": "summit", "image": names[2], "captions": ["snow", "rock"]},
    ]
    ttn_fast.ingest(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "corpus")
    passages, images = Passages(Corpus(Artefact.open(tmp_path / "corpus", "corpus")), "en"), np.arange(3)
    words = np.array(passages.tf_idf.vocabulary.words)[passages.texts(np.arange(5))[0][:, 0]]
    own = [{"boat", "harbour"}, {"harbour"}, {"snow", "rock", "summit"}]
    drawn = np.array([passages.draw(images, 0, step) for step in range(40)])
    assert [set(words[column]) for column in drawn.T] == own
    assert [set(words[row == 1]) for row in passages.matches(images, np.arange(5))] == own


def test_a_bag_holds_the_heaviest_words_at_length_one():
    draw = np.random.default_rng(0)
    idf, texts = draw.uniform(1, 9, 100), [draw.integers(100, size=size) for size in (0, 3, 500, 0, 20)]
    for text, bag in zip(texts, bags.TfIdf(None, idf).bags(Tokens.of(texts)), strict=True):
        counts = np.bincount(text, minlength=100)
        weights = (counts > 0) * (1 + np.log(np.maximum(counts, 1))) * idf
        weights[np.argsort(-weights)[bags.SIZE :]] = 0
        found = np.bincount(bag["words"], bag["weights"], 100)
        np.testing.assert_allclose(found, weights / (np.linalg.norm(weights) or 1), atol=1e-6)


def assert_numpy_reads_as_torch(folder):
    model, text = ttn_fast.load(folder), JointText(artefact := Artefact.open(folder, "model"))
    bag = text.tf_idf.bags(text.tf_idf.vocabulary.tokens(QUERIES))
    tower = TextTower.stored(artefact).embed(QUERIES) if text.has_tower else np.empty((2, 0))
    texts = Texts(*(torch.tensor(array.copy()) for array in (bag["words"], bag["weights"], tower)))
    np.testing.assert_allclose(
        model.embed_texts(QUERIES, "joint"), model.network.joint.encode_text(texts).data, atol=1e-6
    )


def test_a_query_is_read_as_in_training(work, source):
    assert_numpy_reads_as_torch(work / "model")
    model, photo = ttn_fast.load(work / "model"), source.parent / "images/sea-000.jpg"
    assert np.linalg.norm(model.embed_images(photo, "joint")) == pytest.approx(1)
    assert model.embed_images(photo).shape == model.embed_texts("boat").shape == (1, 6)
    with pytest.raises(ttn_fast.InputError, match="does not know quokka"):
        model.embed_texts("quokka", "joint")


def test_a_sentence_encoder_is_stored_with_the_model_and_reads_any_word(work, tmp_path):
    saved("sentence", encoder := tmp_path / "encoder")
    settings = TINY | {"model.text_encoder": str(encoder)}
    assert ttn_fast.train_model(work / "targets", tmp_path / "model", settings=settings)["text_encoder"] == str(encoder)
    shutil.rmtree(encoder)
    assert_numpy_reads_as_torch(tmp_path / "model")
    assert np.linalg.norm(ttn_fast.load(tmp_path / "model").embed_texts("quokka", "joint")) == pytest.approx(1)


def test_auto_downloads_an_encoder_only_beside_a_downloaded_backbone(tmp_path):
    assert hub.sentence_encoder(PRETRAINED.model, "en") == "sentence-transformers/all-MiniLM-L6-v2"
    assert "multilingual" in hub.sentence_encoder(PRETRAINED.model, "de")
    assert hub.sentence_encoder(PRETRAINED.model.changed({"model.backbone": str(tmp_path)}), "en") is None
    assert hub.sentence_encoder(SMALL.model.changed({"model.text_encoder": "auto"}), "en") is None


def test_a_clip_starts_as_itself_at_its_own_size_and_adapts(work, source, tmp_path):
    saved("siglip", clip := tmp_path / "clip")
    photos, zero_shot = sorted(source.parent.glob("images/*")), ttn_fast.load(clip, precision="fp32")
    settings = {name: HEAD[name] for name in HEAD if "_size" not in name} | {"model.backbone": str(clip)}

    def vectors(model):
        return model.embed_texts(QUERIES, "joint"), model.embed_images(photos, "joint")

    def trained(name, changes):
        ttn_fast.train_model(work / "targets", tmp_path / name, settings=settings | {"train.batch_size": 16} | changes)
        return ttn_fast.load(tmp_path / name, precision="fp32")

    unmoved = trained("unmoved", {"train.learning_rate": 0.0})
    assert (unmoved.network.settings.image_size, unmoved.network.settings.crop_size) == (70, 70)
    for ours, theirs in zip(vectors(unmoved), vectors(zero_shot), strict=True):
        assert ours.shape[1] == JOINT_WIDTH
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    def right(model):
        """The share of subjects whose article finds one of its pictures first."""
        cosines = model.embed_texts(articles.values(), "joint") @ model.embed_images(photos, "joint").T
        return np.mean(
            [photos[row].name.startswith(name) for name, row in zip(articles, cosines.argmax(1), strict=True)]
        )

    articles = {row["title"].split()[0].lower(): row["text"] for row in read_jsonl(source)}
    assert right(zero_shot) < 0.5 < right(trained("adapted", {"train.steps": 200, "train.learning_rate": 0.2}))
