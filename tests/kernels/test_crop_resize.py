import numpy as np
import pytest
import torch
from error_rule import assert_error_rule

from ttn_fast.kernels import crop_flip_normalise
from ttn_fast.kernels.crop_resize import crop_resize, reference


@pytest.mark.parametrize(
    ("count", "height", "width", "size"), [(4, 128, 128, 115), (70, 20, 31, 16), (6, 9, 9, 13), (6, 7, 6, 2)]
)
def test_error_rule(count, height, width, size, dtype):
    pixels, random = torch.randint(256, (count, height, width, 3), dtype=torch.uint8), np.random.default_rng(0)
    sides = random.integers(1, (height + 1, width + 1), (count, 2))
    boxes = np.column_stack([random.integers((height + 1, width + 1) - sides), np.arange(count) % 2, sides])
    boxes[0], boxes[-1] = (height - 1, width - 1, 0, 1, 1), (0, 0, 1, height, width)
    ours = crop_resize(pixels, boxes, size, dtype)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert_error_rule(ours, reference(pixels, boxes, size, dtype), reference(pixels, boxes, size, torch.float64))


def test_boxes_of_the_results_size_are_the_papers_crops_of_the_chosen_pictures(dtype):
    pixels, chosen = torch.randint(256, (5, 9, 9, 3), dtype=torch.uint8), np.array([4, 0, 4])
    boxes = np.array([[2, 0, 0, 7, 7], [0, 1, 0, 7, 7], [1, 2, 1, 7, 7]])
    expected = crop_flip_normalise.reference(pixels[chosen], boxes[:, :3], 7, dtype)
    assert torch.equal(crop_resize(pixels, boxes, 7, dtype, chosen), expected)


@pytest.mark.parametrize("boxes", [[[0, 2, 0, 7, 7]], [[-1, 0, 0, 7, 7]], [[0, 0, 0, 0, 7]], [[0, 0, 0, 7, 7]] * 2])
@pytest.mark.launches_nothing
def test_a_box_that_is_empty_or_outside_the_pictures_is_refused(boxes):
    with pytest.raises(ValueError, match="outside"):
        crop_resize(torch.zeros(1, 8, 8, 3, dtype=torch.uint8), np.array(boxes), 7, torch.float32)
