"""Every setting, by section. `docs/settings.md` is written from this file."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ttn_fast.config import Settings, setting
from ttn_fast.errors import InputError


@dataclass(frozen=True)
class DownloadSettings(Settings):
    section = "download"

    host: str = setting(
        "https://upload.wikimedia.org",
        "Where `--download` gets a dump's images: Wikimedia, with thumbnails from its thumb host, or a mirror.",
    )
    width: Literal[120, 250, 330, 500, 960, 1280] = setting(
        500, "Width of the thumbnails. A narrower picture comes at the next width that Wikimedia serves."
    )


@dataclass(frozen=True)
class IngestSettings(Settings):
    section = "ingest"

    language: str = setting("en", "The language to read from WIT or ImageCLEF, which hold several.")
    min_words: int = setting(1, "Drop articles with fewer words.", least=1)
    min_side: int = setting(1, "Drop images whose shorter side has fewer pixels.", least=1)
    jpeg_only: bool = setting(False, "Drop images whose content is not JPEG.")
    max_repeats: int = setting(
        10, "In a site or wiki, drop an image that is in more articles than this, or in most. 0 keeps all.", least=0
    )
    max_damaged: float | Literal["auto"] = setting(
        "auto",
        "Stop if a larger share of the records or images is damaged. `auto` is a tenth, and always allows ten.",
        least=0,
        most=1,
    )
    quality: int = setting(90, "JPEG quality of the packed images.", least=1, most=100)


_FEWEST_AUTO_TOPICS, _MOST_AUTO_TOPICS = 20, 400


@dataclass(frozen=True)
class TopicSettings(Settings):
    section = "topics"

    method: str = setting("lda", "How a text becomes a vector: lda, word2vec, doc2vec, fasttext or glove.")
    count: int | Literal["auto"] = setting(
        40,
        "Number of topics, or of the vectors' dimensions. `auto` is the square root of the number of articles, "
        "from 20 to 400, and at most half of them.",
        least=2,
        most=4096,
    )
    passes: int | Literal["auto"] = setting(
        "auto", "Passes over the corpus. `auto` is 20 for LDA and 50 for vectors, and fewer for a large one.", least=1
    )
    min_articles: int | Literal["auto"] = setting(
        "auto", "Drop words found in fewer articles. `auto` is one in 1,000, between 2 and 20.", least=1
    )
    max_share: float = setting(0.5, "Drop words found in a larger share of the articles.", least=0, most=1)
    max_words: int = setting(100_000, "Keep at most this many words, the most widespread.", least=1)
    language: str = setting(
        "en", "The texts' language code, for the lemmatiser and stop words. `none` uses neither, and `auto` detects it."
    )
    names_and_urls: bool = setting(
        True,
        "Keep names from the lemmatiser (Mars is not `mar`), and take no words from URLs.",
        before=False,
    )
    alpha: float | Literal["auto"] = setting(
        0.2, "LDA's prior on an article's topics. Larger is smoother. `auto` is 1 / count.", least=1e-4
    )
    start: Literal["nmf", "random"] = setting(
        "nmf", "Where LDA starts. `nmf` finds clearer topics, above all in a small corpus."
    )

    def count_for(self, articles: int) -> int:
        if self.count != "auto":
            return self.count
        return min(max(round(articles**0.5), min(articles // 2, _FEWEST_AUTO_TOPICS), 2), _MOST_AUTO_TOPICS)


@dataclass(frozen=True)
class FeedSettings(Settings):
    section = "feed"

    loader: Literal["auto", "dali", "dali+cpu", "nvjpeg", "nvjpeg+cpu", "resident", "cpu"] = setting(
        "auto", "What decodes the pictures. `+cpu` adds the cores. `resident` decodes once, and keeps them in memory."
    )
    held_out: float | Literal["auto"] = setting(
        0.02,
        "Share of the articles, at most 1,000, that are kept out of training to score it. "
        "`auto` is 2%; a small corpus holds out 32 articles, or 15% if that is fewer.",
        least=0,
        most=0.5,
    )

    def held_out_share(self, articles: int) -> float:
        return min(max(0.02, 32 / max(articles, 1)), 0.15) if self.held_out == "auto" else self.held_out


LAYERS = ("pool5", "fc6", "fc7", "prob")  # of every trained network
JOINT = "joint"  # the layer of the second head


SMALLEST_SIDE, LARGEST_SIDE = 67, 1024


class NetworkSpec(NamedTuple):
    """What a name in `model.backbone` stands for. It is only data, so that settings are checked without torch."""

    network: str  # "module:Class", a subclass of `models.network.Network`
    loss: str = ""  # a key of `models.losses.LOSSES`; by default, the one that suits the text encoder
    check: Callable[["ModelSettings"], None] = lambda _: None  # raises InputError for sizes that it cannot take


def _check_caffenet(settings: "ModelSettings") -> None:
    if settings.image_size > 256:
        raise InputError(f"model.image_size must be at most 256 for {settings.backbone}, not {settings.image_size}.")
    if settings.crop_size % 4 != 3:
        raise InputError(
            f"model.crop_size must be 3 more than a multiple of 4 to fit conv1, such as {settings.crop_size | 3}."
        )
    if any(width % 2 for width in settings.channels):
        raise InputError(f"model.channels must be even, not {list(settings.channels)}.")


CAFFENET = NetworkSpec("ttn_fast.models.caffenet:CaffeNet", check=_check_caffenet)
PRETRAINED = NetworkSpec("ttn_fast.models.pretrained:PretrainedNet")  # for any name that is not registered
TIMM = NetworkSpec("ttn_fast.models.timm_net:TimmNet")  # for such a name with `model.pretrained=false`
NETWORKS = {"caffenet": CAFFENET, "caffenet-bn": CAFFENET, "caffenet-6": CAFFENET}


def check_layer(layer: str) -> str:
    if layer not in (*LAYERS, JOINT):
        raise InputError(f"There is no layer {layer!r}. Choose from {', '.join(LAYERS)}, {JOINT}.")
    return layer


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The defaults are the paper's CaffeNet."""

    section = "model"

    backbone: str = setting(
        "caffenet",
        "`caffenet`; `caffenet-bn`, with batch norm in place of LRN, no groups, and pool5 averaged before fc6; "
        "`caffenet-6`, without conv1 and conv2, for small images; or a timm name, a Hugging Face name or a folder.",
    )
    pretrained: bool = setting(True, "With false, a timm backbone starts from random weights. A CaffeNet always does.")
    finetune: bool = setting(False, "Train a pretrained backbone too. Otherwise its features are computed once.")
    channels: tuple[int, int, int, int, int] = setting(
        (96, 256, 384, 384, 256), "Widths of conv1 to conv5. `caffenet-6` takes the last three.", least=2, most=8192
    )
    hidden: int = setting(4096, "Width of fc6 and fc7.", least=1, most=65_536)
    dropout: float = setting(0.5, "Share of fc6 and fc7 that training drops.", least=0, most=0.95)
    image_size: int = setting(256, "Side that pictures are squashed to.", least=SMALLEST_SIDE, most=LARGEST_SIDE)
    crop_size: int = setting(227, "Side of the crop that the network sees.", least=SMALLEST_SIDE, most=LARGEST_SIDE)
    average_flip: bool = setting(False, "Embed the mean of a picture and its mirror image, at twice the cost.")
    joint: int = setting(
        0, "Width of the second head, which learns from words. 0 has none. A CLIP keeps its own.", least=0, most=4096
    )
    text_encoder: str = setting(
        "none",
        "A sentence encoder's name or folder, which that head reads beside the words. A CLIP keeps its own. "
        "`auto` is a MiniLM for `topics.language` if the backbone is downloaded too, and else `none`.",
    )

    @property
    def spec(self) -> NetworkSpec:
        return NETWORKS.get(self.backbone, PRETRAINED if self.pretrained else TIMM)

    @property
    def is_pretrained(self) -> bool:
        return self.spec is PRETRAINED

    @property
    def is_timm(self) -> bool:
        """A timm architecture that trains from scratch."""
        return self.spec is TIMM

    @property
    def is_caffenet(self) -> bool:
        return self.spec.network == CAFFENET.network

    @property
    def is_frozen(self) -> bool:
        return self.is_pretrained and not self.finetune

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size > self.image_size:
            raise InputError(f"model.crop_size, {self.crop_size}, must not exceed model.image_size, {self.image_size}.")
        if not self.backbone:
            raise InputError(f"model.backbone is empty. Give {', '.join(NETWORKS)}, or a pretrained model.")
        if self.finetune and not self.is_pretrained:
            raise InputError(f"model.finetune is for a pretrained backbone, and {self.backbone} trains from scratch.")
        if self.text_encoder not in ("none", "auto") and not (self.joint and self.text_encoder):
            raise InputError("model.text_encoder takes a name, none or auto, and needs a model.joint above 0.")
        self.spec.check(self)


_AUTO_EPOCHS, _FEWEST_AUTO_STEPS, _LONG_RUN = 24, 200, 10_000
_CANDIDATES, _CANDIDATE_STEPS = 8, 20  # at least that many in a run, at multiples of that
_AUTO_CHECKPOINT_SECONDS = 60  # 2,000 steps may take a GPU less time than a checkpoint takes a disk


@dataclass(frozen=True)
class TrainSettings(Settings):
    """The defaults are the paper's."""

    section = "train"

    steps: int | Literal["auto"] = setting(
        520_000,
        "Number of training steps. `auto` is 24 epochs, and at least 200 steps. "
        "Past 10,000 steps it grows as the square root of the corpus, but never falls below one epoch.",
        least=1,
    )
    batch_size: int = setting(128, "Images in a step.", least=1, most=65_536)
    loss: Literal["sigmoid", "kl", "joint"] = setting(
        "sigmoid",
        "The topics' loss: the paper's sigmoid cross-entropy, or `kl` from a softmax. A joint head adds its own. "
        "With `joint`, that head's loss alone shapes pool5, and the topics are learned on top of it.",
    )
    optimizer: Literal["sgd", "apex", "muon", "adamw"] = setting(
        "sgd",
        "Caffe's SGD; the same on apex's FusedSGD; Muon, with AdamW for biases, norms, heads and a pretrained "
        "backbone; or AdamW for everything, which brings a rate of 0.001 and a decay of 0.05.",
    )
    learning_rate: float = setting(0.001, "The highest rate.", least=0)
    backbone_rate: float = setting(
        0.01, "A fine-tuned backbone learns at this share of `train.learning_rate`.", least=0
    )
    schedule: Literal["step", "linear", "cosine"] = setting(
        "step",
        "`step` divides the rate by 10 every `drop_every` steps. `linear` and `cosine` lower it to zero at the end.",
    )
    drop_every: int = setting(250_000, "Steps between drops of the `step` schedule.", least=1)
    warmup: int = setting(0, "Steps over which the rate first rises.", least=0)
    momentum: float = setting(0.9, "Momentum.", least=0, most=0.999)
    weight_decay: float = setting(5e-4, "Decay of the weights, not of biases or norms.", least=0)
    mixup: bool = setting(False, "Blend each sample, and its target, with another of the batch.")
    crop_scale: float = setting(
        0.0,
        "Take random resized crops that cover at least this share of the picture. 0 takes the paper's crops.",
        least=0,
        most=1,
    )
    keep: Literal["last", "best"] = setting(
        "last",
        "Which weights the model gets: the last, or the latest that none clearly beat on the held-out pictures.",
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "What the network computes in. Weights are kept in fp32."
    )
    cuda_graph: bool = setting(True, "On a GPU, replay the step as one CUDA graph.")
    compile: bool = setting(False, "Run a timm network or a fine-tuned backbone through `torch.compile`.")
    log_every: int = setting(20, "Steps between lines of metrics.jsonl.", least=1)
    checkpoint_every: int = setting(2000, "Steps between checkpoints, each with the held-out loss.", least=1)
    checkpoint_seconds: float | Literal["auto"] = setting(
        "auto",
        "A checkpoint that falls due sooner than this after the last is passed over. `auto` is 60 on a GPU, else 0.",
        least=0,
    )
    patience: float = setting(120.0, "Seconds for which a process may be silent before the others give up.", least=5)

    def total_steps(self, images: int) -> int:
        if self.steps != "auto":
            return self.steps
        steps = _AUTO_EPOCHS * images // self.batch_size
        return max(min(steps, math.isqrt(steps * _LONG_RUN)), -(-images // self.batch_size), _FEWEST_AUTO_STEPS)

    def is_candidate(self, step: int, steps: int) -> bool:
        """Whether `keep=best` tries these weights although no checkpoint is due, as a short run has too few."""
        every = _CANDIDATE_STEPS * max(steps // (_CANDIDATES * _CANDIDATE_STEPS), 1)
        return self.keep == "best" and every < self.checkpoint_every and step % every == 0

    def seconds_between_checkpoints(self, on_gpu: bool) -> float:
        return _AUTO_CHECKPOINT_SECONDS * on_gpu if self.checkpoint_seconds == "auto" else self.checkpoint_seconds

    def learning_rate_at(self, step: int, steps: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        decay = {
            "step": 0.1 ** (step // self.drop_every),
            "linear": 1 - step / steps,
            "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
        }[self.schedule]
        return self.learning_rate * decay * min(1, (step + 1) / (self.warmup + 1))


@dataclass(frozen=True)
class DetectSettings(Settings):
    """The defaults are Fast R-CNN's."""

    section = "detect"

    short_side: int = setting(600, "Pictures are scaled to this shorter side.", least=32, most=2000)
    long_side: int = setting(1000, "The longer side is kept within this, by scaling further.", least=32, most=4000)
    regions: int = setting(64, "Regions that a step draws from each picture.", least=4, most=4096)
