"""A picture keeps its own captions, from every source that has them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format1.readings import unpacked
from tiny import items, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.corpus.store import Corpus
from ttn_fast.sources.base import Article
from ttn_fast.sources.captions import MAX_CAPTION, joined, without_markup
from ttn_fast.storage.artefact import Artefact, read_sealed, write_sealed


def captions(source, **options):
    articles = [item for item in items(source, **options) if isinstance(item, Article)]
    return {picture.name: picture.caption for article in articles for picture in article.pictures}


def ingested(source, **options):
    ttn_fast.ingest(source, source.with_name("corpus"), **options)
    return Corpus(Artefact.open(source.with_name("corpus"), "corpus"))


def write_csv(path, rows, spell=str):
    with path.open("w", newline="") as file:
        cells = ([spell(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    return path


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


WRITERS = {
    "jsonl": lambda folder, rows: write_jsonl(folder / "t.jsonl", rows),
    "parquet": lambda folder, rows: write_parquet(folder / "t.parquet", rows),
    "pandas": lambda folder, rows: write_csv(folder / "t.csv", rows),
    "json in csv": lambda folder, rows: write_csv(folder / "t.csv", rows, json.dumps),
    "numpy": lambda folder, rows: write_csv(folder / "t.csv", rows, lambda cell: f"[{' '.join(map(repr, cell))}]"),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("images", "cell", "expected"),
    [
        (
            ["a", "b"],
            ["Mars's \"face\", 'so' 'called'", "Io 😀"],
            {"a": "Mars's \"face\", 'so' 'called'", "b": "Io 😀"},
        ),
        ([None, "a", "", "b"], ["lost", "one", "lost", "two"], {"a": "one", "b": "two"}),
        (["a", "b", "c"], [None, "two", "N/A"], {"a": "", "b": "two", "c": ""}),
        (["a", "b"], [["one", "uno"], []], {"a": "one\nuno", "b": ""}),
        ("a", ["one\nline", "two", "Two."], {"a": "one line\ntwo"}),
        (["a", "a"], ["one", "two"], {"a": "one\ntwo"}),
        (["a", "b"], "both", {"a": "both", "b": "both"}),
        ("a", '["Untitled" by Ann]', {"a": '["Untitled" by Ann]'}),
    ],
)
def test_captions_run_beside_images(images, cell, expected, writer, tmp_path):
    table = WRITERS[writer](tmp_path, [{"text": "An article", "images": images, "captions": cell}])
    assert captions(table) == expected
    assert [article.text for article in items(table)] == ["An article"]


@pytest.mark.parametrize("cell", [["one"], ["one", "two", "three"], "['one', 'two]", [{"en": "one"}, {"en": "two"}]])
def test_captions_that_match_no_image_are_left_out_and_logged(cell, tmp_path):
    picture(tmp_path / "a.jpg"), picture(tmp_path / "b.jpg", 1)
    corpus = ingested(
        write_jsonl(tmp_path / "t.jsonl", [{"text": "T", "images": ["a.jpg", "b.jpg"], "captions": cell}])
    )
    assert list(corpus.captions()) == ["", ""]
    assert corpus.artefact.summary["dropped"] == {"unusable_captions": 1}
    assert read_jsonl(tmp_path / "corpus/dropped.jsonl")[0]["name"] == "line 1"


def test_a_caption_is_the_text_of_a_row_without_one(tmp_path):
    rows = [
        {"image": "a", "text": "", "caption": "A <b>dog</b> &amp; a ball", "notes": "N"},
        {"image": "a", "text": "", "caption": "It runs", "notes": ""},
        {"image": "b", "text": "Cats <b>", "caption": "A cat", "notes": "M"},
    ]
    table, expected = write_csv(tmp_path / "t.csv", rows), {"a": "A dog & a ball\nIt runs", "b": "A cat"}
    assert [article.text for article in items(table)] == [expected["a"], "Cats <b>"]
    assert [article.text for article in items(table, text_column="notes")] == ["N", "M"]
    assert captions(table) == captions(table, text_column="notes") == captions(table, text_column="caption") == expected


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ('H<sub>2</sub>O<br/>in <a href="/x" class=y>Gr&uuml;n</a><img src=a><!-- b -->', "H2O in Grün"),
        ("&lt;i&gt;Homo&lt;/i&gt;{: #fig-1} {#fig .wide width=50%}", "Homo"),
        ("[Mars](/wiki/Mars) (https://a.org/b_(c)) by www.nasa.gov and a.org/b", "Mars by and"),
        *((text, text) for text in ["a<b and c>d", "List<String>", "R&D this&copy", "[Ca](aq) {1, 2} {x=1} km/h"]),
    ],
)
def test_a_caption_is_plain_text(written, plain):
    assert joined([without_markup(written)]) == plain


def test_a_long_caption_is_cut_and_says_so():
    assert joined(["a" * MAX_CAPTION]) == "a" * MAX_CAPTION
    assert joined(["a" * MAX_CAPTION, "b"]) == "a" * (MAX_CAPTION - 1) + "…"


@pytest.mark.parametrize(("old", "new"), [("A dog", "A cat"), ("", "A cat"), ("A dog", "")])
def test_a_changed_caption_is_a_changed_source(old, new, tmp_path):
    picture(tmp_path / "a.jpg")
    row = {"text": "Pets", "image": "a.jpg"}
    assert list(ingested(write_jsonl(tmp_path / "t.jsonl", [row | {"caption": old}])).captions()) == [old]
    table = write_jsonl(tmp_path / "t.jsonl", [row | {"caption": new}])
    with pytest.raises(ttn_fast.InputError, match=r"captions changed.*--overwrite"):
        ingested(table)
    assert [image["caption"] for image in ingested(table, overwrite=True).images()] == [new]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_corpus_from_before_captions_stays_up_to_date(overwrite, tmp_path, capsys):
    picture(tmp_path / "a.jpg")
    row = {"text": "Pets", "image": "a.jpg"}
    before = ingested(write_jsonl(tmp_path / "t.jsonl", [row])).artefact  # as that release read the table below
    manifest = before.path / "manifest.json"
    write_sealed(manifest, read_sealed(manifest, "") | {"inputs": {"source": before.inputs["source"]}})
    after = ingested(write_jsonl(tmp_path / "t.jsonl", [row | {"caption": "A dog"}]), overwrite=overwrite).artefact
    assert after.fingerprint == before.fingerprint
    assert "To get them, ingest into a new folder" in capsys.readouterr().err


def test_format_1_has_empty_captions(tmp_path):
    corpus = Corpus(Artefact.open(unpacked(tmp_path) / "corpus", "corpus"))
    assert list(corpus.captions()) == [image["caption"] for image in corpus.images()] == [""] * 12
