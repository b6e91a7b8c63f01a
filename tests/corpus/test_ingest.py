import shutil
from dataclasses import replace

import pytest
from tiny import contents, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.corpus import chunks, store
from ttn_fast.corpus.store import Corpus
from ttn_fast.sources import jsonl
from ttn_fast.sources.pictures import pack_picture
from ttn_fast.storage.artefact import Artefact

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


def test_what_only_looks_like_a_jpeg_is_named_and_never_stored(tmp_path):
    whole = picture(tmp_path / "whole.jpg", size=(300, 300)).read_bytes()
    damaged = {"cut.jpg": whole[: len(whole) // 2], "empty.jpg": b"", "404.jpg": b"<html>Not found</html>"}
    for name, content in damaged.items():
        (tmp_path / name).write_bytes(content)
    table = write_jsonl(tmp_path / "t.jsonl", [{"text": "An owl", "images": [*damaged, "whole.jpg"]}])
    assert ttn_fast.ingest(table, tmp_path / "corpus")["dropped"] == {"unreadable_image": 3}
    assert [line["name"] for line in read_jsonl(tmp_path / "corpus/dropped.jsonl")] == list(damaged)
    assert [row["name"] for row in corpus_at(tmp_path / "corpus").images()] == ["whole.jpg"]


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
    with pytest.raises(ttn_fast.InputError, match=r"(?s)missing_image, such as gone\.jpg.*relative to the table"):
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


def illustrated(tmp_path, pages, name="t.jsonl"):
    """A table of one article for each list of seeds. Every use of a seed is a copy of its own."""
    records = [
        {"id": page, "text": f"x{page}", "images": [picture(tmp_path / f"{page}-{n}.png", n).name for n in seeds]}
        for page, seeds in enumerate(pages)
    ]
    return write_jsonl(tmp_path / name, records)


@pytest.fixture
def as_site(monkeypatch):
    read = jsonl.source
    monkeypatch.setattr(jsonl, "source", lambda path, *rest: replace(read(path, *rest), is_site=path.stem == "site"))


def test_a_table_may_give_one_image_to_every_article_and_it_is_stored_once(tmp_path):
    summary = ttn_fast.ingest(illustrated(tmp_path, [[0]] * 12 + [[1, 0]]), tmp_path / "corpus")
    assert summary == {"articles": 13, "images": 14, "dropped": {}}
    corpus, (common, rare) = corpus_at(tmp_path / "corpus"), (pack_picture(tmp_path / f"12-{n}.png") for n in (0, 1))
    assert [corpus.jpeg(image) for image in range(14)] == [common] * 12 + [rare, common]
    assert (tmp_path / "corpus/images-00000.bin").read_bytes() == common + rare


@pytest.mark.parametrize(
    ("pages", "uses", "limit", "is_kept"),
    [(30, 10, 10, True), (30, 11, 10, False), (6, 3, 10, True), (6, 4, 10, False), (2, 2, 10, True), (6, 6, 0, True)],
)
def test_what_repeats_across_a_site_is_left_out(pages, uses, limit, is_kept, as_site, tmp_path):
    site = illustrated(tmp_path, [[page, 99] if page < uses else [page] for page in range(pages)], "site.jsonl")
    summary = ttn_fast.ingest(site, tmp_path / "corpus", settings={"ingest.max_repeats": limit})
    assert summary["images"] == pages + uses * is_kept
    assert (pack_picture(tmp_path / "0-99.png") in (tmp_path / "corpus/images-00000.bin").read_bytes()) == is_kept
    log = [(line["name"], line["reason"]) for line in read_jsonl(tmp_path / "corpus/dropped.jsonl")]
    assert log == ([] if is_kept else [("0-99.png", "repeated_image")])


def test_a_page_that_a_mirror_holds_under_many_addresses_counts_once(tmp_path):
    site = picture(tmp_path / "site/a.png", 0).parent
    picture(site / "b.png", 1)
    for query in ["", *(f"?replytocom={comment}.html" for comment in range(12))]:
        (site / f"index.html{query}").write_text('<img src="a.png">A boat')
    (site / "other-picture.html").write_text('<img src="b.png">A boat')
    (site / "other-text.html").write_text('<img src="a.png">A sail')
    summary = ttn_fast.ingest(site, tmp_path / "corpus")
    assert summary == {"articles": 3, "images": 3, "dropped": {"repeated_page": 12}}
    assert "index.html" not in [line["name"] for line in read_jsonl(tmp_path / "corpus/dropped.jsonl")]


def test_a_table_keeps_what_is_a_logo_in_a_site(as_site, tmp_path):
    table = illustrated(tmp_path, [[0]] * 4)
    summary = ttn_fast.ingest([shutil.copy(table, tmp_path / "site.jsonl"), table], tmp_path / "corpus")
    assert summary == {"articles": 4, "images": 4, "dropped": {"repeated_image": 1, "no_usable_image": 4}}


def damaged(tmp_path, good, bad, suffix=None):
    """`bad` lines that are cut off, or that name an unreadable file with this suffix."""
    picture(tmp_path / "a.jpg")
    (tmp_path / f"bad{suffix}").write_text("<svg/>")
    line = '{"text": "%d", "image": "%s"}\n'
    lines = [line % (n, "a.jpg") for n in range(good)]
    lines += [line % (-n - 1, f"bad{suffix}") if suffix else '{"text\n' for n in range(bad)]
    (tmp_path / "t.jsonl").write_text("".join(f'{{"id": {n}, {line[1:]}' for n, line in enumerate(lines)))
    return tmp_path / "t.jsonl"


@pytest.mark.parametrize(
    ("good", "bad", "suffix", "limit", "status"),
    [
        (1, 10, None, "auto", 0),
        (1, 11, None, "auto", 2),
        (108, 12, ".jpg", "auto", 0),
        (107, 12, ".jpg", "auto", 2),
        (1, 11, ".SVG", "auto", 2),
        (9, 1, None, 0, 2),
        (1, 11, None, 1, 0),
    ],
)
def test_too_much_damage_stops_the_run(good, bad, suffix, limit, status, ttn, tmp_path):
    table, out = damaged(tmp_path, good, bad, suffix), tmp_path / "corpus"
    result = ttn("ingest", table, "--out", out, "--set", f"ingest.max_damaged={limit}")
    assert (result.status, out.exists()) == (status, status == 0)
    assert (f"{bad} of {good + bad} " in result.err) == (status == 2)


def test_damage_stops_a_long_run_early_and_a_higher_limit_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_FAIR_SAMPLE", 1000)
    table = damaged(tmp_path, 500, 1100)
    with pytest.raises(ttn_fast.InputError, match="1,024 of 1,024 records are damaged"):
        ttn_fast.ingest(table, tmp_path / "corpus")
    assert ttn_fast.ingest(table, tmp_path / "corpus", settings={"ingest.max_damaged": 0.7})["articles"] == 500


def test_real_wikipedia_loses_nothing(data, tmp_path):
    assert ttn_fast.ingest(data / "wikipedia/articles.jsonl", tmp_path) == {
        "articles": 400,
        "images": 400,
        "dropped": {},
    }
    assert all(row["license"] and row["url"] for row in corpus_at(tmp_path).images())
