import pytest
from tiny import contents, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.artefact import Artefact
from ttn_fast.corpus import store
from ttn_fast.corpus.pictures import pack_picture
from ttn_fast.corpus.store import Corpus

LONG = "word " * 50


def corpus_at(path):
    return Corpus(Artefact.open(path, "corpus"))


@pytest.fixture
def mixed(tmp_path):
    whole = picture(tmp_path / "big.jpg", size=(300, 256)).read_bytes()
    picture(tmp_path / "small.jpg", size=(300, 255))
    picture(tmp_path / "png.jpg", size=(300, 300), format="PNG")
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    articles = {
        "kept": (LONG, ["cut.jpg", "big.jpg", "small.jpg", "png.jpg"]),
        "short": ("word " * 49, ["big.jpg"]),
        "silent": (" ", ["big.jpg"]),
        "plain": (LONG, []),
        "lost": (LONG, ["gone.jpg", "https://example.org/a.jpg"]),
    }
    return write_jsonl(
        tmp_path / "t.jsonl", [{"title": t, "text": text, "images": images} for t, (text, images) in articles.items()]
    )


def test_whatever_is_usable_is_kept_and_the_rest_is_logged(mixed, tmp_path):
    summary = ttn_fast.ingest(mixed, tmp_path / "corpus")
    log = [(line["name"], line["reason"]) for line in read_jsonl(tmp_path / "corpus/dropped.jsonl")]
    assert log == [
        ("cut.jpg", "unreadable_image"),
        ("silent", "no_text"),
        ("plain", "no_image"),
        ("gone.jpg", "missing_image"),
        ("https://example.org/a.jpg", "image_is_a_url"),
        ("lost", "no_usable_image"),
    ]
    assert summary == {"articles": 2, "images": 4, "dropped": {reason: 1 for _, reason in log}}
    assert corpus_at(tmp_path / "corpus").article_of_image.tolist() == [0, 0, 0, 1]


def test_the_papers_filters(mixed, tmp_path):
    summary = ttn_fast.ingest(mixed, tmp_path / "corpus", recipe="paper")
    assert [(row["title"], row["name"]) for row in corpus_at(tmp_path / "corpus").images()] == [("kept", "big.jpg")]
    assert {"image_too_small", "image_not_jpeg", "too_few_words"} < set(summary["dropped"])


def test_text_only(mixed, tmp_path):
    assert ttn_fast.ingest(mixed, tmp_path / "corpus", text_only=True) == {
        "articles": 4,
        "images": 0,
        "dropped": {"no_text": 1},
    }


def test_no_usable_image_names_the_cause_and_leaves_nothing(tmp_path):
    table = write_jsonl(tmp_path / "t.jsonl", [{"text": "a", "image": "gone.jpg"}])
    with pytest.raises(ttn_fast.InputError, match=r"missing_image, such as gone\.jpg.*relative to the table"):
        ttn_fast.ingest(table, tmp_path / "new/corpus")
    assert list(tmp_path.iterdir()) == [table]


def test_order_and_bytes_hold_across_shards_and_threads(source, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SHARD_BYTES", 50_000)
    for threads in (1, 5):
        ttn_fast.set_threads(threads)
        ttn_fast.ingest(source, tmp_path / str(threads))
    assert contents(tmp_path / "1") == contents(tmp_path / "5")
    assert len(list((tmp_path / "1").glob("*.bin"))) > 3
    corpus, records = corpus_at(tmp_path / "1"), read_jsonl(source)
    assert list(corpus.texts()) == [record["text"] for record in records]
    assert [corpus.jpeg(i) for i in range(60)] == [pack_picture(source.parent / record["image"]) for record in records]


def test_a_changed_picture_is_noticed(mixed, tmp_path):
    ttn_fast.ingest(mixed, tmp_path / "corpus")
    picture(tmp_path / "big.jpg", seed=1)
    with pytest.raises(ttn_fast.InputError, match="source changed"):
        ttn_fast.ingest(mixed, tmp_path / "corpus")


def test_a_corpus_inside_its_source_is_not_read_back(tmp_path):
    picture(tmp_path / "a.jpg")
    (tmp_path / "a.txt").write_text("hello")
    for _ in range(2):
        assert ttn_fast.ingest(tmp_path, tmp_path / "out/corpus") == {"articles": 1, "images": 1, "dropped": {}}


def test_real_wikipedia_loses_nothing(data, tmp_path):
    assert ttn_fast.ingest(data / "wikipedia/articles.jsonl", tmp_path) == {
        "articles": 400,
        "images": 400,
        "dropped": {},
    }
    assert all(row["license"] and row["url"] for row in corpus_at(tmp_path).images())
