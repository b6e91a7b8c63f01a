"""`ttn eval voc-detect`: the paper's Table 7."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ttn_fast.config.settings import DetectSettings, ModelSettings, TrainSettings
from ttn_fast.data.sampler import Sampler
from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import Voc
from ttn_fast.evaluate.detection.boxes import detection_ap, proposal_recall
from ttn_fast.evaluate.detection.detector import (
    AHEAD,
    NMS_OVERLAP,
    DetectionTask,
    Detector,
    detection_loss,
    scaled_image,
)
from ttn_fast.evaluate.detection.scenes import Scene, find_mat_files, from_mat, read_scenes, searched
from ttn_fast.evaluate.features import Pictures
from ttn_fast.evaluate.tuner import Tuner, voc_scores
from ttn_fast.utils.devices import naming_what_to_lower, restoring_torch_settings, tune_process
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import Progress
from ttn_fast.utils.parallel import map_ahead

PROTOCOL = TrainSettings(steps=40_000, batch_size=2, learning_rate=1e-3, drop_every=30_000, cuda_graph=False)


@restoring_torch_settings()
@naming_what_to_lower("Lower train.batch_size or detect.short_side")
def evaluate_voc_detect(
    model: PathLike,
    data: PathLike,
    *,
    proposals: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    untrained: bool = False,
    cache: PathLike | None = None,
    device: str = "auto",
    seed: int = 0,
) -> dict[str, Any]:
    """Train Fast R-CNN on VOC 2007's trainval, and score it on test. The same call resumes.

    `proposals` is the folder of Fast R-CNN's .mat files. Without it, selective search finds them. The other
    arguments and the result are those of `evaluate_voc_finetune`.

    Example:
        >>> ttn_fast.evaluate_voc_detect("out/model", "VOCdevkit")["map"]["detection"]
    """
    voc, tuner = Voc(data), Tuner(model, [PROTOCOL, DetectSettings()], settings, device, seed, cache)
    detect, mat_files = DetectSettings().changed(tuner.settings), proposals and find_mat_files(proposals)
    if not ModelSettings.stored(tuner.model.settings).is_caffenet:
        backbone = "a pretrained backbone" if tuner.model.provenance else "another network"
        raise InputError(f"Fast R-CNN pools from a CaffeNet's conv5, and {model} has {backbone} instead.")
    if tuner.train.cuda_graph:
        raise InputError("The detector's batches differ in shape, so no graph can replay them. Drop train.cuda_graph.")
    annotations = voc.annotations()
    splits = voc.split("trainval"), voc.split("test")
    train, test = scenes = [read_scenes(split, annotations, voc.classes) for split in splits]
    rows = np.flatnonzero([not scene.objects.difficult.all() for scene in train])
    for name, split in ("trainval", train), ("test", test):
        if all(scene.objects.difficult.all() for scene in split):
            raise InputError(f"Expected objects in {annotations}. Found none for {name}. Unpack the annotated set.")
    train_boxes, test_boxes = (
        map(from_mat, mat_files, scenes) if mat_files else (searched(each, tuner.cache) for each in scenes)
    )

    tune_process(tuner.device, shapes_vary=True)

    def precisions(untrained: bool) -> list[float]:
        detector = Detector(tuner.network(untrained), len(voc.classes), keeps_first_layer=not untrained)
        sampler = Sampler(rows, tuner.train.batch_size, detector.settings, seed)
        task, name = DetectionTask(train, train_boxes, sampler, detect, tuner.device), "voc-detect"
        learned = [voc.classes, _fingerprint(train, train_boxes)]
        tuner.tune(name + ", untrained" * untrained, detector, task, detection_loss, len(rows), learned)
        found, images = [], map_ahead(lambda scene: scaled_image(scene, detect), test, AHEAD)
        with Progress("detect", len(test)) as progress:
            for scene, boxes, (image, scale) in zip(test, test_boxes, images, strict=True):
                found.append(detector.detect(image.to(tuner.device), scale, boxes, scene.size))
                progress.advance()
        return [detection_ap(found, truth, number) for number in range(len(voc.classes))]

    truth, column = [scene.objects for scene in test], "detection"
    own, scratch = precisions(False), precisions(True) if untrained else None
    recall, unused = proposal_recall(test_boxes, truth), len(train) - len(rows)
    source = ".mat files" if mat_files else "selective search"
    notes = [f"The proposals cover {recall:.1f}% of the test objects."]
    notes += [f"Not trained on, as they have only difficult objects or none: {unused:,} pictures."] if unused else []
    return tuner.result(
        Pictures.of_files([scene.file for scene in train + test]),
        details={"proposal_recall": round(recall, 2)},
        notes=notes,
        **voc_scores(column, voc.classes, own, scratch),
        task="voc-detect",
        paper={"Wikipedia": {column: 44.3}, "ImageCLEF": {column: 43.0}, "from scratch": {column: 40.7}},
        is_official=all(split.is_official for split in splits),
        data={"classes": len(voc.classes), "trainval pictures": len(train), "test pictures": len(test)},
        protocol=f"Fast R-CNN trained on trainval, with proposals from {source}; "
        f"NMS at {NMS_OVERLAP}; 11-point AP at an overlap of 0.5, without difficult objects.",
    )


def _fingerprint(scenes: Sequence[Scene], proposals: Sequence[Tensor]) -> str:
    everything = hashlib.sha256()
    for scene, boxes in zip(scenes, proposals, strict=True):
        everything.update(scene.checksum.encode() + b"".join(x.numpy().tobytes() for x in (boxes, *scene.objects)))
    return everything.hexdigest()
