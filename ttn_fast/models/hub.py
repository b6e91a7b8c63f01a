"""Finding a published model, in a folder or on Hugging Face, and reading what its files say, without torch.

Only JSON, safetensors and vocabularies are fetched: never pickled weights, nor code.
"""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ttn_fast.config import suggestion
from ttn_fast.config.settings import LARGEST_SIDE, NETWORKS, SMALLEST_SIDE, ModelSettings
from ttn_fast.errors import InputError, require
from ttn_fast.storage.artefact import content_hash, digest

PREFIX = "hf-hub:"  # as in timm and open_clip, it marks a name that could also be a path
COMMIT = "[0-9a-f]{40}"
CONFIG, OPEN_CLIP_CONFIG, PREPROCESSOR = "config.json", "open_clip_config.json", "preprocessor_config.json"
TOKENIZER, TOKENIZER_CONFIG, VOCABULARY = "tokenizer.json", "tokenizer_config.json", "vocab.txt"
MODULES, SENTENCE_CONFIG, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_PROCESSOR = "processor_config.json"
_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"
_TEXT_FILES = (TOKENIZER, TOKENIZER_CONFIG, VOCABULARY, MODULES, SENTENCE_CONFIG, PROMPTS, f"*Pooling/{CONFIG}")
_SMALL_FILES = (CONFIG, OPEN_CLIP_CONFIG, PREPROCESSOR, _PROCESSOR, *_TEXT_FILES)
_LABELS = ("id2label", "label2id", "label_names", "label_descriptions")
_ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# The types in transformers whose get_image_features and get_text_features give one vector each, in the same space.
_CLIP_LIKE = ("aimv2", "align", "altclip", "chinese_clip", "clip", "metaclip_2", "siglip", "vision-text-dual-encoder")


def find_backbone(name: str, *, called: str = "model.backbone") -> Path:
    """A folder, or else a hub name as `owner/model[@revision]`, or else a timm name, which are downloaded.

    `called` is the word that messages put before the name.
    """
    what = f"{called} {name}"
    require("pretrained", what, "timm", "transformers")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or folder.is_absolute() or name.startswith(".") or name.partition("@")[0].count("/") > 1:
            raise InputError(f"{what} is not a folder. Give the one with {CONFIG} and {_WEIGHTS}.")
        way_out = "Check the name and the connection, or give a folder that holds the model"
        with refusing(f"{what} is no folder, and cannot be downloaded from Hugging Face", way_out):
            folder = _download(hub_name(name))
    if not has_config(folder):
        raise InputError(f"{what} has no {CONFIG}. Give a model as timm, transformers or open_clip saves it.")
    if not _has_weights(folder):
        raise InputError(
            f"{what} has no {_WEIGHTS if (folder / CONFIG).is_file() else _OPEN_CLIP_WEIGHTS}. Pickled weights "
            "(.bin, .pth) can run code, so they are never read. Convert them to safetensors, or choose another model."
        )
    if is_open_clip(folder):
        require("pretrained", what, "open_clip")
    return folder


def hub_name(name: str) -> str:
    """`owner/model[@revision]`, for a hub name or a timm name."""
    return name.removeprefix(PREFIX) if "/" in name else _name_of_timm_weights(name)


def pinned(name: str, folder: Path) -> str:
    """`owner/model@commit` for the `folder` that `find_backbone` downloaded. A folder's name stays as it is."""
    if Path(name).expanduser().is_dir():
        return name
    repository = folder.parents[1].name  # the cache's layout is models--owner--model/snapshots/commit
    return f"{repository.removeprefix('models--').replace('--', '/')}@{folder.name}"


def folder_fingerprint(folder: Path) -> str:
    """A hash of its configuration and weights. Stored models record it, so an image model's must never change."""
    patterns = ["*config.json", "*.safetensors", *(_TEXT_FILES if (folder / MODULES).is_file() else ())]
    files = sorted({file for pattern in patterns for file in folder.glob(pattern)})
    return digest(list(map(content_hash, files)))


def local_fingerprint(settings: ModelSettings) -> dict[str, str]:
    """A folder's name, unlike a hub's, says nothing of what is in it."""
    names = {"backbone": settings.backbone} if settings.is_pretrained else {}
    names |= {"text_encoder": settings.text_encoder} if settings.text_encoder not in ("auto", "none") else {}
    folders = {role: Path(name).expanduser() for role, name in names.items()}
    return {role: folder_fingerprint(folder) for role, folder in folders.items() if folder.is_dir()}


def sentence_encoder(settings: ModelSettings, language: str) -> str | None:
    """The name that `model.text_encoder` stands for. `auto` makes no run need the network that would not otherwise."""
    if settings.text_encoder != "auto":
        return None if settings.text_encoder == "none" else settings.text_encoder
    if not settings.is_pretrained or Path(settings.backbone).expanduser().is_dir():
        return None
    return _ENGLISH_ENCODER if language == "en" else _MULTILINGUAL_ENCODER


def has_config(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (CONFIG, OPEN_CLIP_CONFIG))


def is_open_clip(folder: Path) -> bool:
    """A folder may hold timm's or transformers' form too. open_clip's comes first, as it always has both towers."""
    return (folder / OPEN_CLIP_CONFIG).is_file() and (folder / _OPEN_CLIP_WEIGHTS).is_file()


def has_text_tower(folder: Path) -> bool:
    """Whether it is CLIP-like: it embeds pictures and texts in one space."""
    with _reading(folder):
        return is_open_clip(folder) or read_config(folder / CONFIG).get("model_type") in _CLIP_LIKE


def own_size(folder: Path) -> tuple[int, int]:
    """The `image_size` and `crop_size` of the model's own preprocessing, within the limits of those settings."""
    with _reading(folder):
        size, crop = (min(max(int(side), SMALLEST_SIDE), LARGEST_SIDE) for side in _stated_size(folder))
    return max(size, crop), crop


def preprocessing(folder: Path) -> dict[str, Any]:
    """The settings of a transformers model's image processor, if it has any."""
    return read_config(folder / PREPROCESSOR) or read_config(folder / _PROCESSOR).get("image_processor", {})


def read_config(path: Path) -> Any:
    """JSON without a classifier's labels. A missing file counts as empty."""
    if not path.is_file():
        return {}
    return json.loads(path.read_bytes(), object_hook=lambda table: {k: v for k, v in table.items() if k not in _LABELS})


@contextmanager
def refusing(what: str, way_out: str) -> Iterator[None]:
    """On another's files, these libraries raise almost any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {cause(error)}. {way_out}.") from None


def cause(error: BaseException) -> str:
    """A library's error as part of a sentence."""
    return f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300].rstrip(".")


def _reading(folder: Path) -> AbstractContextManager[None]:
    return refusing(f"The configuration in {folder} cannot be used", "Give a model as its library saved it")


def _stated_size(folder: Path) -> tuple[float, float]:
    if is_open_clip(folder):
        side = _side(read_config(folder / OPEN_CLIP_CONFIG)["model_cfg"]["vision_cfg"].get("image_size", 224))
        return side, side
    config, steps = read_config(folder / CONFIG), preprocessing(folder)
    if "architecture" in config:
        side = _side(config["pretrained_cfg"]["input_size"])
        return side / config["pretrained_cfg"].get("crop_pct", 1), side
    side = _side(steps.get("size") or config.get("vision_config", config).get("image_size", 224))
    if steps.get("crop_size") and steps.get("do_center_crop", True):
        return side, _side(steps["crop_size"])
    is_cropped = steps.get("crop_pct") and side < 384  # ConvNeXt's processor squashes larger pictures whole
    return side / steps["crop_pct"] if is_cropped else side, side


def _side(size: int | list[int] | dict[str, int]) -> int:
    if isinstance(size, dict):
        return size.get("shortest_edge") or size["height"]
    return size[-1] if isinstance(size, list) else size


def _name_of_timm_weights(timm_name: str) -> str:
    import timm

    known = timm.list_pretrained()
    if timm_name not in known and timm_name not in timm.list_models():
        raise InputError(
            f"There is no backbone {timm_name}.{suggestion(timm_name, [*NETWORKS, *known])} "
            f"Give {', '.join(NETWORKS)}, a timm name, a Hugging Face name as owner/model, or a folder."
        )
    if not (name := getattr(timm.get_pretrained_cfg(timm_name), "hf_hub_id", None)):
        raise InputError(f"timm has no weights for {timm_name} on the Hugging Face hub. Choose another backbone.")
    return name


def _has_weights(folder: Path) -> bool:
    has_own = (folder / CONFIG).is_file() and any((folder / file).is_file() for file in (_WEIGHTS, _SHARDS))
    return has_own or is_open_clip(folder)


def _download(name: str) -> Path:
    repository, _, revision = name.partition("@")
    if re.fullmatch(COMMIT, revision):  # a commit never changes, so the hub need not be asked again
        with suppress(OSError):
            if _has_weights(folder := _snapshot(repository, revision, cached_only=True)):
                return folder
    return _snapshot(repository, revision, cached_only=False)


def _snapshot(repository: str, revision: str, cached_only: bool) -> Path:
    """A repository may hold the same weights for two libraries, so the small files come first and say which to get."""
    from huggingface_hub import snapshot_download

    def fetch(revision: str | None, *weights: str) -> Path:
        files = [*_SMALL_FILES, *weights]
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=files, local_files_only=cached_only)
        )

    folder = fetch(revision or None)
    commit = folder.name  # a branch could move between two calls
    if (folder / OPEN_CLIP_CONFIG).is_file() and is_open_clip(fetch(commit, _OPEN_CLIP_WEIGHTS)):
        return folder
    return fetch(commit, _WEIGHTS, _SHARDS, "model-*.safetensors")
