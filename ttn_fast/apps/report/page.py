"""Rendering a template into one HTML file. Every value is escaped, and every picture lies inside the file."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from PIL import Image

from ttn_fast.apps.report import topics
from ttn_fast.apps.report.run import NotApplicable, Picture
from ttn_fast.apps.report.verdict import percent
from ttn_fast.errors import InputError
from ttn_fast.utils.files import atomic, storable
from ttn_fast.utils.walk import REPORT

_SIGNATURE = '<meta name="generator" content="ttn-fast report, format 1">'
_THUMBNAIL, _SMALL_THUMBNAIL, _QUALITY = 160, 112, 60


def check_replaceable(path: Path, overwrite: bool) -> None:
    """An earlier report is replaced without asking, since the run can give it again."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. Give --out a name such as {path / REPORT}.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if _SIGNATURE.encode() not in file.read(512):
                raise InputError(f"{path} is not a report. Choose another --out, or add --overwrite.")


def write_page(path: Path, template: str, **values: Any) -> dict[str, Any]:
    credited: dict[tuple[str, ...], Picture] = {}

    @cache
    def thumbnail(picture: Picture, is_small: bool) -> str:
        if picture.row["license"]:
            credited.setdefault((picture.title, picture.row["name"]), picture)
        return _photograph(picture.open(), _SMALL_THUMBNAIL if is_small else _THUMBNAIL)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ttn_fast.apps.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"thumbnail": thumbnail, "photograph": _photograph, "png": _inline}
    environment.filters |= {"number": _number, "percent": percent, "duration": _duration, "with_code": _with_code}
    environment.globals["LEAST_SHARE"] = topics.LEAST_SHARE
    environment.tests["absent"] = lambda figure: isinstance(figure, NotApplicable)
    environment.tests["web_address"] = lambda text: str(text).lower().startswith(("http://", "https://"))
    html = environment.get_template(template).render(credited=credited, signature=_SIGNATURE, **values)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as temporary:
        temporary.write_text(storable(html), encoding="utf-8")
    return {"report": str(path), "bytes": path.stat().st_size}


def _photograph(image: Image.Image, side: int = _THUMBNAIL) -> str:
    return _inline(image.resize((side, side), Image.Resampling.LANCZOS), "webp")


def _inline(image: Image.Image, format: str = "png") -> str:
    image.save(encoded := io.BytesIO(), format, quality=_QUALITY)
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _with_code(text: object) -> Markup:
    """A message, with what it has between backticks set as code."""
    parts = enumerate(str(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if place % 2 else part for place, part in parts)
