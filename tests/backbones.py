"""Tiny pretrained models with random weights, saved as their libraries publish them.

`saved` makes image models, the CLIP-like `JOINT` ones, whose own size is 70 px, and a "sentence" encoder.
Their tokenizers spell any English word, and read up to `LENGTH` tokens.
"""

import json
import string

import torch
from safetensors.torch import save_file
from tiny import TINY

HEAD = {name: TINY[name] for name in TINY if name != "model.channels"} | {"model.image_size": 70, "model.crop_size": 70}
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
JOINT = ("clip", "siglip", "open-clip")
JOINT_WIDTH, LENGTH = 16, 64

_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_CHARACTERS = string.ascii_lowercase + string.digits
_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_CHARACTERS, *(f"##{one}" for one in _CHARACTERS), *".,!?"]


def saved(kind, folder):
    """The model as its library holds it."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    make = _timm if kind.startswith("timm") else _open_clip if kind == "open-clip" else _transformers
    return make(kind, folder).eval()


def _timm(kind, folder):
    import timm

    name, arguments = {
        "timm-resnet": ("test_resnet", {}),
        "timm-vit": ("test_vit", {"depth": 1, "patch_size": 10}),
    }[kind]
    model = timm.create_model(name, pretrained_cfg_overlay={"mean": MEAN, "std": STD}, **arguments)
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def _open_clip(_, folder):
    import open_clip

    config = {
        "embed_dim": JOINT_WIDTH,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 70, "patch_size": 14, "layers": 1, "width": 16, "head_width": 8},
        "text_cfg": {"context_length": LENGTH, "layers": 1, "width": 16, "heads": 2},
    }
    model = open_clip.CLIP(**config)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    _write(folder / "open_clip_config.json", {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}})
    return model


def _transformers(kind, folder):
    import transformers as hf

    vision = _TOWER | {"image_size": 56, "patch_size": 14}
    text = _TOWER | {"vocab_size": len(_TOKENS), "max_position_embeddings": LENGTH}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    towers = {"text_config": text, "vision_config": vision | {"image_size": 70}}
    model = {
        "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**vision)),
        "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**vision)),
        "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(num_register_tokens=2, **vision)),
        "deit": lambda: hf.DeiTModel(hf.DeiTConfig(**vision)),
        "vit-classifier": lambda: hf.ViTForImageClassification(hf.ViTConfig(**vision)),
        "mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**vision)),
        "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        "clip": lambda: hf.CLIPModel(hf.CLIPConfig(projection_dim=JOINT_WIDTH, **towers)),
        "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(**towers)),
        "siglip-vision": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**vision)),
        "bert": lambda: hf.BertModel(hf.BertConfig(vocab_size=10, **_TOWER)),
        "sentence": lambda: hf.BertModel(hf.BertConfig(**text | {"max_position_embeddings": 2 * LENGTH})),
    }[kind]()
    model.save_pretrained(folder)
    if kind in (*JOINT, "sentence"):
        hf.BertTokenizer({token: number for number, token in enumerate(_TOKENS)}).save_pretrained(folder)
    if kind == "sentence":
        _sentence_files(folder)
    else:
        _write(folder / "preprocessor_config.json", {"image_mean": MEAN, "image_std": STD})
    return model


def _sentence_files(folder):
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"name": name, "path": paths[name], "type": f"sentence_transformers.models.{name}"} for name in paths]
    _write(folder / "modules.json", modules)
    _write(folder / "sentence_bert_config.json", {"max_seq_length": LENGTH, "do_lower_case": False})
    _write(folder / "1_Pooling/config.json", {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True})


def _write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
