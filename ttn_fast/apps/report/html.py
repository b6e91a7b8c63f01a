"""The figures as HTML. Every value is escaped, and every picture lies inside the file."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image

from ttn_fast.apps.report.run import NotApplicable
from ttn_fast.apps.report.sample import Picture
from ttn_fast.utils.files import storable

SIGNATURE = '<meta name="generator" content="ttn-fast report, format 1">'

_THUMBNAIL = 160


def render(**values: Any) -> str:
    shown: dict[Picture, str] = {}

    def thumbnail(picture: Picture) -> str:
        if picture not in shown:
            shown[picture] = _photograph(picture.open())
        return shown[picture]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ttn_fast.apps.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"thumbnail": thumbnail, "photograph": _photograph, "png": _png, "number": _number}
    environment.tests["absent"] = lambda figure: isinstance(figure, NotApplicable)
    environment.tests["web_address"] = lambda text: str(text).lower().startswith(("http://", "https://"))
    return storable(environment.get_template("report.html").render(shown=shown, signature=SIGNATURE, **values))


def _photograph(image: Image.Image) -> str:
    return _inline(image.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.LANCZOS), "jpeg")


def _png(image: Image.Image) -> str:
    return _inline(image, "png")


def _inline(image: Image.Image, format: str) -> str:
    image.save(encoded := io.BytesIO(), format, optimize=True)
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"
