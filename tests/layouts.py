"""Small copies of the evaluation sets' layouts, filled with the demo's drawn scenes."""

import random

import numpy as np
from PIL import Image

from ttn_fast.apps.demo import SUBJECTS, _draw

CLASSES = ["city", "sea", "space"]


def scene(subject, seed):
    return _draw(subject, random.Random(f"{subject} {seed}")).resize((96, 96))


def saved(path, subject, seed, format="JPEG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    scene(subject, seed).save(path, format)
    return path


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def voc(root, each=4):
    """The splits' ids are mingled, as in the real set. Id `n` shows `CLASSES[n // 3 % 3]`."""
    subjects = {f"{number:06}": CLASSES[number // 3 % 3] for number in range(9 * each)}
    for id, subject in subjects.items():
        saved(root / "JPEGImages" / f"{id}.jpg", subject, id)
    for split, remainders in {"train": [0], "val": [1], "trainval": [0, 1], "test": [2]}.items():
        ids = [id for id in subjects if int(id) % 3 in remainders]
        write_lines(root / "ImageSets/Main" / f"{split}.txt", ids)
        for name in CLASSES:
            lines = (f"{id} {1 if subjects[id] == name else -1:2}" for id in ids)
            write_lines(root / "ImageSets/Main" / f"{name}_{split}.txt", lines)
    return root


def sun397(root):
    """Two classes share their last name, and some `.jpg` files are PNG or GIF."""
    folders = {"/s/sea": "sea", "/c/city/outdoor": "city", "/s/space/outdoor": "space"}
    write_lines(root / "Partitions/ClassName.txt", folders)
    for folder, subject in folders.items():
        for number in range(9):
            saved(root / f"SUN397{folder}/sun_{number}.jpg", subject, number, {0: "PNG", 1: "GIF"}.get(number, "JPEG"))
    for partition in (1, 2, 3):
        order = np.roll(np.arange(9), partition)
        for name, numbers in (("Training", order[:5]), ("Testing", order[5:])):
            lines = (f"{folder}/sun_{number}.jpg" for folder in folders for number in numbers)
            write_lines(root / f"Partitions/{name}_{partition:02}.txt", lines)
    return root


def stl10(root, labels=(1, 4, 10)):
    """Written as the set's page describes it: the red, green and blue planes, each column by column."""
    root.mkdir(parents=True)
    for split, count in (("train", 18), ("test", 12)):
        pictures = (scene(CLASSES[number % 3], f"{split} {number}") for number in range(count))
        planes = (plane.transpose(Image.Transpose.TRANSPOSE).tobytes() for each in pictures for plane in each.split())
        (root / f"{split}_X.bin").write_bytes(b"".join(planes))
        (root / f"{split}_y.bin").write_bytes(bytes(labels[number % 3] for number in range(count)))
    write_lines(root / "fold_indices.txt", ["0 1 2 3 4 5 6 7 8 ", "17 16 15 14 13 12 11 10 9 "])
    return root


def wikipedia(root, each=3):
    """The ids' order is not the list's, and the folders' order is not the classes' numbers."""
    lines = []
    for number in range(each * len(SUBJECTS)):
        subject = list(SUBJECTS)[number % len(SUBJECTS)]
        text, image = f"t{number * 7 % 19}-{number}", f"i{number * 11 % 19}-{number}"
        saved(root / "images" / subject / f"{image}.jpg", subject, number)
        write_lines(root / "texts" / f"{text}.xml", [f"<document><text>\nR&D: {SUBJECTS[subject]}\n</text></document>"])
        lines.append(f"{text}\t{image}\t{number % len(SUBJECTS) + 1}")
    write_lines(root / "testset_txt_img_cat.list", lines)
    return root


def folder(root, each=5):
    for subject in CLASSES:
        for number in range(each):
            saved(root / subject / f"{number}.jpg", subject, number)
    return root
