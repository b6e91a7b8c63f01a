"""The paper's text cleaning: drop punctuation and stop words, and lemmatise."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Set
from importlib import resources

from ttn_fast.errors import InputError

_ASCII_WORD = re.compile(r"[a-z]{2,}")
_LONGEST_WORD = 64

# Common English words to which simplemma's dictionary gives a rare or archaic lemma, or none.
_CORRECTIONS = {"en": {"playing": "play", "singing": "sing", "sitting": "sit", "swinging": "swing"}}


def count_forms(text: str) -> Counter[str]:
    """The text's words as written, in lower case."""
    text = unicodedata.normalize("NFKC", text).replace("İ", "i").lower()
    return Counter((_ASCII_WORD if text.isascii() else _any_word()).findall(text))


@functools.cache
def _any_word() -> re.Pattern[str]:
    """To `re`, a combining mark is no part of a word, which would cut Hindi at every vowel."""
    marks = "".join(char for char in map(chr, range(0x300, 0xFE00)) if unicodedata.category(char) in ("Mn", "Mc"))
    return re.compile(rf"[^\W\d_](?:[^\W\d_]+|[{marks}])+")


def lemma(form: str, language: str, stop_words: Set[str]) -> str | None:
    """The word that `form` counts as, or None for a stop word."""
    if form in stop_words or len(form) > _LONGEST_WORD:
        return None
    import simplemma

    word = _CORRECTIONS.get(language, {}).get(form) or simplemma.lemmatize(form, language).lower()
    return None if word in stop_words else word


def stop_words(language: str) -> frozenset[str]:
    from simplemma.strategies.dictionaries.dictionary_factory import SUPPORTED_LANGUAGES

    if language not in SUPPORTED_LANGUAGES:
        raise InputError(
            f"topics.language {language!r} is unknown. Choose from {', '.join(sorted(SUPPORTED_LANGUAGES))}."
        )
    listed = resources.files(__package__) / "stopwords" / f"{language}.txt"
    return frozenset(listed.read_text(encoding="utf-8").split() if listed.is_file() else ())
