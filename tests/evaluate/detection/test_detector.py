import pytest
import torch
import torch.nn.functional as F
from drawn_voc import COLOURS, draw_voc
from torchvision.ops import box_iou

from ttn_fast.config.settings import NETWORKS, DetectSettings, ModelSettings
from ttn_fast.data.sampler import Sampler
from ttn_fast.evaluate.datasets import Voc
from ttn_fast.evaluate.detection.boxes import Objects, moved, offsets_between
from ttn_fast.evaluate.detection.detector import DetectionTask, Detector, detection_loss, sample_regions, scaled_image
from ttn_fast.evaluate.detection.scenes import from_mat, read_scenes
from ttn_fast.evaluate.detection.task import PROTOCOL
from ttn_fast.kernels.crop_flip_normalise import MEAN_BGR
from ttn_fast.models.caffenet import CaffeNet
from ttn_fast.train.trainer import Trainer

CPU = torch.device("cpu")


def detector(backbone="caffenet", crop_size=227, keeps_first_layer=True):
    torch.manual_seed(0)
    settings = ModelSettings(backbone=backbone, channels=(8, 8, 8, 8, 8), hidden=16, crop_size=crop_size)
    return Detector(CaffeNet(settings, 4), 3, keeps_first_layer)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    voc = Voc(draw_voc(tmp_path_factory.mktemp("voc"), 6, 1))
    scenes = read_scenes(voc.split("trainval"), voc.root / "Annotations", voc.classes)
    proposals = from_mat(voc.root / "proposals/voc_2007_trainval.mat", scenes)
    stream = Sampler(torch.arange(6).numpy(), 2, ModelSettings(), seed=0)
    return DetectionTask(scenes, proposals, stream, DetectSettings(short_side=144), CPU)


def test_offsets_by_hand():
    start, goal = torch.tensor([[0.0, 0, 10, 20]]), torch.tensor([[1.0, -12, 11, 28]])
    offsets = offsets_between(start, goal)
    assert offsets[0].tolist() == pytest.approx([0.1 / 0.1, -0.1 / 0.1, 0, 0.693147 / 0.2])
    torch.testing.assert_close(moved(start, offsets), goal)


def test_a_quarter_of_the_regions_are_foreground_and_the_rest_are_near_misses():
    boxes = torch.tensor([[100.0, 100, 200, 200], [400, 400, 500, 500]])
    objects = Objects(boxes, torch.tensor([4, 7]), torch.tensor([False, True]))
    proposals = boxes.repeat(300, 1) + torch.randint(-45, 45, (600, 4), generator=torch.Generator().manual_seed(0))
    chosen, labels, goals = sample_regions(proposals, objects, 64, seed=0, draw=0)
    overlaps = box_iou(chosen, boxes)[:, 0]
    assert labels.tolist() == [5] * 16 + [0] * 48
    assert overlaps[:16].min() >= 0.5 > overlaps[16:].max() and overlaps.min() >= 0.1
    assert (goals == boxes[0]).all() and len(chosen.unique(dim=0)) == 64
    assert not torch.equal(sample_regions(proposals, objects, 64, seed=0, draw=1).boxes, chosen)
    assert sample_regions(proposals[:0], objects, 64, seed=0, draw=0).labels.tolist() == [5]


def test_scaled_and_flipped_regions_lead_to_their_objects_pixels(task):
    flips = set()
    for step, (images, regions, labels, offsets) in zip(range(4), task.batches(0), strict=False):
        flips.update(task.sampler.at(step).crops[:, 2])
        assert images.shape == (2, 3, 144, 240)
        rgb = (images.permute(0, 2, 3, 1) + torch.tensor(MEAN_BGR)).flip(3)
        for region, label, offset in zip(regions[labels > 0], labels[labels > 0], offsets[labels > 0], strict=True):
            is_coloured = (rgb[int(region[0])] - torch.tensor(list(COLOURS.values())[label - 1])).norm(dim=2) < 70
            (top, left), (bottom, right) = torch.stack(is_coloured.nonzero().aminmax(dim=0)).tolist()
            assert moved(region[1:], offset).tolist() == pytest.approx([left, top, right + 1, bottom + 1], abs=2)
    assert flips == {0, 1}


def test_the_long_side_limits_the_scale(task):
    image, scale = scaled_image(task.scenes[0], DetectSettings(short_side=600, long_side=320))
    assert (image.shape, scale) == ((3, 192, 320), 2)


def test_conv5_is_fast_rcnns():
    network, images = detector().eval(), 50 * torch.randn(1, 3, 150, 203)
    x = F.conv2d(images, network.conv1.weight, network.conv1.bias, stride=4, padding=5)
    for conv in network.conv2, network.conv3:
        x = conv(F.local_response_norm(F.max_pool2d(x.relu(), 3, 2, padding=1, ceil_mode=True), 5))
    torch.testing.assert_close(network.aligned_conv5(images), network.conv5(network.conv4(x.relu()).relu()).relu())


@pytest.mark.parametrize(
    ("backbone", "crop_size", "grid", "stride"),
    [("caffenet", 227, 6, 16), ("caffenet-bn", 115, 3, 16), ("caffenet-6", 87, 5, 8)],
)
def test_the_grid_and_the_stride_are_the_models(backbone, crop_size, grid, stride):
    network = detector(backbone, crop_size).eval()
    assert (network.pool5_side, network.conv5_stride) == (grid, stride)
    assert dict(network.stages(torch.zeros(1, 3, crop_size, crop_size)))["pool5"].shape[2:] == (grid, grid)
    for weight in network.parameters():
        weight.data.fill_(0.1)
    for place in range(12, 15):  # a lone bright pixel lights the cells around its own, evenly
        image = torch.zeros(1, 3, 420, 420)
        dark = network.aligned_conv5(image)
        image[..., place * stride, place * stride] = 1e4
        lit = (network.aligned_conv5(image) - dark)[0, 0].gt(0).nonzero().float()
        assert lit.mean(0).tolist() == [place, place]


@pytest.mark.parametrize("backbone", NETWORKS)
@pytest.mark.parametrize(("is_trained", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_trained_first_layer_and_its_statistics_stay_as_they_are(task, backbone, is_trained, dtype):
    network = detector(backbone, 115, is_trained)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    trainer = Trainer(network, PROTOCOL, CPU, dtype, loss=detection_loss)
    trainer.step(*next(task.batches(0)), learning_rate=0.1)
    trainer.load_state_dict(trainer.state_dict())
    same = {name for name, tensor in trainer.weights().items() if torch.equal(tensor, before[name])}
    kept = {name for name in before if name.startswith("conv1.") or "running" in name or "tracked" in name}
    assert same == (kept if is_trained else set())


def test_each_class_moves_and_suppresses_its_own_boxes():
    network = detector().eval()
    network.fc8.weight.data.zero_()
    network.fc8.bias.data.view(4, 5)[2] = torch.tensor([1.0, 5, 0, 0, 0])  # the second class, half a width to the right
    proposals = torch.tensor([[0.0, 0, 20, 20], [0, 0, 20, 20], [80, 30, 100, 50]])
    boxes, classes, scores = network.detect(torch.zeros(3, 120, 200), 2, proposals, (100, 60))
    assert classes.tolist() == [0, 0, 1, 1, 2, 2]
    assert sorted(boxes[classes == 1].tolist()) == [[10, 0, 30, 20], [90, 30, 100, 50]]
    assert sorted(boxes[classes == 2].tolist()) == proposals[1:].tolist()
    assert scores[classes == 1].tolist() == pytest.approx([torch.e / (torch.e + 3)] * 2)
    assert not len(network.detect(torch.zeros(3, 120, 200), 2, proposals[:0], (100, 60)).boxes)
