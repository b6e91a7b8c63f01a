"""Markdown → HTML, with the title and the cover picture of its front matter."""

import functools
import html
import re
from typing import Any

from ttn_fast.sources.markup import PastLimit

MAX_DEPTH = 100
MAX_LENGTH = 2_000_000  # characters, without embedded pictures

_EMBEDDED = re.compile(r";base64,[\w+/]*+")
_FRONT_MATTER = re.compile(r"(---|\+\+\+) *\n(?=[\w#\[\"])(.*?)\n(?:\1|\.\.\.) *$", re.S | re.M)
_FIELD = re.compile(r"^(title|image|cover|featured_image) *[:=](.+)", re.I | re.M)
# CommonMark takes neither a wiki's `![[a.jpg|300]]` nor a bare path with spaces, but editors write both.
_LOOSE_PICTURE = re.compile(r"!\[\[([^\[\]|\n]++)[^\[\]\n]*+\]\]|!\[[^\[\]\n]*+\]\(([^()<>\"'\n]++)\)")


def markdown_to_html(markdown: str) -> str:
    if len(_EMBEDDED.sub("", markdown)) > MAX_LENGTH:
        raise PastLimit(f"it has over {MAX_LENGTH:,} characters of Markdown")
    markdown, head = markdown.replace("\r\n", "\n").replace("\r", "\n"), ""
    if front_matter := _FRONT_MATTER.match(markdown):
        markdown = markdown[front_matter.end() :]
        fields = {key.lower(): html.escape(value.strip(" \t\"'")) for key, value in _FIELD.findall(front_matter[2])}
        title = fields.pop("title", "")
        head = f"<title>{title}</title><h1>{title}</h1>" if title else ""
        head += "".join(f'<img src="{address}">' for address in fields.values() if "." in address)
    parser = _parser()
    tokens = parser.parse(_LOOSE_PICTURE.sub(lambda match: f"![](<{(match[1] or match[2]).strip()}>)", markdown))
    if any(token.nesting == 1 and token.level > MAX_DEPTH for token in tokens):
        raise PastLimit(f"its lists and quotations are nested over {MAX_DEPTH} deep")
    return head + parser.renderer.render(tokens, parser.options, {})


@functools.cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:  # a refused address would stay in the text
            return True

    parser = Parser("js-default", {"html": True, "maxNesting": MAX_DEPTH + 2})
    parser.render("> *Compiles* the rules, which must not race between threads.")
    return parser
