import json
import os
import subprocess
import sys

import numpy as np
import pytest
from gensim.models import Doc2Vec, FastText
from gensim.models.doc2vec import TaggedDocument
from scipy.spatial.distance import cdist
from scipy.special import expit
from tiny import TINY, contents, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.apps.demo import SUBJECTS, draw_corpus
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text import document_vectors, tokeniser, vectors
from ttn_fast.text.encoders import FastTextEncoder, unit
from ttn_fast.text.text_model import TextModel
from ttn_fast.text.tokens import TextBatch, Tokens

DIMENSIONS = {"word2vec": 100, "doc2vec": 17, "fasttext": 40, "glove": 6}


@pytest.fixture(scope="module")
def corpus(source, tmp_path_factory):
    ttn_fast.ingest(source, out := tmp_path_factory.mktemp("corpus"), text_only=True)
    return out


@pytest.fixture(scope="module")
def runs(source, tmp_path_factory):
    """A finished `ttn run` for each method."""
    out = tmp_path_factory.mktemp("methods")
    for method, count in DIMENSIONS.items():
        topics = {"topics.method": method, "topics.count": count, "topics.passes": 100 if method == "glove" else 25}
        ttn_fast.run(source, out / method, settings=TINY | topics | {"train.steps": 150}, device="cpu")
    return out


@pytest.mark.parametrize("method", DIMENSIONS)
def test_words_find_their_pictures_by_cosine(runs, source, method):
    model, pictures = ttn_fast.load(runs / method / "model"), np.load(runs / method / "index/images-prob-00000.npy")
    for subject, query in SUBJECTS.items():
        found = ttn_fast.search(runs / method / "index", text=query, k=3, by="topics")
        assert found["measure"] == "cosine"
        assert all(f"images/{subject}" in hit["name"] for hit in found["results"])
        nearest = np.sort(cdist(model.embed_texts(query), pictures, "cosine")[0])[:3]
        np.testing.assert_allclose([hit["distance"] for hit in found["results"]], nearest, atol=1e-5)
    (annotation,) = ttn_fast.annotate(runs / method / "model", source.parent / "images/space-005.jpg")["images"]
    assert annotation["words"][0] in SUBJECTS["space"].split()
    scores = ttn_fast.evaluate_pairs(runs / method / "model", draw_corpus(runs / f"unseen-{method}", 60, seed=1))
    assert scores["text_to_image"]["median_rank"] <= 10  # ten pictures share a subject, and chance is 30


@pytest.mark.parametrize("method", DIMENSIONS)
def test_a_query_gets_its_articles_target(runs, source, method):
    model = TextModel.of(Artefact.open(runs / method / "model", "model"))
    targets = np.load(runs / method / "targets/targets.npy")
    texts = [record["text"] for record in read_jsonl(source)]
    queries = model.encoder.embed(TextBatch(model.vocabulary.tokens(texts), texts))
    assert (targets.shape, targets.dtype) == ((60, DIMENSIONS[method]), np.float32)
    assert ((targets > 0) & (targets < 1)).all()
    np.testing.assert_array_equal((1 + queries) / 2, targets)


def test_a_search_imports_neither_torch_nor_gensim_and_finds_no_pickle(runs):
    script = "import sys, ttn_fast\nfor i in sys.argv[1:]: ttn_fast.search(i, text='boat')\nprint(*sys.modules)"
    indexes = [runs / method / "index" for method in DIMENSIONS]
    imported = subprocess.check_output([sys.executable, "-c", script, *indexes], text=True).split()
    assert "numba" in imported
    assert not {"torch", "gensim"} & set(imported)
    for path in runs.glob("*/targets/[!.]*"):
        assert path.suffix in (".json", ".txt", ".tsv") or np.load(path, allow_pickle=False).size


def test_the_seed_decides_and_neither_threads_nor_the_process_do(corpus, tmp_path, monkeypatch):
    jobs = {method: {"topics.method": method, "topics.count": 5, "topics.passes": 3} for method in DIMENSIONS}
    script = (
        "import json, sys, ttn_fast\nttn_fast.set_threads(1)\nfor name, settings in json.loads(sys.argv[3]).items():\n"
        "    ttn_fast.fit_topics(sys.argv[1], f'{sys.argv[2]}/{name}-a', settings=settings, seed=1)"
    )
    command = [sys.executable, "-c", script, corpus, tmp_path, json.dumps(jobs)]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "7", "OPENBLAS_NUM_THREADS": "1"})
    monkeypatch.setattr(tokeniser, "_BATCH_TEXTS", 3)
    monkeypatch.setattr(document_vectors, "_TEXTS_PER_PIECE", 7)
    ttn_fast.set_threads(4)
    for method, settings in jobs.items():
        for name, seed in [("b", 1), ("c", 2)]:
            ttn_fast.fit_topics(corpus, tmp_path / f"{method}-{name}", settings=settings, seed=seed)
        assert contents(tmp_path / f"{method}-a") == contents(tmp_path / f"{method}-b")
        assert not np.array_equal(*(np.load(tmp_path / f"{method}-{name}/targets.npy") for name in "bc"))


@pytest.mark.parametrize("count", [2, 130])
@pytest.mark.parametrize("method", ["lda", *DIMENSIONS])
def test_the_least_corpus(tmp_path, method, count):
    texts = ["cat", "cats", "dog", "dog cat dog", "the", "12", "zebra", "of the"]
    table = write_jsonl(tmp_path / "t.jsonl", [{"text": text} for text in texts])
    ttn_fast.ingest(table, tmp_path / "corpus", text_only=True)
    settings = {"topics.method": method, "topics.count": count, "topics.passes": 2}
    result = ttn_fast.fit_topics(tmp_path / "corpus", tmp_path / "out", settings=settings)
    targets = np.load(tmp_path / "out/targets.npy")
    assert (result["vocabulary"], result["articles_without_known_words"]) == (2, 4)
    assert ((targets > 0) & (targets < 1)).all()
    np.testing.assert_allclose(targets[4:], 1 / count if method == "lda" else 0.5, rtol=1e-5)


def test_only_fasttext_guesses_at_a_misspelt_word(runs):
    assert "images/space" in ttn_fast.search(runs / "fasttext/index", text="telescoppe")["results"][0]["name"]
    for method, text in [("fasttext", "qqqxz"), ("word2vec", "telescoppe")]:
        with pytest.raises(ttn_fast.InputError, match=f"does not know {text}"):
            ttn_fast.search(runs / method / "index", text=text, by="topics")


def test_a_guess_is_gensims_vector():
    words = ["banana", "nanäs", "bandana"]
    theirs = FastText([words], vector_size=8, min_count=1, bucket=500).wv
    space = FastTextEncoder(None, None, None, None, *vectors._shared_subwords(words, theirs.vectors_ngrams))
    np.testing.assert_allclose(
        space.guess("nanäs"), unit(theirs.vectors_ngrams[theirs.buckets_word[1]].sum(0)), atol=1e-3
    )


def test_words_past_the_ten_thousandth_are_read(tmp_path):
    """gensim alone would leave `cat` and `dog` as they started, with nothing in common."""
    filler = [f"{a}{b}xq" for a in "bcdfghjklmnpqrstvwxz" for b in "bcdfghjklmnpqrstvwxz" * 2]
    long = " ".join(filler * 50 + [word for other in filler[:200] for word in (other, "cat", "dog")])
    table = write_jsonl(tmp_path / "t.jsonl", [{"text": text} for text in [long, *filler[:7]]])
    ttn_fast.ingest(table, tmp_path / "corpus", text_only=True)
    settings = {"topics.method": "word2vec", "topics.min_articles": 1, "topics.passes": 3}
    ttn_fast.fit_topics(tmp_path / "corpus", tmp_path / "out", settings=settings)
    model = TextModel.of(Artefact.open(tmp_path / "out", "targets"))
    cat, dog = model.encoder.raw(model.vocabulary.tokens(["cat", "dog"]))
    assert cat @ dog > 0.8


def plain_inference(text, outputs, noise):
    vector, draw, steps = np.zeros(outputs.shape[1]), 1, len(text) * max(5, 500 // max(len(text), 1))
    for step in range(steps):
        word = text[step % len(text)]
        for label in [1, 0, 0, 0, 0, 0]:
            draw = draw * 48271 % (2**31 - 1)
            other = word if label else noise[draw % len(noise)]
            if label or other != word:
                vector += 0.025 * (1 - step / steps) * (label - expit(vector @ outputs[other])) * outputs[other]
    return vector


@pytest.mark.parametrize("dimensions", [2, 37])
def test_doc2vec_inference_matches_the_plain_one(dimensions):
    random = np.random.default_rng(0)
    outputs, counts = random.normal(size=(30, dimensions)).astype(np.float32), random.integers(1, 500, 30)
    texts, noise = [random.integers(30, size=size).tolist() for size in (0, 1, 7, 150)], document_vectors._noise(counts)
    np.testing.assert_allclose(np.bincount(noise) / len(noise), counts**0.75 / (counts**0.75).sum(), atol=1e-5)
    ours = document_vectors.infer_documents(Tokens.of(texts), outputs, counts)
    np.testing.assert_allclose(ours, [plain_inference(text, outputs, noise) for text in texts], atol=1e-4)


def test_doc2vec_inference_agrees_with_gensims(source):
    texts = [record["text"].lower().split() for record in read_jsonl(source)]
    documents = [TaggedDocument(text, [number]) for number, text in enumerate(texts)]
    model = Doc2Vec(documents, dm=0, vector_size=16, min_count=1, sample=0, epochs=40, workers=1)
    tokens = Tokens.of([list(map(model.wv.get_index, text)) for text in texts])
    ours = unit(document_vectors.infer_documents(tokens, model.syn1neg, model.wv.expandos["count"]))
    theirs = unit(np.array([model.infer_vector(text, epochs=10) for text in texts]))
    ours, theirs = (unit(each - each.mean(axis=0)) for each in (ours, theirs))  # or all would look alike
    assert (ours * theirs).sum(axis=1).min() > 0.9
