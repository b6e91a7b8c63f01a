"""A CaffeNet as Fast R-CNN: conv5 over the whole picture, then the dense layers on each region of it."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms, roi_pool

from ttn_fast.evaluate.detection.boxes import clipped, moved
from ttn_fast.evaluate.detection.precision import Detections
from ttn_fast.evaluate.tuner import new_outputs
from ttn_fast.kernels.tensors import accumulator
from ttn_fast.models.caffenet import CaffeNet
from ttn_fast.models.network import Network
from ttn_fast.train.task import Forward

NMS_OVERLAP, _BEST_OF_A_CLASS = 0.3, 100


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
