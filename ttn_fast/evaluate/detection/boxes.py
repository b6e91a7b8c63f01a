"""Boxes, and the offsets that move one onto another (Girshick 2015)."""

import math

import torch
from torch import Tensor

_SPREAD = (0.1, 0.1, 0.2, 0.2)  # of a proposal's offsets to its object, which are learned in these units
_MOST_GROWTH = math.log(1000 / 16)


def from_voc(boxes_N4: Tensor) -> Tensor:
    """VOC counts pixels from 1, and a box holds both its first and its last."""
    return boxes_N4 - boxes_N4.new_tensor([1, 1, 0, 0])


def mirrored(boxes_N4: Tensor, width: int) -> Tensor:
    left, top, right, bottom = boxes_N4.unbind(1)
    return torch.stack([width - right, top, width - left, bottom], 1)


def clipped(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor(size * 2))


def offsets_between(start: Tensor, goal: Tensor) -> Tensor:
    """The centre's shift in units of `start`'s sides, and the logarithm of each side's growth."""
    (centre, sides), (goal_centre, goal_sides) = _centre_and_sides(start), _centre_and_sides(goal)
    return torch.cat([(goal_centre - centre) / sides, (goal_sides / sides).log()], -1) / start.new_tensor(_SPREAD)


def moved(start: Tensor, offsets: Tensor) -> Tensor:
    """The inverse of `offsets_between`."""
    (centre, sides), (shift, growth) = _centre_and_sides(start), (offsets * offsets.new_tensor(_SPREAD)).chunk(2, -1)
    centre, sides = centre + shift * sides, sides * growth.clamp(max=_MOST_GROWTH).exp()
    return torch.cat([centre - sides / 2, centre + sides / 2], -1)


def _centre_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    first, last = boxes.chunk(2, -1)
    return (first + last) / 2, last - first
