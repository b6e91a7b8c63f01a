"""Names, which a lemmatiser would spoil: Mars is no form of "mar", nor Wales of "wale"."""

from collections.abc import Iterator, Mapping

import numpy as np

from ttn_fast.text.words import CAPITALISE_NOUNS, lemmatiser

_FEWEST_CAPITALS = 2
_CAPITALS_FOR_EACH_LOWER = 3  # in Wikipedia, AIDS and Windows have four, and States two


def names(forms: Mapping[str, int], lower: np.ndarray, capital: np.ndarray, language: str) -> Iterator[tuple[str, str]]:
    """The forms that are mostly capitalised and whose lemma is no name, each with the word that it counts as.

    `lower` and `capital` count, by a form's number, how often it is in lower case, and capitalised within a sentence.
    """
    if language in CAPITALISE_NOUNS:
        return
    lemma = lemmatiser(language)
    is_name = capital >= np.maximum(_FEWEST_CAPITALS, _CAPITALS_FOR_EACH_LOWER * lower)
    for form in (form for form, number in forms.items() if is_name[number]):
        if (usual := lemma(form)) == form or usual[0].isupper():  # the dictionary knows that "romans" is "Roman"
            continue
        # A name may have forms too. "Democrats" is one of "Democrat" if the corpus capitalises that as well.
        base = lemma(form.capitalize()).lower()
        yield form, base if base in forms and capital[forms[base]] > lower[forms[base]] else form
