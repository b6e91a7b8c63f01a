"""A CaffeNet as Fast R-CNN, with its batches and loss: conv5 over a whole picture, then dense layers on each region."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou, nms, roi_pool

from ttn_fast.config.settings import DetectSettings
from ttn_fast.data.sampler import Sampler, Samples, drawn
from ttn_fast.evaluate.detection.boxes import Detections, Objects, clipped, mirrored, moved, offsets_between
from ttn_fast.evaluate.detection.scenes import Scene, open_whole
from ttn_fast.evaluate.tuner import new_outputs
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.kernels.tensors import accumulator
from ttn_fast.models.caffenet import CaffeNet
from ttn_fast.models.network import Network
from ttn_fast.train.task import Forward
from ttn_fast.utils.parallel import map_ahead

NMS_OVERLAP = 0.3
AHEAD = 8  # pictures to prefetch. Each takes 7 MB, so this does not grow with the cores

_FOREGROUND, _LEAST_BACKGROUND = 0.5, 0.1  # overlaps with the nearest object
_FOREGROUND_SHARE = 0.25
_BEST_OF_A_CLASS = 100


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


def scaled_image(scene: Scene, settings: DetectSettings) -> tuple[Tensor, float]:
    """`[3, h, w]` as the network takes it, and the scale."""
    scale = min(settings.short_side / min(scene.size), settings.long_side / max(scene.size))
    width, height = (max(round(side * scale), 1) for side in scene.size)
    rgb = np.asarray(open_whole(scene.file).resize((width, height), Image.Resampling.BILINEAR))
    return torch.from_numpy(rgb[..., ::-1] - np.array(MEAN_BGR, np.float32)).permute(2, 0, 1), scale


@dataclass(frozen=True)
class DetectionTask:
    """Batches for `detection_loss`. A step's pictures, flips and regions are a pure function of (seed, step)."""

    scenes: Sequence[Scene]
    proposals: Sequence[Tensor]
    sampler: Sampler
    settings: DetectSettings
    device: torch.device

    def batches(self, start: int) -> Generator[tuple[Tensor, ...], None, None]:
        steps = enumerate(self.sampler.starting_at(start), start)
        for batch in map_ahead(lambda asked: self._batch(*asked), steps, AHEAD):
            yield tuple(tensor.to(self.device) for tensor in batch)

    def evaluate(self, network: Network) -> dict[str, float]:
        return {}

    def _batch(self, step: int, samples: Samples) -> tuple[Tensor, ...]:
        asked = enumerate(zip(samples.ids.tolist(), samples.crops[:, 2].tolist(), strict=True))
        images, *rest = zip(*(self._sample(step, place, *each) for place, each in asked), strict=True)
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
        return torch.stack(padded), *map(torch.cat, rest)

    def _sample(self, step: int, place: int, row: int, is_flipped: bool) -> tuple[Tensor, ...]:
        scene, draw = self.scenes[row], step * self.sampler.batch_size + place
        boxes, labels, goals = sample_regions(
            self.proposals[row], scene.objects, self.settings.regions, self.sampler.seed, draw
        )
        image, scale = scaled_image(scene, self.settings)
        if is_flipped:
            image, boxes, goals = image.flip(2), mirrored(boxes, scene.size[0]), mirrored(goals, scene.size[0])
        return image, F.pad(boxes * scale, (1, 0), value=place), labels, offsets_between(boxes, goals)


class Detector(CaffeNet):
    """fc8 gives a score and four offsets for the background and for each class."""

    def __init__(self, start: Network, classes: int, keeps_first_layer: bool) -> None:
        """`keeps_first_layer` freezes conv1 and every batch norm's statistics, which two pictures estimate badly."""
        super().__init__(start.settings, start.fc8.out_features, start.seed)
        self.load_state_dict(start.state_dict())
        new_outputs(self, torch.tensor([0.01, 0.001, 0.001, 0.001, 0.001]).repeat(1 + classes))
        self.conv1.requires_grad_(not keeps_first_layer)
        self._keeps_statistics = keeps_first_layer

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.norms.train(mode and not self._keeps_statistics)
        return self

    def forward(self, images: Tensor, regions_R5: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """A region is its image's place in the batch, and a box. Gives logits `[R, 1 + classes]`, and their offsets."""
        conv5 = self.aligned_conv5(images)
        pixels = regions_R5 - regions_R5.new_tensor([0, 0, 0, 1, 1])  # RoI pooling takes a box's last pixel
        pool5 = roi_pool(accumulator(conv5), pixels, self.pool5_side, 1 / self.conv5_stride).to(conv5.dtype)
        outputs = dict(self.dense_stages(pool5))["prob"].unflatten(1, (-1, 5))
        return outputs[..., 0], outputs[..., 1:]

    @torch.no_grad()
    def detect(self, image: Tensor, scale: float, proposals: Tensor, size: tuple[int, int]) -> Detections:
        """`image` is the picture of that `size`, times `scale`. The boxes, in and out, are the picture's."""
        if not len(proposals):
            return Detections(proposals, torch.zeros(0, dtype=torch.int64), torch.zeros(0))
        logits, offsets = self(image[None], F.pad(proposals * scale, (1, 0)).to(image.device))
        scores, rows = logits.softmax(1)[:, 1:].T.cpu().topk(min(_BEST_OF_A_CLASS, len(proposals)))
        classes = torch.arange(len(rows))[:, None].expand_as(rows)
        boxes = clipped(moved(proposals[rows], offsets.cpu()[rows, 1 + classes]), size)
        kept = torch.zeros_like(rows, dtype=torch.bool)
        for number in range(len(rows)):
            kept[number, nms(boxes[number], scores[number], NMS_OVERLAP)] = True
        return Detections(boxes[kept], classes[kept], scores[kept])


def detection_loss(network: Forward, images: Tensor, regions: Tensor, labels: Tensor, goals_R4: Tensor) -> Tensor:
    """The class of every region, and the offsets that a foreground one gives for its own class."""
    logits, offsets = network(images, regions)
    own = offsets[torch.arange(len(labels), device=labels.device), labels]
    misplaced = F.smooth_l1_loss(own, goals_R4, reduction="none").sum(1)
    return F.cross_entropy(logits, labels) + (misplaced * (labels > 0)).mean()
