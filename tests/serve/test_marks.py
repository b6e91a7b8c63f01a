import pytest

from ttn_fast.index.words.marks import Marker
from ttn_fast.index.words.terms import analyzers


def marker(*words):
    stems = analyzers("en")["stems"]
    return Marker({word: {("stems", stem): 1 for stem in stems.analyze(word)} for word in words}, "en")


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("Two Dogs, one dogma.", ["Two ", "Dogs", ", one dogma."]),
        ("😀 (dog-sled)\nran", ["😀 (", "dog", "-sled)\nran"]),
        ("dog", ["", "dog", ""]),
        ("a cat", ["a cat"]),
    ],
)
def test_every_form_of_a_word_is_marked_and_nothing_else(text, pieces):
    assert marker("dog").marked(text) == pieces


def test_a_passage_is_where_most_of_the_words_are():
    filler = "Nothing happens here. " * 30
    pieces = marker("dog", "sled").passage(f"A dog. {filler}The dogs pull a sled. {filler}", 80)
    assert pieces[1::2] == ["dogs", "sled"]
    assert len("".join(pieces)) <= 82
