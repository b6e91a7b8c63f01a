"""Queries of one and two words, on real articles."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist
from scipy.special import rel_entr

import ttn_fast
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.text_model import TextModel

QUERIES = {
    "Music": ["guitar", "symphonies", "rock album"],
    "IT": ["software", "Linux", "programming language"],
    "Religion": ["prayer", "gods", "holy scripture"],
    "Mathematics": ["theorem", "integers", "prime number"],
    "Business_Studies": ["inflation", "banks", "stock market"],
}


@pytest.fixture(scope="module")
def subjects(data):
    return pq.read_table(data / "wikipedia-text.parquet", filters=[("subject", "in", list(QUERIES))])


@pytest.fixture(scope="module")
def corpus(subjects, tmp_path_factory):
    """The first 4,000 characters of each."""
    folder = tmp_path_factory.mktemp("subjects")
    texts = [[text[:4000] for text in subjects["text"].to_pylist()]]
    pq.write_table(subjects.select(["title"]).append_column("text", texts), folder / "articles.parquet")
    assert ttn_fast.ingest(folder / "articles.parquet", folder / "corpus", text_only=True)["articles"] == len(subjects)
    return folder / "corpus"


@pytest.mark.parametrize("method", ["lda", "word2vec", "doc2vec", "fasttext", "glove"])
def test_short_queries_find_their_subject(corpus, subjects, tmp_path, method):
    """Chance is 0.2. It is a mean because a rare word can mislead: a third of the symphonies are in "Mysticism"."""
    passes = "auto" if method == "glove" else 5  # gensim's are too slow for more
    settings = {"topics.method": method, "topics.count": 10, "topics.passes": passes}
    ttn_fast.fit_topics(corpus, tmp_path, settings=settings)
    model, targets = TextModel.of(Artefact.open(tmp_path, "targets")), np.load(tmp_path / "targets.npy")
    subject_of, precisions = np.array(subjects["subject"].to_pylist()), {}
    for subject, queries in QUERIES.items():
        for query, vector in zip(queries, model.embed_queries(queries), strict=True):
            if method == "lda":
                assert vector.max() > 0.4, query  # equal topics would be 0.1
                distances = rel_entr(vector, targets).sum(axis=1)
            else:
                distances = cdist([vector], 2 * targets - 1, "cosine")[0]
            precisions[query] = np.mean(subject_of[np.argsort(distances)[:10]] == subject)
    least = 0.6 if method == "glove" else 0.8  # GloVe needs more text than this
    assert np.mean(list(precisions.values())) > least, precisions
