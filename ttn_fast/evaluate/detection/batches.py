"""The detector's input. Which pictures, flips and regions a step gets is a pure function of (seed, step)."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ttn_fast.evaluate.detection.boxes import mirrored, offsets_between
from ttn_fast.evaluate.detection.regions import sample_regions
from ttn_fast.evaluate.detection.scenes import Scene, open_whole
from ttn_fast.evaluate.detection.settings import DetectSettings
from ttn_fast.feed.samples import Samples, SampleStream
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.threads import map_ahead
from ttn_fast.train.task import Forward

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
