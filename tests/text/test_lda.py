import itertools

import numpy as np
import pytest
from gensim.models import LdaModel
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.feature_extraction.text import TfidfTransformer
from tiny import contents, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.apps.demo import SUBJECTS
from ttn_fast.config.settings import TopicSettings
from ttn_fast.text import estep, nmf, tokeniser, tokens
from ttn_fast.text.lda import fit_lda
from ttn_fast.text.tokeniser import count_corpus


class EqualStart(np.random.RandomState):
    """In place of gensim's random start of each document."""

    def gamma(self, _shape, _scale, size):
        return np.ones(size)


def counts_of(texts):
    with count_corpus(texts, len(texts), TopicSettings()) as (vocabulary, articles):
        return vocabulary, articles.take(range(len(texts))).counted()


def as_gensim_reads(counts):
    pairs = list(zip(counts.words.tolist(), counts.counts.tolist(), strict=True))
    return [pairs[start:stop] for start, stop in itertools.pairwise(counts.starts)]


def stock_lda(vocabulary, topics, alpha):
    options = {"iterations": estep.ITERATIONS, "eval_every": None, "random_state": 0, "dtype": np.float64}
    lda = LdaModel(num_topics=topics, id2word=dict(enumerate(vocabulary.words)), alpha=alpha, **options)
    lda.random_state = EqualStart(0)
    return lda


def assert_estep_matches_gensim(texts, topics, alpha):
    vocabulary, counts = counts_of(texts)
    lda, documents = stock_lda(vocabulary, topics, alpha), as_gensim_reads(counts)
    lda.update(documents, passes=2)
    theirs, ours = (
        lda.inference(documents)[0],
        estep.infer(counts, estep.word_weights(lda.state.get_Elogbeta()), alpha).gamma,
    )
    np.testing.assert_allclose(*(gamma / gamma.sum(1, keepdims=True) for gamma in (ours, theirs)), atol=1e-3)


@pytest.mark.parametrize("alpha", [0.025, 0.3])
def test_the_estep_matches_gensim(source, alpha):
    texts = [record["text"] for record in read_jsonl(source)]
    assert_estep_matches_gensim([f"{a} {b[:60]}" for a, b in itertools.pairwise(texts)], 10, alpha)


def test_the_estep_matches_gensim_on_wikipedia(data):
    assert_estep_matches_gensim(
        [record["text"] for record in read_jsonl(data / "wikipedia/articles.jsonl")], 40, 1 / 40
    )


def test_the_fit_matches_gensim(source):
    settings = TopicSettings(count=6, passes=3, start="random")
    with count_corpus([record["text"] for record in read_jsonl(source)], 60, settings) as (vocabulary, articles):
        ours, counts = fit_lda(vocabulary.words, articles, settings, seed=0), articles.take(range(60)).counted()
    lda = stock_lda(vocabulary, 6, settings.alpha)
    lda.sync_state()  # gensim's first E-step otherwise leaves the words' prior out
    lda.update(as_gensim_reads(counts), passes=3)
    np.testing.assert_allclose(ours.topic_words, lda.get_topics(), atol=1e-4)


@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
@pytest.mark.parametrize(("articles", "words", "topics"), [(90, 200, 5), (150, 70, 17), (120, 130, 50)])
def test_the_start_matches_scikit_learn(articles, words, topics):
    random = np.random.default_rng(0)
    rates = random.dirichlet(np.full(topics, 0.1), articles) @ random.dirichlet(np.full(words, 0.1), topics)
    matrix = sparse.csr_array(random.poisson(200 * rates).astype(np.float32))
    model = NMF(topics, init="nndsvda", max_iter=nmf.ITERATIONS, tol=0, random_state=3)
    articles_NK = model.fit_transform(TfidfTransformer(sublinear_tf=True).fit_transform(matrix.astype(np.float64)))
    ratios = matrix.toarray() / (articles_NK @ model.components_ + 1e-12)
    counts = tokens.Counts(matrix.indptr.astype(np.int64), matrix.indices, matrix.data)
    expected = articles_NK.T @ ratios * model.components_
    assert np.abs(nmf.topic_counts(counts, words, topics, seed=3) - expected).sum() < 0.01 * expected.sum()


def test_topics_are_the_subjects_and_are_numbered_as_the_targets(work, source):
    topics = ttn_fast.fit_topics(work / "corpus", work / "targets", settings={"topics.count": 6})["topics"]
    subjects = list(SUBJECTS.values())
    for article, target in enumerate(np.load(work / "targets/targets.npy")):
        assert set(topics[target.argmax()][:5]) <= set(subjects[article % 6].split())


def test_a_query_gets_its_articles_target(work, source):
    texts = [record["text"] for record in read_jsonl(source)]
    np.testing.assert_array_equal(
        ttn_fast.load(work / "model").embed_texts(texts), np.load(work / "targets/targets.npy")
    )


def test_one_word_is_as_decided_as_a_paragraph_of_it(work):
    word, paragraph = ttn_fast.load(work / "model").embed_texts(["boat", "boat " * 32])
    np.testing.assert_array_equal(word, paragraph)
    assert word.max() == pytest.approx((32 + 0.2) / (32 + 6 * 0.2), abs=1e-3)


def test_the_seed_decides_and_the_threads_do_not(work, tmp_path, monkeypatch):
    monkeypatch.setattr(estep, "_TEXTS_PER_PIECE", 7)
    monkeypatch.setattr(tokeniser, "_BATCH_TEXTS", 3)
    monkeypatch.setattr(tokens, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(nmf, "_ROWS_PER_PIECE", 7)
    for name, seed, threads in [("a", 1, 1), ("b", 1, 4), ("c", 2, 4)]:
        ttn_fast.set_threads(threads)
        ttn_fast.fit_topics(work / "corpus", tmp_path / name, seed=seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert not np.array_equal(*(np.load(tmp_path / name / "targets.npy") for name in "bc"))


@pytest.mark.parametrize("start", ["nmf", "random"])
def test_many_topics_and_few_words_give_dense_rows(work, tmp_path, start):
    ttn_fast.fit_topics(
        work / "corpus", tmp_path, settings={"topics.count": 500, "topics.alpha": "auto", "topics.start": start}
    )
    targets = np.load(tmp_path / "targets.npy")
    assert (targets.shape, targets.dtype) == ((60, 500), np.float32)
    assert (targets > 0).all()
    assert all(np.isfinite(np.load(array)).all() for array in tmp_path.rglob("*.npy"))
    np.testing.assert_allclose(targets.sum(1), 1, rtol=1e-5)


def test_too_few_articles(source, tmp_path):
    ttn_fast.ingest(write_jsonl(tmp_path / "t.jsonl", read_jsonl(source)[:7]), tmp_path / "corpus", text_only=True)
    with pytest.raises(ttn_fast.InputError, match=r"too few articles.*at least 8"):
        ttn_fast.fit_topics(tmp_path / "corpus", tmp_path / "targets")
