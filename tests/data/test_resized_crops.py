"""`train.crop_scale`, from the sampler's boxes to a user's batches."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from runs import EVERY_STEP
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

import ttn_fast
from ttn_fast.config.settings import ModelSettings
from ttn_fast.data import decoders
from ttn_fast.data.sampler import Sampler, split
from ttn_fast.errors import is_installed
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.text.targets import Targets
from ttn_fast.train.distributed import DistributedContext
from ttn_fast.train.task import TopicTask


def boxes(count, scale, seed=0, step=0):
    return Sampler(np.arange(10), count, ModelSettings(), seed, scale).at(step).crops


def test_a_scale_of_zero_draws_the_crops_that_stored_runs_resume_with():
    assert boxes(3, 0, seed=7, step=1000).tolist() == [[6, 6, 1], [3, 26, 1], [12, 11, 1]]


@given(st.floats(1e-9, 1), st.integers(1, 9), st.integers(0, 10**9), st.integers(0, 2**32 - 1))
def test_boxes_fit_and_are_the_same_in_any_batches(scale, size, step, seed):
    whole = boxes(2 * size, scale, seed, step)
    np.testing.assert_equal(whole, np.concatenate([boxes(size, scale, seed, 2 * step + half) for half in (0, 1)]))
    corners, sides = whole[:, :2], whole[:, 3:]
    assert (corners >= 0).all() and (sides >= 1).all() and (corners + sides <= 256).all()
    assert ((sides + 0.5).prod(1) >= scale * 256**2).all()
    assert (3 * (sides.max(1) - 0.5) <= 4 * (sides.min(1) + 0.5)).all()


@pytest.mark.parametrize("scale", [0.08, 0.95])  # with the second, a third of the boxes miss ten times
def test_boxes_are_distributed_as_torchvisions(scale):
    def measures(top, left, height, width):
        return top, left, height, width, height * width, height / width, top - left

    torch.manual_seed(0)
    theirs = [RandomResizedCrop.get_params(torch.empty(3, 256, 256), (scale, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    top, left, flipped, height, width = boxes(30_000, scale).T
    for ours, expected in zip(measures(top, left, height, width), measures(*np.transpose(theirs)), strict=True):
        assert ks_2samp(ours, expected, method="asymp").statistic < 0.05
    assert abs(flipped.mean() - 0.5) < 0.01


@pytest.mark.parametrize("loader", [*decoders.NAMES, "resident"])
def test_a_users_batch_has_the_samplers_boxes(work, loader, monkeypatch):
    if "dali" in loader and not is_installed("nvidia.dali"):
        pytest.skip("DALI is not installed")
    monkeypatch.setattr(decoders, "missing", lambda name, device: "")  # the GPU's decoders have a CPU form
    settings, targets = {"train.crop_scale": 0.1, "train.batch_size": 8}, Targets(work / "targets")
    batch = next(ttn_fast.batches(work / "targets", recipe="paper", settings=settings, loader=loader, device="cpu"))
    ids, crops, *_ = Sampler(split(targets, 0.02, 0)[0], 8, ModelSettings(), 0, 0.1).at(0)
    for image, row, (top, left, flipped, height, width) in zip(batch.images, ids, crops, strict=True):
        box = Image.open(io.BytesIO(targets.corpus.jpeg(row))).crop((left, top, left + width, top + height))
        bgr = np.asarray(box.resize((227, 227), Image.Resampling.BILINEAR))[:, :: -1 if flipped else 1, ::-1]
        assert np.abs(image.permute(1, 2, 0).numpy() + MEAN_BGR - bgr).mean() < 0.5  # Pillow antialiases, and rounds


def test_the_ranks_share_the_boxes_of_one_process(work):
    class Boxes:
        def load(self, batches):
            return ((samples, torch.from_numpy(samples.crops)) for samples in batches)

    targets, sampler = Targets(work / "targets"), Sampler(np.arange(10), 7, ModelSettings(), 0, 0.1)
    tasks = [TopicTask(targets, Boxes(), sampler, [], False, DistributedContext(rank, 3)) for rank in range(3)]
    np.testing.assert_array_equal(torch.cat([next(task.batches(5))[0] for task in tasks]), boxes(7, 0.1, step=5))


def test_a_run_trains_on_them_and_resumes_to_the_same_bits(work, tmp_path):
    def train(name, steps, scale=0.3):
        settings = EVERY_STEP | {"train.steps": steps, "train.crop_scale": scale}
        ttn_fast.train_model(work / "targets", tmp_path / name, recipe="paper", settings=settings, device="cpu")
        return (tmp_path / name / "model.safetensors").read_bytes()

    train("resumed", 2)
    assert train("resumed", 5) == train("whole", 5) != train("plain", 5, scale=0)
    with pytest.raises(ttn_fast.InputError, match=r"train\.crop_scale was 0\.3"):
        train("resumed", 6, scale=0.5)
