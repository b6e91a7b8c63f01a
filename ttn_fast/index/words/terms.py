"""From a text to its terms. Each field is indexed twice: as stems, and as written, which tells Mars from "mar"."""

import functools
import re
import unicodedata
from typing import Any

from ttn_fast.text.words import HAN, HIRAGANA, KATAKANA, han_forms, stop_words
from ttn_fast.utils.urls import without_urls

_STEMMERS = {
    **{"ar": "arabic", "da": "danish", "de": "german", "el": "greek", "en": "english", "es": "spanish"},
    **{"fi": "finnish", "fr": "french", "hu": "hungarian", "it": "italian", "nb": "norwegian", "nl": "dutch"},
    **{"no": "norwegian", "pt": "portuguese", "ro": "romanian", "ru": "russian", "sv": "swedish", "ta": "tamil"},
    **{"tr": "turkish"},
}
_LONGEST_BYTES = 200
_UNSPACED = re.compile(f"[{HAN}{HIRAGANA}{KATAKANA}]+")
_INVISIBLE = re.compile("[\u00ad\u200c\u200d\u2060\ufeff]")  # such as a soft hyphen, which splits no word
_CLITIC = re.compile(r"(?<=\w)['’](?:s|t|d|m)\b")


@functools.cache
def analyzers(language: str) -> dict[str, Any]:
    from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

    written = TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.remove_long(_LONGEST_BYTES))
    stems = (
        TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.remove_long(_LONGEST_BYTES)).filter(Filter.lowercase())
    )
    if language in _STEMMERS:
        stems = stems.filter(Filter.stemmer(_STEMMERS[language]))
    return {"written": written.build(), "stems": stems.filter(Filter.ascii_fold()).build()}


def prepared(text: str) -> str:
    """The text as the analyzers must get it, in a document and in a query alike."""
    if (text := without_urls(text)).isascii():
        return text
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text.encode(errors="replace").decode()))
    return _UNSPACED.sub(lambda run: f" {' '.join(han_forms(run[0]))} ", text)


def query_words(query: str, language: str) -> list[str]:
    """Its words as written. Stop words count only in capitals, as US or WHO, or if the query has no others."""
    words = analyzers(language)["written"].analyze(_CLITIC.sub("", prepared(query)))
    ignored, is_shouted = _stop_words(language), query.isupper()
    is_acronym = (len(word) > 1 and word.isupper() and not is_shouted for word in words)
    kept = [word for word, keeps in zip(words, is_acronym, strict=True) if keeps or word.lower() not in ignored]
    return list(dict.fromkeys(kept or words))


_stop_words = functools.cache(stop_words)
