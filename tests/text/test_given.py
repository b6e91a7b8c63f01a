"""`ttn targets`: vectors as researchers save them, and the model that learns them."""

import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tiny import TINY, contents, picture, write_jsonl

import ttn_fast
from ttn_fast import InputError
from ttn_fast.api import choose_run
from ttn_fast.text.encoders import unit
from ttn_fast.text.targets import Targets
from ttn_fast.train.run import TopicTrainer

NAMES = ["Café", "Mars", "Sea", "Tree", "7", "Moon"]
VECTORS = np.random.default_rng(0).integers(-9, 9, (6, 12)).astype(np.float32)  # exact in every type
ORDER = [3, 0, 5, 1, 4, 2]


def ingested(folder, names):
    """The first article has two pictures."""
    rows = [
        {
            "id": n,
            "title": name,
            "text": f"Words about {name}, number {n}.",
            "images": [f"{n}.png", "x.png"][: 2 - bool(n)],
        }
        for n, name in enumerate(names)
    ]
    for seed, image in enumerate(image for row in rows for image in row["images"]):
        picture(folder / image, seed)
    ttn_fast.ingest(write_jsonl(folder / "rows.jsonl", rows), folder / "corpus")
    return folder / "corpus"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return ingested(tmp_path_factory.mktemp("given"), NAMES)


@pytest.fixture
def take(corpus, tmp_path):
    """Saves what it is given as a file, and imports that."""

    def take(saved, corpus=corpus, **options):
        with (file := tmp_path / "vectors").open("wb") as opened:
            if isinstance(saved, pd.DataFrame):
                saved.to_parquet(opened)
            elif isinstance(saved, pa.Table):
                pq.write_table(saved, opened, row_group_size=4)
            else:
                opened.write(saved) if isinstance(saved, bytes) else np.save(opened, saved)
        result = ttn_fast.import_targets(corpus, file, tmp_path / "out", language="en", overwrite=True, **options)
        return result, Targets(tmp_path / "out")

    return take


def assert_same_directions(targets, vectors):
    signed = 2 * targets - 1
    np.testing.assert_allclose(unit(signed), unit(vectors), atol=1e-6)
    assert abs(signed).max() == pytest.approx(1)


def lists(vectors=VECTORS, **columns):
    return pd.DataFrame(columns | {"embedding": list(vectors)})


def wide(**columns):
    return pd.DataFrame(VECTORS).add_prefix("topic_").assign(**columns)


def changed(row, value, vectors=VECTORS):
    (copy := vectors.copy())[row] = value
    return copy


SAVED = {
    "npy": VECTORS,
    "float16": VECTORS.astype(np.float16),
    "int8": VECTORS.astype(np.int8),
    "big-endian columns": np.asfortranarray(VECTORS.astype(">f8")),
    "other lengths": VECTORS * np.logspace(-8, 8, 6)[:, None],
    "lists by position": lists(),
    "lists by name": lists(name=NAMES, year=range(6)).iloc[ORDER],
    "title beside another text": lists(kind=["Sea"] * 6, Title=NAMES).iloc[ORDER],
    "index": lists(name=NAMES).set_index("name").iloc[ORDER],
    "unnamed index": lists().set_axis(NAMES).iloc[ORDER],
    "categories": lists(doc=pd.Categorical(NAMES)).iloc[ORDER],
    "spaces and accents": lists(name=[unicodedata.normalize("NFD", f" {name} ") for name in NAMES]).iloc[ORDER],
    "texts": lists(Text=[f"Words about {name}, number {n}." for n, name in enumerate(NAMES)]).iloc[ORDER],
    "row numbers": lists(row=range(6)).iloc[ORDER],
    "repeated and foreign rows": lists([*VECTORS, VECTORS[1], VECTORS[0] * np.nan], name=[*NAMES, "Mars", None]),
    "wide": pd.DataFrame(VECTORS).rename(columns=str),
    "wide, sorted as text": wide(name=NAMES, year=2020, doc_id=5).sort_index(axis=1).iloc[ORDER],
    "wide, with stray spaces": wide().rename(columns={"topic_3": " topic_3", "topic_5": "topic_5 "}),
    "wide and named": pd.DataFrame(VECTORS, NAMES, list("lkjihgfedcba")).iloc[ORDER],
    "fixed size": pa.table({"v": pa.FixedSizeListArray.from_arrays(VECTORS.astype(np.float16).ravel(), 12)}),
    "large lists": pa.table({"v": pa.array(VECTORS.astype(int).tolist(), pa.large_list(pa.int64()))}),
    "tensors": pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)}),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_each_article_its_direction(take, form):
    result, targets = take(SAVED[form])
    assert (result["metric"], result["vectors"], result["rows_unused"]) == ("cosine", 6, 2 * ("repeated" in form))
    assert_same_directions(targets.rows, VECTORS)


REFUSED = {
    "has 5 rows, and the corpus has 6 articles": VECTORS[:5],
    "transposed": VECTORS.T,
    "add --per image": np.ones((7, 3)),
    r"shape \[6\]": VECTORS[:, 0],
    "2 to 4,096 numbers": np.ones((6, 4097)),
    "type complex64": VECTORS.astype(np.complex64),
    "pickled objects": VECTORS.astype(object),
    "row 2, for the article 'Sea'": changed(2, np.nan),
    "row 1, for the article 'Mars'": pa.table({"a": [1.0, None, 1, 1, 1, 1], "b": [1.0] * 6}),
    "at least two": changed(slice(1, 6), 0),
    "neither a .npy array nor Parquet": b"0.5,0.5\n",
    "damaged or cut off": b"\x93NUMPY\x01\x00\x76\x00{'descr'",
    "damaged, or not Parquet": b"PAR1",
    "has no rows": lists().iloc[:0],
    "row 5 has 3 numbers, and row 0 has 12": lists([*VECTORS[:5], VECTORS[5, :3]]),
    "row 0 is empty": lists([None, *VECTORS[1:]]),
    "no column of numbers": pd.DataFrame({"embedding": list(map(str, VECTORS))}),
    "several columns of vectors: other, embedding": lists(other=list(VECTORS)),
    "seem not to be one vector": pd.DataFrame({"sea": [0.5] * 6, "sky": 0.5, "year": 2020}),
    "'topic_4' holds text": wide(name=NAMES, topic_4="#N/A"),
    "were reordered": lists().iloc[ORDER],
    "rows were reordered": lists().iloc[::-1],
    "names 0 of the 6 articles": lists(name=list("abcdef")),
    "names 1 of the 6 articles": lists(id=range(7, 13)),
    "rows 1 and 6 have different vectors for the name 'Mars'": lists([*VECTORS, VECTORS[0]], name=[*NAMES, "Mars"]),
    "row 5 has 6 in its column `row`": lists(row=range(1, 7)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_named_and_loses_nothing(take, tmp_path, message):
    take(VECTORS)
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match=message):
        take(REFUSED[message])
    assert contents(tmp_path / "out") == before


def test_the_options_settle_what_is_not_clear(take):
    assert_same_directions(take(lists(other=list(-VECTORS)), column="other")[1].rows, -VECTORS)
    assert_same_directions(take(wide(x1=1.0, x2=2.0), column="topic_*")[1].rows, VECTORS)
    assert_same_directions(take(lists(name=NAMES).iloc[ORDER], key="none")[1].rows, VECTORS[ORDER])
    result, targets = take(lists(name=NAMES).iloc[[4, 1]], key="name")
    assert result["articles_without_vectors"] == 4
    assert np.flatnonzero(targets.has_words).tolist() == [1, 4]


def test_distributions_stay_as_they_are(take):
    counts = changed(3, 0, abs(VECTORS))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    for result, targets in take(shares.astype(np.float16)), take(counts, metric="kl"):
        assert (result["metric"], result["articles_without_vectors"]) == ("kl", 1)
        np.testing.assert_allclose(targets.rows, shares, atol=1e-3)
    assert take(counts)[0]["metric"] == "cosine"
    with pytest.raises(InputError, match="negative"):
        take(VECTORS, metric="kl")


def test_articles_of_one_name_are_never_guessed_at(take, tmp_path):
    twins = ingested(tmp_path / "twins", names := [*NAMES[:5], "Mars"])
    table = pd.read_parquet(twins / "articles.parquet").assign(embedding=list(VECTORS))
    for saved in lists(name=names), lists(name=names, row=range(6)).iloc[ORDER], table.iloc[ORDER]:
        assert_same_directions(take(saved, twins)[1].rows, VECTORS)
    with pytest.raises(InputError, match="Several articles are called 'Mars'"):
        take(lists(name=names).iloc[ORDER], twins)


def test_each_image_may_have_its_own(take, corpus):
    vectors = np.concatenate([VECTORS, -VECTORS[:1]])
    table = lists(vectors, file=pd.read_parquet(corpus / "images.parquet")["name"])
    for saved in vectors, table.iloc[::-1]:
        assert_same_directions(take(saved, per="image")[1].of_images(np.arange(7)), vectors)
    with pytest.raises(InputError, match="Every image needs one"):
        take(table.iloc[1:], per="image")


def test_the_recall_of_images_with_their_own_vectors_counts_each(work, tmp_path, monkeypatch):
    """Here all the pictures are one article's, which could not miss."""
    ttn_fast.import_targets(work / "corpus", np.eye(60), tmp_path / "targets", per="image", language="en")
    config, _ = choose_run(tmp_path / "targets", None, TINY | {"model.joint": 0, "feed.held_out": 0.5}, "cpu", 0, None)
    trainer = TopicTrainer(config)
    monkeypatch.setattr(config.targets.corpus, "article_of_image", np.zeros(60, int))
    assert trainer.evaluate(trainer.task)["chance_recall"] == pytest.approx(10 / 30)


def test_arrays_in_memory_follow_the_rules_of_out(corpus, tmp_path):
    for vectors in VECTORS, VECTORS.tolist(), torch.tensor(VECTORS, dtype=torch.bfloat16), lists()["embedding"]:
        assert ttn_fast.import_targets(corpus, vectors, tmp_path, language="en")["dimensions"] == 12
    with pytest.raises(InputError, match="its vectors changed"):
        ttn_fast.import_targets(corpus, -VECTORS, tmp_path, language="en")
    assert_same_directions(Targets(tmp_path).rows, VECTORS)


def test_a_model_learns_them_and_is_searched_in_their_space(work, tmp_path, ttn):
    names = pd.read_parquet(work / "corpus/articles.parquet")["name"]
    _, of_article = np.unique(names.str.split().str[0].str.lower(), return_inverse=True)
    meanings = np.random.default_rng(0).normal(size=(6, 24))
    np.save(tmp_path / "own.npy", meanings[of_article])
    targets, model, index = (tmp_path / name for name in ("targets", "model", "index"))
    assert ttn("targets", work / "corpus", tmp_path / "own.npy", "--out", targets, "--json").json["language"] == "en"
    ttn_fast.train_model(targets, model, settings=TINY | {"train.steps": 80}, device="cpu")
    ttn_fast.build_index(model, work / "corpus", index, device="cpu")

    searcher = ttn_fast.Searcher(index)
    distances, rows = searcher.nearest(meanings, k=3, layer="prob")
    assert (of_article[rows] == np.arange(6)[:, None]).mean() > 0.8
    assert distances.mean() < 0.3
    for by in ("auto", "words", "joint"):
        assert searcher.by_text("boat sail harbour", by=by)["results"][0]["name"].startswith("images/sea")
    assert searcher.by_text("boat sail harbour", find="articles", by="joint")["results"][0]["name"].startswith("Sea")
    assert list(not_shown := ttn_fast.write_report(tmp_path, sample=1)["not_shown"]) == ["topics"]
    assert "vectors that were given" in not_shown["topics"]
    image = searcher.by_row(0)["results"][0]["path"]
    for command in ["search", index, "--text", "boat", "--by", "topics"], ["annotate", model, image]:
        refused = ttn(*command)
        assert refused.status == 2
        assert "learned the vectors given to `ttn targets`" in refused.err
