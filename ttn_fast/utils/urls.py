"""Web addresses in running text, whose parts are no words."""

import re

_DOMAINS = ("com", "org", "net", "edu", "gov")
_URL = re.compile(
    rf"(?<![a-z0-9])(?:(?:https?|s?ftps?|file)://|www\.(?=\w)|(?<![.-])(?:[a-z0-9-]++\.)+(?:{'|'.join(_DOMAINS)})/)"
    r"(?:[^\s<>\"()\[\]\u2013-\u201d\u3000-\u303f\uff00-\uffef]|\([^\s()]*+\))*+",
    re.I,
)
# It starts with a literal, which `re` finds many times faster than it tries `_URL` at every letter.
_SLASH = re.compile(rf"/(?:(?<=://)|(?<=\.(?:{'|'.join(_DOMAINS)})/))")


def without_urls(text: str) -> str:
    """With a space for each address that starts with a scheme or `www.`, or is like `example.org/page`."""
    if not _may_hold_url(text):
        return text
    return "\n".join(_URL.sub(" ", line) if _may_hold_url(line) else line for line in text.split("\n"))


def _may_hold_url(text: str) -> bool:
    return "www." in text or ("/" in text and _SLASH.search(text) is not None)
