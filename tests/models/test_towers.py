import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backbones import JOINT, JOINT_WIDTH, LENGTH, MEAN, STD, saved

from ttn_fast import InputError
from ttn_fast.config.settings import ModelSettings
from ttn_fast.data.feature_cache import FeatureStore
from ttn_fast.models import hub
from ttn_fast.models.backbones import published_backbone, stored_backbone
from ttn_fast.models.plain import Backbone
from ttn_fast.models.text_tower import TextTower
from ttn_fast.storage.output import Plan, open_output

RGB = torch.rand(2, 3, 70, 70, generator=torch.Generator().manual_seed(0)) * 255
PIXELS = (RGB / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
TEXTS = ["A long text. " * 500, "A man, riding a HORSE!", "", "Café crème"]


def settings(folder, size=70, **changes):
    return ModelSettings(backbone=str(folder), image_size=size, crop_size=size, **changes)


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def class_and_patches(tokens, first_patch):
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], 1)


@pytest.mark.parametrize("kind", JOINT)
def test_a_joint_backbone_is_the_image_half(tmp_path, kind):
    theirs, ours = saved(kind, tmp_path), published_backbone(settings(tmp_path))
    expected = theirs.encode_image(PIXELS) if kind == "open-clip" else theirs.get_image_features(PIXELS).pooler_output
    assert (hub.own_size(tmp_path), ours.description["joint"], ours.description["width"]) == (
        (70, 70),
        True,
        JOINT_WIDTH,
    )
    assert not any("text" in name or "token_embedding" in name for name in ours.state_dict())

    shutil.rmtree(tmp_path)
    tuned = stored_backbone(settings(tmp_path, finetune=True), ours.description, ours.state_dict())
    for backbone in (ours, tuned):
        torch.testing.assert_close(backbone(RGB), expected, atol=1e-4, rtol=1e-4)
    assert all(weight.requires_grad for weight in tuned.parameters() if weight.ndim > 1)


@pytest.mark.parametrize("kind", JOINT)
def test_a_joint_backbone_takes_other_sizes(tmp_path, kind):
    saved(kind, tmp_path)
    assert published_backbone(settings(tmp_path, 280)).description["width"] == JOINT_WIDTH


@pytest.mark.parametrize(("kind", "first_patch"), [("registers", 5), ("dinov3", 3), ("deit", 2), ("siglip-vision", 0)])
def test_each_model_has_its_own_pooling(tmp_path, kind, first_patch):
    options = {"interpolate_pos_encoding": True} if kind in ("deit", "siglip-vision") else {}
    output = saved(kind, tmp_path)(PIXELS, **options)
    expected = class_and_patches(output.last_hidden_state, first_patch) if first_patch else output.pooler_output
    torch.testing.assert_close(published_backbone(settings(tmp_path))(RGB), expected, atol=1e-4, rtol=1e-4)


def test_an_older_description_keeps_its_vectors_and_has_its_own_feature_file(tmp_path):
    theirs, new = saved("registers", tmp_path), published_backbone(settings(tmp_path))
    about = {key: value for key, value in new.description.items() if key not in Backbone.POOLING_KEYS}
    old = stored_backbone(settings(tmp_path), about, new.state_dict())
    torch.testing.assert_close(old(RGB), class_and_patches(theirs(PIXELS).last_hidden_state, 1), atol=1e-4, rtol=1e-4)

    networks = (SimpleNamespace(settings=settings(tmp_path), backbone=backbone) for backbone in (old, new))
    before, after = (FeatureStore(tmp_path, network, torch.float32) for network in networks)
    assert before.file.path != after.file.path


def test_open_clip_is_never_sent_to_another_repository(tmp_path):
    saved("open-clip", tmp_path)
    config = json.loads((tmp_path / "open_clip_config.json").read_text())["model_cfg"]
    elsewhere = {"vision_cfg": {"timm_model_name": "local-dir:other"}, "text_cfg": {"hf_model_name": "./other"}}
    edit(tmp_path / "open_clip_config.json", model_cfg=config | elsewhere)
    with pytest.raises(InputError, match="has no architecture local-dir:other"):
        published_backbone(settings(tmp_path))
    with pytest.raises(InputError, match="needs hf_model_name"):
        TextTower.published(tmp_path)


def test_only_a_caffenet_is_limited_to_the_stored_size():
    assert settings("a/backbone", 1024).crop_size == 1024
    with pytest.raises(InputError, match="at most 256 for caffenet"):
        ModelSettings(image_size=300)


@torch.no_grad()
def text_vectors(kind, model, folder, pool=lambda tokens: tokens.mean(1)):
    """By the library's own pipeline."""
    if kind == "open-clip":
        import open_clip

        return model.encode_text(open_clip.tokenize(TEXTS, LENGTH), normalize=True)
    from transformers import AutoTokenizer

    tokenizer, options = AutoTokenizer.from_pretrained(folder), {"max_length": LENGTH, "return_tensors": "pt"}
    if kind == "sentence":
        each = (tokenizer(text, truncation=True, **options) for text in TEXTS)
        return F.normalize(torch.cat([pool(model(**one).last_hidden_state) for one in each]))
    ids = tokenizer(TEXTS, truncation=True, padding="max_length", **options).input_ids
    return F.normalize(model.get_text_features(ids).pooler_output)


@pytest.mark.parametrize("kind", [*JOINT, "sentence"])
def test_a_text_tower_gives_the_librarys_vectors_also_when_stored(tmp_path, kind):
    expected = text_vectors(kind, saved(kind, folder := tmp_path / kind), folder).numpy()
    tower = TextTower.published(folder).to("cpu")
    shutil.rmtree(folder)
    with open_output(tmp_path / "model", "model", False, reads=[]) as output:
        tower.save(output.staging)
        model = output.publish(Plan({}, {}), {})
    stored = TextTower.stored(model)

    assert (stored.fingerprint, stored.width, stored.description["name"]) == (tower.fingerprint, 16, f".../{kind}")
    assert all(name.startswith("text_tower") for name in model.files)
    assert not any("vis" in name for name in stored._model.state_dict())
    np.testing.assert_allclose(tower.embed(TEXTS * 9), np.tile(expected, (9, 1)), atol=1e-5)
    np.testing.assert_allclose(stored.embed([TEXTS[0] * 1600]), expected[:1], atol=1e-5)
    np.testing.assert_allclose(stored.embed([TEXTS[1] + "\udcff"]), expected[1:2], atol=1e-5)
    np.testing.assert_allclose(stored.embed(["A ｍan, ri\u00adding a\u00a0HOR\u200bSE!"]), expected[1:2], atol=1e-5)
    np.testing.assert_allclose(stored.embed(TEXTS, torch.bfloat16), expected, atol=0.03)
    assert stored.embed([]).shape == (0, 16)


@pytest.mark.parametrize(("mode", "place"), [("cls", 0), ("lasttoken", -1)])
def test_a_sentence_encoders_files_choose_its_pooling(tmp_path, mode, place):
    expected = text_vectors("sentence", saved("sentence", tmp_path), tmp_path, lambda tokens: tokens[:, place])
    by_mean = TextTower.published(tmp_path)
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    tower = TextTower.published(tmp_path)
    np.testing.assert_allclose(tower.embed(TEXTS), expected, atol=1e-5)
    assert tower.fingerprint != by_mean.fingerprint


def test_berts_vocabulary_stands_in_for_a_tokenizer(tmp_path):
    expected = text_vectors("sentence", saved("sentence", tmp_path), tmp_path)
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (tmp_path / "tokenizer.json").unlink()
    np.testing.assert_allclose(TextTower.published(tmp_path).embed(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "modules.json").unlink(), "neither a text tower nor"),
        (lambda folder: (folder / "modules.json").write_text('[{"type": "models.Dense"}]'), "modules are Dense"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: edit(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True), "mean and max_tokens"),
        (lambda folder: edit(folder / hub.PROMPTS, default_prompt_name="query"), "a default prompt"),
        (lambda folder: edit(folder / "config.json", model_type="mine"), "own code is never run"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=2), "its weights lack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, damage, message):
    saved("sentence", tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=f"model.text_encoder .* cannot embed texts: .*{message}"):
        TextTower.published(tmp_path)
