"""The test pairs of the Wikipedia retrieval set of Rasiwasia et al."""

from pathlib import Path

import numpy as np

from ttn_fast.errors import InputError
from ttn_fast.evaluate.datasets import find_root, read_rows, some, wrong_line
from ttn_fast.sources.base import Article, Picture, ReadOptions
from ttn_fast.sources.rasiwasia import find_images, read_pairs
from ttn_fast.utils.files import PathLike

LIST = "testset_txt_img_cat.list"

_OFFICIAL_PAIRS, _OFFICIAL_CLASSES = 693, 10


class Wikipedia:
    def __init__(self, data: PathLike) -> None:
        root = find_root(data, "the Wikipedia retrieval set", [LIST, "texts/", "images/"], ["wikipedia_dataset"])
        text_ids, image_ids, self.labels = read_list(root / LIST)
        images = find_images(root)
        _refuse([f"images/*/{id}.jpg" for id in image_ids if id not in images], root)
        self.pictures = [root / "images" / images[id] for id in image_ids]
        pairs = [(id, Picture(picture.name, picture)) for id, picture in zip(text_ids, self.pictures, strict=True)]
        items = list(read_pairs(root, ReadOptions(), pairs))
        _refuse([f"texts/{item.name}.xml ({item.detail})" for item in items if not isinstance(item, Article)], root)
        self.texts = [item.text for item in items if isinstance(item, Article)]
        self.is_official = (len(self.labels), len(set(self.labels))) == (_OFFICIAL_PAIRS, _OFFICIAL_CLASSES)


def read_list(listing: Path) -> tuple[list[str], list[str], np.ndarray]:
    """The ids of the texts and of the images, and their classes."""
    rows = read_rows(listing)
    for number, words in rows:
        if len(words) != 3 or not words[2].isdecimal() or len(words[2]) > 9:
            raise wrong_line(listing, number, words, "a text's id, an image's id and a class's number")
    texts, images, classes = zip(*(words for _, words in rows), strict=True)
    return list(texts), list(images), np.array(list(map(int, classes)))


def _refuse(files: list[str], root: Path) -> None:
    if files:
        raise InputError(
            f"Missing or unreadable in {root}: {len(files):,} of the files of {LIST}: {some(files)}. "
            "A score without them would be wrong. Unpack the whole set."
        )
