"""The paper's text cleaning: drop punctuation and stop words, and lemmatise."""

import re
import unicodedata
from collections import Counter
from collections.abc import Set
from importlib import resources

from ttn_fast.errors import InputError

_WORD = re.compile(r"[^\W\d_]{2,}")
_LONGEST_WORD = 64

# Common English words to which simplemma's dictionary gives a rare or archaic lemma, or none.
_CORRECTIONS = {"en": {"playing": "play", "singing": "sing", "sitting": "sit", "swinging": "swing"}}


def count_forms(text: str) -> Counter[str]:
    """The text's words as written, in lower case."""
    return Counter(_WORD.findall(unicodedata.normalize("NFKC", text).lower()))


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
