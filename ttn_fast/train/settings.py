from dataclasses import dataclass
from typing import Literal

from ttn_fast.config import Settings, setting

_AUTO_EPOCHS, _FEWEST_AUTO_STEPS, _MOST_AUTO_STEPS = 24, 200, 10_000
_AUTO_CHECKPOINT_SECONDS = 60  # 2,000 steps may take a GPU less time than a checkpoint takes a disk


@dataclass(frozen=True)
class TrainSettings(Settings):
    """The defaults are the paper's."""

    section = "train"

    steps: int | Literal["auto"] = setting(
        520_000, "Updates. `auto` is 24 epochs, between 200 and 10,000 steps.", least=1
    )
    batch_size: int = setting(128, "Images in a step.", least=1, most=65_536)
    optimizer: Literal["sgd", "apex", "muon"] = setting(
        "sgd", "Caffe's SGD, the same on apex's FusedSGD, or Muon with AdamW for the biases, norms, fc8 and a backbone."
    )
    learning_rate: float = setting(0.001, "The highest rate.", least=0)
    backbone_rate: float = setting(
        0.01, "The share of that rate at which a pretrained backbone is fine-tuned.", least=0
    )
    schedule: Literal["step", "linear"] = setting(
        "step", "`step` divides the rate by 10 every `drop_every` steps. `linear` lowers it to zero at the last step."
    )
    drop_every: int = setting(250_000, "Steps between drops of the `step` schedule.", least=1)
    warmup: int = setting(0, "Steps over which the rate first rises.", least=0)
    momentum: float = setting(0.9, "Momentum.", least=0, most=0.999)
    weight_decay: float = setting(5e-4, "Decay of the weights, not of biases or norms.", least=0)
    mixup: bool = setting(False, "Blend each sample, and its target, with another of the batch.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "What the network computes in. Weights are kept in fp32."
    )
    cuda_graph: bool = setting(True, "On a GPU, replay the step as one CUDA graph.")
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
        return min(max(_AUTO_EPOCHS * images // self.batch_size, _FEWEST_AUTO_STEPS), _MOST_AUTO_STEPS)

    def seconds_between_checkpoints(self, on_gpu: bool) -> float:
        return _AUTO_CHECKPOINT_SECONDS * on_gpu if self.checkpoint_seconds == "auto" else self.checkpoint_seconds

    def rate_at(self, step: int, steps: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        decay = 0.1 ** (step // self.drop_every) if self.schedule == "step" else 1 - step / steps
        return self.learning_rate * decay * min(1, (step + 1) / (self.warmup + 1))
