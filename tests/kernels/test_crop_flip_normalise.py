import numpy as np
import pytest
import torch
from error_rule import assert_error_rule

from ttn_fast.kernels.crop_flip_normalise import crop_flip_normalise, pack, reference, unpack


@pytest.mark.parametrize(
    ("count", "height", "width", "size"), [(3, 256, 256, 227), (70, 20, 31, 16), (4, 9, 9, 9), (4, 7, 6, 2)]
)
def test_error_rule(count, height, width, size, dtype):
    pixels = torch.randint(256, (count, height, width, 3), dtype=torch.uint8)
    limits = (height - size + 1, width - size + 1, 2)
    crops = torch.stack([torch.randint(limit, (count,)) for limit in limits], 1)
    crops[:2] = torch.tensor([[0, 0, 1], [height - size, width - size, 0]])
    crops = crops.numpy()
    ours = crop_flip_normalise(pixels, crops, size, dtype)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert_error_rule(ours, reference(pixels, crops, size, dtype), reference(pixels, crops, size, torch.float64))


def test_a_red_pixel_lands_where_the_paper_puts_it():
    pixels = torch.zeros(1, 12, 12, 3, dtype=torch.uint8)
    pixels[0, 3, 2, 0] = 255
    image = unpack(crop_flip_normalise(pixels, np.array([[1, 2, 1]]), 7, torch.float32), 7)[0]
    assert image[:, 2, 6].tolist() == pytest.approx([-104.007, -116.669, 255 - 122.679])
    assert (image[2] > 0).sum() == 1


@pytest.mark.launches_nothing
def test_unpack_undoes_pack():
    images = torch.randn(2, 3, 11, 11)
    assert torch.equal(unpack(pack(images), 11), images)


def test_crops_of_chosen_pictures(dtype):
    pixels, crops, chosen = (
        torch.randint(256, (5, 9, 9, 3), dtype=torch.uint8),
        np.eye(3, dtype=int),
        np.array([4, 0, 4]),
    )
    assert torch.equal(crop_flip_normalise(pixels, crops, 7, dtype, chosen), reference(pixels[chosen], crops, 7, dtype))


@pytest.mark.parametrize("crops", [[[0, 2, 0]], [[-1, 0, 0]], [[0, 0, 0]] * 2])
@pytest.mark.launches_nothing
def test_a_crop_outside_the_pictures_is_refused(crops):
    with pytest.raises(ValueError, match="outside"):
        crop_flip_normalise(torch.zeros(1, 8, 8, 3, dtype=torch.uint8), np.array(crops), 7, torch.float32)
