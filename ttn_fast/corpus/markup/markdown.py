"""Markdown → HTML, with the title and the cover picture of its front matter."""

import functools
import html
import re
from typing import Any

_FRONT_MATTER = re.compile(r"(---|\+\+\+) *\n(?=[\w#\[\"])(.*?)\n(?:\1|\.\.\.) *$", re.S | re.M)
_FIELD = re.compile(r"^(title|image|cover|featured_image) *[:=](.+)", re.I | re.M)
# CommonMark takes neither a wiki's `![[a.jpg|300]]` nor a bare path with spaces, but editors write both.
_LOOSE_PICTURE = re.compile(r"!\[\[([^\[\]|\n]++)[^\[\]\n]*+\]\]|!\[[^\[\]\n]*+\]\(([^()<>\"'\n]++)\)")


def markdown_to_html(markdown: str) -> str:
    markdown, head = markdown.replace("\r\n", "\n").replace("\r", "\n"), ""
    if front_matter := _FRONT_MATTER.match(markdown):
        markdown = markdown[front_matter.end() :]
        fields = {key.lower(): html.escape(value.strip(" \t\"'")) for key, value in _FIELD.findall(front_matter[2])}
        title = fields.pop("title", "")
        head = f"<title>{title}</title><h1>{title}</h1>" if title else ""
        head += "".join(f'<img src="{address}">' for address in fields.values() if "." in address)
    return head + _renderer().render(
        _LOOSE_PICTURE.sub(lambda match: f"![](<{(match[1] or match[2]).strip()}>)", markdown)
    )


@functools.cache
def _renderer() -> Any:
    from markdown_it import MarkdownIt

    class Renderer(MarkdownIt):
        def validateLink(self, url: str) -> bool:  # a refused address would stay in the text
            return True

    renderer = Renderer("js-default", {"html": True})
    renderer.render("> *Compiles* the rules, which must not race between threads.")
    return renderer
