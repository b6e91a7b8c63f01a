"""Tiny pretrained backbones with random weights, saved as their libraries publish them."""

import json

import torch
from tiny import TINY

HEAD = {name: TINY[name] for name in TINY if name != "model.channels"} | {"model.image_size": 70, "model.crop_size": 70}
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


def saved(kind, folder):
    """The model as its library holds it."""
    torch.manual_seed(0)
    if kind.startswith("timm"):
        import timm

        name, arguments = {
            "timm-resnet": ("test_resnet", {}),
            "timm-vit": ("test_vit", {"depth": 1, "patch_size": 10}),
        }[kind]
        model = timm.create_model(name, pretrained_cfg_overlay={"mean": MEAN, "std": STD}, **arguments)
        timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
        return model.eval()

    import transformers as hf

    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vision = tower | {"image_size": 56, "patch_size": 14}
    model = {
        "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**vision)),
        "vit-classifier": lambda: hf.ViTForImageClassification(hf.ViTConfig(**vision)),
        "mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**vision)),
        "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        "clip": lambda: hf.CLIPModel(hf.CLIPConfig(text_config=tower, vision_config=vision)),
        "bert": lambda: hf.BertModel(hf.BertConfig(vocab_size=10, **tower)),
    }[kind]()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model.eval()
