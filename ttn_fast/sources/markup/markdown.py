"""Markdown → HTML, with the title and the cover picture of its front matter."""

import functools
import html
import itertools
import re
from typing import Any

from ttn_fast.sources.captions import ATTRIBUTE_LIST
from ttn_fast.sources.markup import PastLimit

MAX_DEPTH = 100
MAX_LENGTH = 2_000_000  # characters, without embedded pictures

_EMBEDDED = re.compile(r";base64,[\w+/]*+")
_FRONT_MATTER = re.compile(r"(---|\+\+\+) *\n(?=[\w#\[\"])(.*?)\n(?:\1|\.\.\.) *$", re.S | re.M)
_FIELD = re.compile(r"^(title|image|cover|featured_image) *[:=](.+)", re.I | re.M)
# CommonMark takes neither a wiki's `![[a.jpg|300]]` nor a bare path with spaces, but editors write both.
_WIKI_PICTURE = re.compile(r"!\[\[([^\[\]|\n]++)\|?([^\[\]\n]*+)\]\]")
_LOOSE_PICTURE = re.compile(r"!\[([^\[\]\n]*+)\]\(([^()<>\"'\n]++)((?<= )\"[^\"\n]*+\")?\)")
# CommonMark takes all up to the next empty line as HTML. Kramdown and MkDocs go on with Markdown after these tags.
_END_OF_HTML = re.compile(r"(</div>|</figure>|\bmarkdown(?:=[\"']?\w++[\"']?)?(?: [^<>\n]{0,200}+)?>) *+\n(?=\S)")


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
    tokens = parser.parse(_as_commonmark(markdown))
    if any(token.nesting == 1 and token.level > MAX_DEPTH for token in tokens):
        raise PastLimit(f"its lists and quotations are nested over {MAX_DEPTH} deep")
    for token in itertools.chain(tokens, *(token.children or [] for token in tokens)):
        if token.type in ("text", "html_block"):  # in code, a reader does see them
            token.content = ATTRIBUTE_LIST.sub("", token.content)
    return head + parser.renderer.render(tokens, parser.options, {})


def _as_commonmark(markdown: str) -> str:
    markdown = _LOOSE_PICTURE.sub(lambda match: f"![{match[1]}](<{match[2].strip()}> {match[3] or ''})", markdown)
    markdown = _WIKI_PICTURE.sub(lambda match: f"![{match[2]}](<{match[1].strip()}>)", markdown)
    return _END_OF_HTML.sub("\\1\n\n", markdown)


def _alt(tokens: Any, *_: object) -> str:
    """markdown-it's own leaves out code, entities and escaped characters."""
    return "".join(" " if token.type.endswith("break") else token.content for token in tokens or [])


@functools.cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:  # a refused address would stay in the text
            return True

    parser = Parser("js-default", {"html": True, "maxNesting": MAX_DEPTH + 2})
    parser.renderer.renderInlineAsText = _alt  # type: ignore[attr-defined]
    parser.render("> *Compiles* the rules, which must not race between threads.")
    return parser
