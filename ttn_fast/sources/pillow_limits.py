"""Our own limits on a picture's pixels and a PNG's metadata, which hold only within `own_limits`.

Pillow keeps its limits in globals, so raising them even for a moment would raise them for the host program's threads.
Instead, the two functions that enforce them ask whose read it is. For any other read they are Pillow's, unchanged.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from PIL import Image, PngImagePlugin

MAX_PNG_TEXT = 2**26  # ordinary PNGs carry more compressed metadata than Pillow's 1 MB

_max_pixels = ContextVar("max_pixels", default=0)  # 0 outside our reads


@contextmanager
def own_limits(max_pixels: int) -> Iterator[None]:
    """For the calling thread alone."""
    before = _max_pixels.set(max_pixels)
    try:
        yield
    finally:
        _max_pixels.reset(before)


def _check_pixels(size: tuple[int, int], **_: object) -> None:
    if size[0] * size[1] > _max_pixels.get():
        raise Image.DecompressionBombError(f"{size[0]}×{size[1]} is over {_max_pixels.get():,} pixels")


def _unpack_png_text(packed: bytes) -> bytes:
    text = (stream := zlib.decompressobj()).decompress(packed, MAX_PNG_TEXT)
    if stream.unconsumed_tail:
        raise ValueError(f"its metadata is over {MAX_PNG_TEXT:,} bytes")
    return text


def _replace_in_our_reads(module: ModuleType, name: str, ours: Callable[..., Any]) -> None:
    """These are private to Pillow. If a release renames one, its own limit holds, and larger pictures are refused."""
    if pillows := getattr(module, name, None):
        setattr(module, name, lambda *args, **kwargs: (ours if _max_pixels.get() else pillows)(*args, **kwargs))


_replace_in_our_reads(Image, "_decompression_bomb_check", _check_pixels)
_replace_in_our_reads(PngImagePlugin, "_safe_zlib_decompress", _unpack_png_text)
