"""Boxes: the offsets that move one onto another (Girshick 2015), and VOC 2007's average precision for detections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert, box_iou, clip_boxes_to_image

from ttn_fast.evaluate.metrics import eleven_point_ap

_SPREAD = (0.1, 0.1, 0.2, 0.2)  # of a proposal's offsets to its object, which are learned in these units
_MOST_GROWTH = math.log(1000 / 16)
_LEAST_OVERLAP = 0.5  # with an object, for a box to count as finding it


def from_voc(boxes_N4: Tensor) -> Tensor:
    """VOC counts pixels from 1, and a box holds both its first and its last."""
    return boxes_N4 - boxes_N4.new_tensor([1, 1, 0, 0])


def mirrored(boxes_N4: Tensor, width: int) -> Tensor:
    left, top, right, bottom = boxes_N4.unbind(1)
    return torch.stack([width - right, top, width - left, bottom], 1)


def clipped(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    return clip_boxes_to_image(boxes, size[::-1])


def offsets_between(start: Tensor, goal: Tensor) -> Tensor:
    """The centre's shift in units of `start`'s sides, and the logarithm of each side's growth."""
    (centre, sides), (goal_centre, goal_sides) = _centre_and_sides(start), _centre_and_sides(goal)
    return torch.cat([(goal_centre - centre) / sides, (goal_sides / sides).log()], -1) / start.new_tensor(_SPREAD)


def moved(start: Tensor, offsets: Tensor) -> Tensor:
    """The inverse of `offsets_between`."""
    (centre, sides), (shift, growth) = _centre_and_sides(start), (offsets * offsets.new_tensor(_SPREAD)).chunk(2, -1)
    centre, sides = centre + shift * sides, sides * growth.clamp(max=_MOST_GROWTH).exp()
    return box_convert(torch.cat([centre, sides], -1), "cxcywh", "xyxy")


def _centre_and_sides(boxes: Tensor) -> tuple[Tensor, ...]:
    return box_convert(boxes, "xyxy", "cxcywh").chunk(2, -1)


class Objects(NamedTuple):
    boxes: Tensor
    classes: Tensor  # from 0
    difficult: Tensor


class Detections(NamedTuple):
    """What the detector found in one picture."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor


def detection_ap(detections: Sequence[Detections], truth: Sequence[Objects], number: int) -> float:
    """Of the class `number`, over all the pictures. NaN if it has no object that is not difficult."""
    judged = [_matched(*pair, number) for pair in zip(detections, truth, strict=True)]
    scores, hits = map(np.concatenate, zip(*judged, strict=True))
    return eleven_point_ap(scores, hits, sum(int(((each.classes == number) & ~each.difficult).sum()) for each in truth))


def proposal_recall(proposals: Sequence[Tensor], truth: Sequence[Objects]) -> float:
    """The percentage of objects, difficult ones aside, that some proposal overlaps enough to count."""
    pairs = zip(proposals, truth, strict=True)
    covered = [(box_iou(each.boxes[~each.difficult], boxes) >= _LEAST_OVERLAP).any(1) for boxes, each in pairs]
    return 100 * torch.cat(covered).double().mean().item()


def _matched(found: Detections, objects: Objects, number: int) -> tuple[np.ndarray, np.ndarray]:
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
