"""Names, which a lemmatiser would spoil: Mars is no form of "mar", nor Wales of "wale"."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ttn_fast.text.words import CAPITALISE_NOUNS, lemmatiser

_FEWEST_CAPITALS = 2
_CAPITALS_FOR_EACH_LOWER = 3  # in Wikipedia, AIDS has about four, and States two


def names(
    forms: Iterable[str], numbers: Mapping[str, int], cases: np.ndarray, language: str
) -> Iterator[tuple[str, str]]:
    """Those of `forms` that are mostly capitalised, each with the word that it counts as in place of its lemma.

    `cases` counts, by a form's number, how often it is in lower case, and how often capitalised within a sentence.
    """
    if language in CAPITALISE_NOUNS:
        return
    lemma, (lower, capital) = lemmatiser(language), cases.T
    is_name = capital >= np.maximum(_FEWEST_CAPITALS, _CAPITALS_FOR_EACH_LOWER * lower)
    for form in forms:
        if is_name[numbers[form]] and not lemma(form)[0].isupper():  # the dictionary knows that "romans" is "Roman"
            # A name may have forms too. "Democrats" is one of "Democrat" if the corpus capitalises that as well.
            base = lemma(form.capitalize()).lower()
            yield form, base if base in numbers and capital[numbers[base]] > lower[numbers[base]] else form
