"""Which element of an HTML page is the caption of which picture."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ttn_fast.sources.captions import MAX_CAPTION

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

# As MediaWiki, WordPress and Sphinx mark them. Each is about the element before it.
_AFTER = (
    "figcaption, .thumbcaption, .gallerytext, .gallerytextwrapper, .infobox-caption, .wp-caption-text, "
    ".gallery-caption, .image-caption, .caption"
)
_INFOBOX_CELL = ".infobox td[colspan]:not(:has(td))"  # older infoboxes mark no caption: it is the rest of the cell
_WRAPPERS = 8  # elements between a picture and its figure, at most


class Captions:
    """The captions that a reader sees in an article."""

    def __init__(self, article: LexborNode) -> None:
        self._of: dict[int, str] = {}  # by the `mem_id` of a picture, or of an element that holds pictures
        for cell in article.css(_INFOBOX_CELL):
            self._add(cell, cell)
        for caption in article.css(f":is({_AFTER}):not(:is({_AFTER}) *)"):
            parent = caption.parent
            in_figure = caption.tag == "figcaption" and parent is not None and parent.tag == "figure"
            if about := parent if in_figure else _previous_element(caption):
                self._add(about, caption)

    def of(self, image: LexborNode) -> list[str]:
        """Its own, and then those of the figures that it is a part of."""
        nodes = itertools.islice(itertools.chain([image], ancestors(image)), _WRAPPERS)
        return [self._of[node.mem_id] for node in nodes if node.mem_id in self._of]

    def _add(self, about: LexborNode, caption: LexborNode) -> None:
        self._of[about.mem_id] = " ".join(caption.text().split())[: MAX_CAPTION + 1]


def ancestors(node: LexborNode) -> Iterator[LexborNode]:
    while parent := node.parent:
        yield (node := parent)


def _previous_element(node: LexborNode) -> LexborNode | None:
    """None if text lies between them."""
    while previous := node.prev:
        node = previous
        if node.is_element_node and node.tag != "br":
            return node
        if node.is_text_node and node.text().strip():
            break
    return None
