"""The detector's input. Which pictures, flips and regions a step gets is a pure function of (seed, step)."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from ttn_fast.config.settings import DetectSettings
from ttn_fast.data.sampler import Samples, SampleStream, drawn
from ttn_fast.evaluate.detection.boxes import mirrored, offsets_between
from ttn_fast.evaluate.detection.scenes import Objects, Scene, open_whole
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.train.task import Forward
from ttn_fast.utils.parallel import map_ahead

_FOREGROUND, _LEAST_BACKGROUND = 0.5, 0.1  # overlaps with the nearest object
_FOREGROUND_SHARE = 0.25


class Regions(NamedTuple):
    boxes: Tensor
    labels: Tensor  # 0 is the background, and a class is its number plus 1
    goals: Tensor  # the box of the nearest object


def sample_regions(proposals: Tensor, objects: Objects, count: int, seed: int, draw: int) -> Regions:
    """Up to `count`, among the proposals and the objects' own boxes. Difficult objects are not learned from."""
    truth, classes = objects.boxes[~objects.difficult], objects.classes[~objects.difficult]
    boxes = torch.cat([truth, proposals])
    overlaps, nearest = box_iou(boxes, truth).max(1)

    def some(wanted: Tensor, most: int) -> Tensor:
        return torch.from_numpy(drawn(wanted.nonzero()[:, 0].numpy(), most, seed, draw))

    foreground = some(overlaps >= _FOREGROUND, round(_FOREGROUND_SHARE * count))
    background = some((overlaps >= _LEAST_BACKGROUND) & (overlaps < _FOREGROUND), count - len(foreground))
    chosen = torch.cat([foreground, background])
    labels = torch.cat([classes[nearest[foreground]] + 1, torch.zeros_like(background)])
    return Regions(boxes[chosen], labels, truth[nearest[chosen]])


AHEAD = 8  # a picture takes 7 MB, so not more on a machine with many cores


def scaled_image(scene: Scene, settings: DetectSettings) -> tuple[Tensor, float]:
    """`[3, h, w]` as the network takes it, and the scale."""
    scale = min(settings.short_side / min(scene.size), settings.long_side / max(scene.size))
    width, height = (max(round(side * scale), 1) for side in scene.size)
    rgb = np.asarray(open_whole(scene.file).resize((width, height), Image.Resampling.BILINEAR))
    return torch.from_numpy(rgb[..., ::-1] - np.array(MEAN_BGR, np.float32)).permute(2, 0, 1), scale


@dataclass(frozen=True)
class DetectionTask:
    """Batches for `detection_loss`."""

    scenes: Sequence[Scene]
    proposals: Sequence[Tensor]
    stream: SampleStream
    settings: DetectSettings
    device: torch.device

    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        steps = enumerate(self.stream.starting_at(start), start)
        for batch in map_ahead(lambda asked: self._batch(*asked), steps, AHEAD):
            yield tuple(tensor.to(self.device) for tensor in batch)

    def evaluate(self, network: Forward) -> dict[str, float]:
        return {}

    def _batch(self, step: int, samples: Samples) -> tuple[Tensor, ...]:
        asked = enumerate(zip(samples.ids.tolist(), samples.crops[:, 2].tolist(), strict=True))
        images, *rest = zip(*(self._sample(step, place, *each) for place, each in asked), strict=True)
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
        return torch.stack(padded), *map(torch.cat, rest)

    def _sample(self, step: int, place: int, row: int, is_flipped: bool) -> tuple[Tensor, ...]:
        scene, draw = self.scenes[row], step * self.stream.batch_size + place
        boxes, labels, goals = sample_regions(
            self.proposals[row], scene.objects, self.settings.regions, self.stream.seed, draw
        )
        image, scale = scaled_image(scene, self.settings)
        if is_flipped:
            image, boxes, goals = image.flip(2), mirrored(boxes, scene.size[0]), mirrored(goals, scene.size[0])
        return image, F.pad(boxes * scale, (1, 0), value=place), labels, offsets_between(boxes, goals)
