"""VOC 2007's average precision for detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from ttn_fast.evaluate.detection.scenes import Objects
from ttn_fast.evaluate.metrics import eleven_point_ap

_LEAST_OVERLAP = 0.5


class Detections(NamedTuple):
    """Those of one picture."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor


def detection_ap(detections: Sequence[Detections], truth: Sequence[Objects], number: int) -> float:
    """Of the class `number`, over all the pictures. NaN if it has no object that is not difficult."""
    judged = [_judged(*pair, number) for pair in zip(detections, truth, strict=True)]
    scores, hits = map(np.concatenate, zip(*judged, strict=True))
    return eleven_point_ap(scores, hits, sum(int(((each.classes == number) & ~each.difficult).sum()) for each in truth))


def proposal_recall(proposals: Sequence[Tensor], truth: Sequence[Objects]) -> float:
    """The percentage of objects, difficult ones aside, that some proposal overlaps enough to count."""
    pairs = zip(proposals, truth, strict=True)
    covered = [(box_iou(each.boxes[~each.difficult], boxes) >= _LEAST_OVERLAP).any(1) for boxes, each in pairs]
    return 100 * torch.cat(covered).double().mean().item()


def _judged(found: Detections, objects: Objects, number: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores that count, and which are right.

    A detection claims the object that it overlaps most. The best claim on an object is right and the rest are wrong,
    but no claim on a difficult object counts.
    """
    scores, order = found.scores[found.classes == number].sort(descending=True, stable=True)
    if not (own := objects.classes == number).any():
        return scores.numpy(), np.zeros(len(scores), bool)
    boxes = found.boxes[found.classes == number][order]
    overlaps, nearest = box_iou(boxes.double(), objects.boxes[own].double()).max(1)
    claims = torch.where(overlaps >= _LEAST_OVERLAP, nearest, -1).numpy()
    is_first = np.isin(np.arange(len(claims)), np.unique(claims, return_index=True)[1])
    counts = (claims < 0) | ~objects.difficult[own].numpy()[claims]
    return scores.numpy()[counts], (is_first & (claims >= 0))[counts]
