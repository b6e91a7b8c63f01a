"""A small VOC with annotations and Fast R-CNN's proposals: coloured boxes on noise."""

import numpy as np
from PIL import Image
from scipy.io import savemat

COLOURS = {"blue": (20, 40, 230), "green": (20, 220, 40), "red": (230, 30, 20)}
WIDTH, HEIGHT = 160, 96


def annotation(objects, size=(WIDTH, HEIGHT)):
    """`objects` are (class, VOC's corners, difficult)."""
    parts = ["<size><width>{}</width><height>{}</height></size>".format(*size)]
    for name, corners, difficult in objects:
        box = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
        parts.append(f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>{box}</bndbox></object>")
    return f"<annotation>{''.join(parts)}</annotation>"


def save_proposals(file, boxes, ids=None):
    cells = np.empty((1, len(boxes)), object)
    for place, each in enumerate(boxes):
        cells[0, place] = np.array(each, np.uint16).reshape(-1, 4)[:, [1, 0, 3, 2]]
    savemat(file, {"boxes": cells} | ({"images": np.array(ids, object)[:, None]} if ids else {}))


def draw_voc(root, trainval=24, test=12):
    """No proposal is an object's own box."""
    rng = np.random.default_rng(0)
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main", "proposals"):
        (root / folder).mkdir(parents=True)
    for split, numbers in ("trainval", range(trainval)), ("test", range(100, 100 + test)):
        ids, proposals = [f"{number:06}" for number in numbers], []
        names = [list(COLOURS)[number % 3] for number in numbers]
        for id, name in zip(ids, names, strict=True):
            pixels = rng.integers(90, 150, (HEIGHT, WIDTH, 3), np.uint8)
            left, top, (width, height) = rng.integers(10, 90), rng.integers(5, 35), rng.integers(40, 56, 2)
            pixels[top : top + height, left : left + width] = COLOURS[name]
            Image.fromarray(pixels).save(root / "JPEGImages" / f"{id}.jpg")
            box = np.array([left + 1, top + 1, left + width, top + height])
            (root / "Annotations" / f"{id}.xml").write_text(annotation([(name, box, 0)]))
            grid = [(x + 1, y + 1, x + 48, y + 48) for x in range(0, 113, 16) for y in range(0, 49, 16)]
            proposals.append([box + np.array([0, 0, 12, 0]), *grid])
        save_proposals(root / "proposals" / f"voc_2007_{split}.mat", proposals)
        for colour in COLOURS:
            lines = (f"{id} {1 if name == colour else -1:2}\n" for id, name in zip(ids, names, strict=True))
            (root / "ImageSets/Main" / f"{colour}_{split}.txt").write_text("".join(lines))
    return root
