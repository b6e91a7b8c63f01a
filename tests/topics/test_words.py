import pytest

from ttn_fast import InputError
from ttn_fast.topics.counting import count_corpus
from ttn_fast.topics.lda import as_counts
from ttn_fast.topics.settings import TopicSettings
from ttn_fast.topics.words import count_forms

KEEP_ALL = TopicSettings(min_articles=1, max_share=1)


def counted(texts, settings=KEEP_ALL):
    return count_corpus(texts, len(texts), settings)


def test_cleaning():
    vocabulary, counts = counted(["The DOGS weren't playing; a dog played in 1999, ﬁghting. Cafe\u0301 café!"])
    assert dict(zip(vocabulary.words, counts.toarray()[0], strict=True)) == {"café": 2, "dog": 2, "fight": 1, "play": 2}


def test_the_papers_limits_are_inclusive():
    spread = {"apple": 19, "banana": 20, "cherry": 50, "damson": 51}
    texts = [" ".join(word for word, articles in spread.items() if i < articles) for i in range(100)]
    assert counted(texts, TopicSettings(min_articles=20))[0].words == ["banana", "cherry"]
    assert counted(texts, TopicSettings())[0].words == ["apple", "banana", "cherry"]
    assert counted(texts, TopicSettings(max_words=2))[0].words == ["banana", "cherry"]


def test_a_query_is_counted_as_the_corpus_was():
    texts = ["wolves and a wolf ran", "the of", "running geese"]
    vocabulary, counts = counted(texts)
    for ours, theirs in zip(vocabulary.count(texts), as_counts(counts), strict=True):
        assert ours.tolist() == theirs.tolist()
    assert [vocabulary.words[i] for i in vocabulary.count(["goose runs"]).words] == ["goose", "run"]  # unseen forms


@pytest.mark.parametrize("texts", [["the of 12"] * 8, ["same words"] * 8])
def test_no_words_left(texts):
    with pytest.raises(InputError, match="Too few words"):
        counted(texts, TopicSettings())


def test_combining_marks_belong_to_their_word():
    assert list(count_forms("हिन्दी भाषा, İstanbul")) == ["हिन्दी", "भाषा", "istanbul"]
