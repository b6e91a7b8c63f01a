"""A frozen, published text model: the text half of a CLIP-like model, or a sentence encoder.

As for a backbone, its description holds all that rebuilding it takes, beside the weights and the tokenizer.
"""

import json
import string
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ttn_fast.errors import InputError
from ttn_fast.models import hub
from ttn_fast.models.backbones import building, library_version, rebuilding
from ttn_fast.models.factory import save_tensors
from ttn_fast.models.hub import read_config, refusing
from ttn_fast.models.network import Network
from ttn_fast.models.plain import open_clip_weights, transformers_config, transformers_model, without_code
from ttn_fast.storage.artefact import Artefact, digest
from ttn_fast.storage.private import public_name
from ttn_fast.text.typography import plain
from ttn_fast.utils.files import PathLike, write_json

DESCRIPTION, _WEIGHTS, _TOKENIZER = "text_tower.json", "text_tower.safetensors", "text_tower_tokenizer.json"
_BATCH = 32
_CHARACTERS_PER_TOKEN = 32  # far more than any language needs, so cutting a text there changes none of its tokens
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CLEANERS: dict[str, Callable[[str], str]] = {
    "none": str,
    "lower": str.lower,
    "siglip": lambda text: text.lower().translate(_NO_PUNCTUATION),  # its tokenizer.json would leave <, > and / in
}
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "lasttoken"}  # their older and newer names


class TextTower:
    """From texts to unit vectors. It is no `nn.Module`, so a network that holds one neither saves nor trains it."""

    def __init__(self, description: dict[str, Any], tokenizer: str, weights: Path | None = None) -> None:
        """`tokenizer` is a tokenizer.json's text, or empty for open_clip's own. `weights` is the published folder."""
        self.description, self._tokenizer, self._device = description, tokenizer, torch.device("cpu")
        with building(description["name"], description["library"]), torch.random.fork_rng(devices=[]):
            config = without_code(description["config"])
            if description["library"] == "open_clip":
                self._model = _open_clip_model(config, weights)
            else:
                self._model = transformers_model(config, weights, without=("vision", "visual"))
            self._encode = _encoder(description, tokenizer)
        self._model.eval().requires_grad_(False)

    @classmethod
    def published(cls, name: PathLike, *, called: str = "model.text_encoder") -> Self:
        """`name` and `called` are as for `find_backbone`."""
        folder = hub.find_backbone(str(name), called=called)
        with refusing(f"{called} {name} cannot embed texts", "Give a CLIP-like or a sentence-transformers model"):
            if hub.is_open_clip(folder):
                description, tokenizer = _from_open_clip(folder)
            else:
                description, tokenizer = (_from_clip if hub.has_text_tower(folder) else _from_sentence_encoder)(folder)
            tower = cls({"name": str(name)} | description, tokenizer, folder)
            _, width = tower._embed_batch(["a picture"], torch.float32).shape
        tower.description |= {"width": width, "version": library_version(description["library"])}
        return tower

    @classmethod
    def stored(cls, model: Artefact) -> Self:
        """The tower that `save` wrote into a MODEL."""
        if DESCRIPTION not in model.files:
            raise InputError(f"{model.path} has no text tower.")
        description = json.loads(model.load(DESCRIPTION, Path.read_bytes))
        tokenizer = model.load(_TOKENIZER, Path.read_bytes).decode() if _TOKENIZER in model.files else ""
        weights = model.load(_WEIGHTS, load_file)
        with rebuilding("The text tower", description):
            tower = cls(description, tokenizer)
            tower._model.load_state_dict(weights)
        return tower

    def save(self, folder: Path) -> None:
        write_json(folder / DESCRIPTION, self._public_description)
        save_tensors(self._model.state_dict(), folder / _WEIGHTS)
        if self._tokenizer:
            (folder / _TOKENIZER).write_bytes(self._tokenizer.encode())

    @property
    def width(self) -> int:
        return self.description["width"]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides its vectors."""
        content = xxhash.xxh3_128(self._tokenizer.encode())
        for tensor in self._model.state_dict().values():
            content.update(tensor.cpu().flatten().numpy().data)
        return digest([content.hexdigest(), self._public_description])

    @property
    def _public_description(self) -> dict[str, Any]:
        return self.description | {"name": public_name(self.description["name"])}

    def to(self, device: torch.device | str) -> Self:
        self._device = torch.device(device)
        self._model.to(self._device)
        return self

    def embed(self, texts: Sequence[str], dtype: torch.dtype = torch.float32) -> np.ndarray:
        """`[n, width]` float32 unit rows, computed in `dtype`. Of a long text, only the start counts."""
        vectors = np.empty((len(texts), self.width), np.float32)
        order = np.argsort([len(text) for text in texts], kind="stable")  # texts of like length need little padding
        for start in range(0, len(texts), _BATCH):
            rows = order[start : start + _BATCH].tolist()
            vectors[rows] = self._embed_batch([texts[row] for row in rows], dtype)
        return vectors

    @torch.inference_mode()
    def _embed_batch(self, texts: list[str], dtype: torch.dtype) -> np.ndarray:
        ids_BT, mask_BT = (tensor.to(self._device) for tensor in self._tokenise(texts))
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
            vectors = self._pooled(ids_BT, mask_BT)
        return F.normalize(vectors.float()).cpu().numpy()

    def _tokenise(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Token ids and the attention mask."""
        most, pad_id = self.description["max_length"], self.description["pad_id"]
        # A tokenizer refuses the lone surrogates that stand for undecodable bytes in a command's arguments.
        starts = (text[: most * _CHARACTERS_PER_TOKEN].encode(errors="ignore").decode() for text in texts)
        rows = [self._encode(plain(start)) for start in starts]
        if pad_id is not None:
            rows = [row + [pad_id] * (most - len(row)) for row in rows]
        ids_BT = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True)
        return ids_BT, (torch.arange(ids_BT.shape[1]) < torch.tensor([[len(row)] for row in rows])).long()

    def _pooled(self, ids_BT: Tensor, mask_BT: Tensor) -> Tensor:
        model: Any = self._model
        if self.description["library"] == "open_clip":
            return model(ids_BT)
        if (pooling := self.description["pooling"]) == "joint":
            return model.get_text_features(input_ids=ids_BT, attention_mask=mask_BT, return_dict=True).pooler_output
        tokens_BTD = model(input_ids=ids_BT, attention_mask=mask_BT, return_dict=True).last_hidden_state
        if pooling == "mean":
            return (tokens_BTD.float() * mask_BT[..., None]).sum(1)  # normalising makes dividing needless
        return tokens_BTD[:, 0] if pooling == "cls" else tokens_BTD[torch.arange(len(ids_BT)), mask_BT.sum(1) - 1]


# Each of the next three gives a description and a tokenizer. A `pad_id` marks a tower that attends to its padding, as
# SigLIP does, and so needs all of `max_length`.


def choose_text_tower(network: Network, language: str) -> TextTower | None:
    """For a joint head: a CLIP's own, or else the one that `model.text_encoder` asks for."""
    settings = network.settings
    if not network.is_clip_like:
        name = hub.sentence_encoder(settings, language)
        return TextTower.published(name) if name else None
    if settings.text_encoder not in ("auto", "none"):
        raise InputError(f"{settings.backbone} has its own text tower. Leave out model.text_encoder.")
    return TextTower.published(settings.backbone, called="model.backbone")


def _from_open_clip(folder: Path) -> tuple[dict[str, Any], str]:
    config = read_config(folder / hub.OPEN_CLIP_CONFIG)["model_cfg"]
    text, options = config["text_cfg"], config["text_cfg"].get("tokenizer_kwargs") or {}
    unknown = [key for key in ("hf_model_name", "tokenizer_mode", "tokenizer_type", "variable_text") if text.get(key)]
    if unknown := unknown + [key for key in options if key != "clean"]:
        raise ValueError(f"its text tower needs {unknown[0]}, which is not supported")
    tokenizer = _read_tokenizer(folder) if text.get("hf_tokenizer_name") else ""
    sees_padding = text.get("no_causal_mask") or text.get("embed_cls") or text.get("pool_type") == "last"
    sees_padding = sees_padding or text.get("text_arch", "clip") != "clip"
    return {
        "library": "open_clip",
        "config": {"embed_dim": config["embed_dim"], "text_cfg": text, "quick_gelu": config.get("quick_gelu", False)},
        "pooling": "joint",
        "clean": options.get("clean", "whitespace" if tokenizer else "lower"),
        "max_length": text.get("context_length", 77),
        "pad_id": (_pad_id(folder, tokenizer) if tokenizer else 0) if sees_padding else None,
    }, tokenizer


def _from_clip(folder: Path) -> tuple[dict[str, Any], str]:
    config, tokenizer = read_config(folder / hub.CONFIG), _read_tokenizer(folder)
    is_siglip = config["model_type"] == "siglip"
    is_siglip_1 = read_config(folder / hub.TOKENIZER_CONFIG).get("tokenizer_class") == "SiglipTokenizer"
    return {
        "library": "transformers",
        "config": config,
        "pooling": "joint",
        "clean": "siglip" if is_siglip_1 else "lower" if is_siglip else "none",  # SigLIP 2 learned from lower case
        "max_length": _max_length(folder, config),
        "pad_id": _pad_id(folder, tokenizer) if is_siglip else None,
    }, tokenizer


def _from_sentence_encoder(folder: Path) -> tuple[dict[str, Any], str]:
    if not (modules := read_config(folder / hub.MODULES)):
        raise ValueError(f"it has neither a text tower nor the {hub.MODULES} of a sentence encoder")
    steps = [module["type"].rpartition(".")[2] for module in modules]
    if steps not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(f"its modules are {', '.join(steps)}, and only Transformer, Pooling and Normalize are read")
    config, options = read_config(folder / hub.CONFIG), read_config(folder / hub.SENTENCE_CONFIG)
    unknown = [key for key in options if key.endswith(("_args", "_kwargs")) and options[key]]
    if unknown or read_config(folder / hub.PROMPTS).get("default_prompt_name"):
        raise ValueError(f"it needs {unknown[0] if unknown else 'a default prompt'}, which is not supported")
    return {
        "library": "transformers",
        "config": config,
        "pooling": _pooling(read_config(folder / Path(modules[1]["path"]).name / hub.CONFIG)),
        "clean": "lower" if options.get("do_lower_case") else "none",
        "max_length": options.get("max_seq_length") or _max_length(folder, config),
        "pad_id": None,
    }, _read_tokenizer(folder)


def _pooling(config: dict[str, Any]) -> str:
    chosen = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = config.get("pooling_mode") or [_POOLINGS.get(mode, mode) for mode in chosen]
    if (pooling := modes if isinstance(modes, str) else " and ".join(modes)) not in _POOLINGS.values():
        raise ValueError(f"its pooling is {pooling or 'not stated'}, and not one of {', '.join(_POOLINGS.values())}")
    return pooling


def _max_length(folder: Path, config: dict[str, Any]) -> int:
    with building(str(folder), "transformers"):
        positions = transformers_config(without_code(config)).get_text_config().max_position_embeddings
    return int(min(positions, read_config(folder / hub.TOKENIZER_CONFIG).get("model_max_length", positions)))


def _read_tokenizer(folder: Path) -> str:
    from tokenizers import BertWordPieceTokenizer

    if (folder / hub.TOKENIZER).is_file():
        return (folder / hub.TOKENIZER).read_bytes().decode()
    options = read_config(folder / hub.TOKENIZER_CONFIG)
    is_bert = options.get("tokenizer_class", "BertTokenizer") in ("BertTokenizer", "BertTokenizerFast")
    if not (is_bert and (folder / hub.VOCABULARY).is_file()):
        raise ValueError(f"it has no {hub.TOKENIZER}")
    case = {"lowercase": options.get("do_lower_case", True), "strip_accents": options.get("strip_accents")}
    return BertWordPieceTokenizer(str(folder / hub.VOCABULARY), **case).to_str()


def _pad_id(folder: Path, tokenizer: str) -> int:
    token = read_config(folder / hub.TOKENIZER_CONFIG)["pad_token"]
    special = {added["content"]: added["id"] for added in json.loads(tokenizer)["added_tokens"]}
    return special[token["content"] if isinstance(token, dict) else token]


def _encoder(description: dict[str, Any], tokenizer: str) -> Callable[[str], list[int]]:
    """From a text to at most `max_length` token ids, the special ones included."""
    from tokenizers import Tokenizer

    most = description["max_length"]
    if description["library"] == "open_clip":
        from open_clip.tokenizer import SimpleTokenizer, get_clean_fn

        if not tokenizer:
            own = SimpleTokenizer(clean=description["clean"])
            return lambda text: [own.sot_token_id, *own.encode(text)[: most - 2], own.eot_token_id]
        clean = get_clean_fn(description["clean"])
    else:
        clean = _CLEANERS[description["clean"]]
    parsed = Tokenizer.from_str(tokenizer)
    parsed.no_padding()
    parsed.enable_truncation(most)
    return lambda text: parsed.encode(clean(text)).ids


def _open_clip_model(config: dict[str, Any], weights: Path | None) -> nn.Module:
    from open_clip.model import _build_text_tower

    text = config["text_cfg"] | {"hf_model_name": None, "output_tokens": False}  # that name would be downloaded
    tower = _build_text_tower(config["embed_dim"], text, config["quick_gelu"])
    if weights:
        own = open_clip_weights(weights, lambda name: not name.startswith(("visual.", "logit_")))
        tower.load_state_dict({name.removeprefix("text."): tensor for name, tensor in own.items()})
    return tower
