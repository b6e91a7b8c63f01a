"""Properties of every parser: what was written is read back, and any damage gives a result or a message."""

import bz2
import csv
import gzip
import html
import io
import json
import tarfile
from contextlib import suppress
from urllib.parse import quote

import layouts
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dumps import dump, page
from hypothesis import given
from hypothesis import strategies as st
from tiny import items, picture, write_jsonl

from ttn_fast import InputError
from ttn_fast.config import parse_assignment
from ttn_fast.config.recipes import resolve
from ttn_fast.evaluate.datasets import WIKIPEDIA_LIST, Stl10, Sun397, Voc, Wikipedia
from ttn_fast.evaluate.detection.scenes import read_objects
from ttn_fast.sources.base import Article, Dropped, Missing, Picture, ReadOptions
from ttn_fast.sources.jsonl import elements
from ttn_fast.sources.markup.html import as_article, read_html
from ttn_fast.sources.markup.markdown import markdown_to_html
from ttn_fast.sources.markup.wikitext import read_wikitext
from ttn_fast.sources.mediawiki_xml import read_articles

TEXTS = st.text("ab ,;|\"'\t\n\\<&>é語%#", min_size=1, max_size=12).map(str.strip).filter(bool)
NAMES = st.text("ab ,;'&é語%#?+()[]", max_size=8).map(lambda middle: f"a{middle}.jpg")
WORDS = st.text("abé語", min_size=1, max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**60), 2**60) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path):
    return [(article.text, [image.name for image in article.pictures]) for article in items(path)]


def as_tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO(), compression="none", store_schema=False)
    return file.getvalue()


@given(
    st.lists(st.tuples(TEXTS, st.lists(NAMES, min_size=1, max_size=3, unique=True)), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "\ufeff", "\ufeffMy photos, 2024\n\n"]),
    st.sampled_from([json.dumps, str]),
)
def test_a_table_in_any_dialect(folder, rows, separator, line_end, quoting, above, as_list):
    csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerows(
        [(" Id", "CAPTION ", "images"), *((i, text, as_list(names)) for i, (text, names) in enumerate(rows))]
    )
    assert read(written(folder / "table.csv", (above + file.getvalue()).replace("\n", line_end))) == rows


@given(st.lists(st.tuples(st.sampled_from(["a.jpg", "b.jpg", "c.jpg", "d.jpg"]), st.sampled_from("xyz")), max_size=8))
def test_rows_are_grouped_as_by_dictionaries(folder, rows):
    captions, articles = {}, {}
    for image, text in rows:
        captions.setdefault(image, {})[text] = None
    for image, texts in captions.items():
        articles.setdefault("\n".join(texts), []).append(image)
    path = write_jsonl(folder / "rows.jsonl", [{"image": image, "text": text} for image, text in rows])
    assert read(path) == list(articles.items())


@given(st.dictionaries(WORDS, st.lists(JSON, max_size=3), max_size=3), st.sampled_from([None, 1]), st.booleans())
def test_json_lists_are_those_of_the_json_module(folder, lists, indent, escaped):
    path = written(folder / "lists.json", json.dumps(lists, indent=indent, ensure_ascii=escaped))
    assert list(elements(path, ReadOptions())) == [(key, value) for key in lists for value in lists[key]]


@given(st.dictionaries(st.sampled_from(["text", "image", "images", "id", "title", "url"]), JSON))
def test_any_json_record_is_one_article_or_one_drop(folder, record):
    assert len(items(write_jsonl(folder / "any.jsonl", [{"text": "a", "image": "a.jpg"} | record]))) == 1


@given(st.lists(st.tuples(WORDS, st.lists(TEXTS, min_size=1, max_size=2)), max_size=4), st.data())
def test_a_dump_gives_its_last_revisions_or_is_refused_as_cut_off(folder, pages, data):
    pack = data.draw(st.sampled_from([bytes, gzip.compress, bz2.compress]))
    content = pack(dump(*(page(title, *texts) for title, texts in pages)).encode())
    assert list(read_articles(written(folder / "dump.xml", content))) == [(title, texts[-1]) for title, texts in pages]
    with pytest.raises(InputError, match="cut off"):
        list(read_articles(written(folder / "dump.xml", content[: data.draw(st.integers(0, len(content) - 2))])))


@given(st.dictionaries(WORDS, TEXTS, min_size=1, max_size=3), st.booleans(), st.floats(0, 1))
def test_a_tar_gives_its_texts_or_some_of_them_and_a_drop(folder, texts, is_compressed, kept):
    content = as_tar({f"{key}.txt": text.encode() for key, text in texts.items()})
    content = gzip.compress(content) if is_compressed else content
    assert [(item.name, item.text) for item in items(written(folder / "a.tar", content))] == list(texts.items())
    found = items(written(folder / "a.tar", content[: int(kept * len(content))]))
    whole = {item.name: item.text for item in found if isinstance(item, Article)}
    assert whole.items() <= texts.items()
    assert whole == texts or any(isinstance(item, Dropped) for item in found)


@given(NAMES, WORDS, st.sampled_from(["<img src='{}'>", "<img src=x srcset='y 1x, {} 2x'>", "![]({})"]))
def test_a_page_finds_a_picture_of_any_name(name, word, markup):
    def find(path):
        return Picture(path, b"" if path == f"img/{name}" else Missing("missing_image", ""))

    source = f"{word}\n\n{markup.format(quote(f'../img/{name}'))}"
    article = as_article(read_html(markdown_to_html(source) if "![" in markup else source), "posts/a", "", find)
    assert (article.text, article.pictures) == (word, [Picture(f"img/{name}", b"")])


def wrapped(*forms):
    """Markup of words in those nested forms, with the words that a reader sees. A form with `{0}` hides them."""

    def wrap(form, parts):
        markup, words = " ".join(markup for markup, _ in parts), [word for _, words in parts for word in words]
        return form.format(markup), [] if "{0}" in form else words

    return st.recursive(
        WORDS.map(lambda word: (word, [word])),
        lambda inner: st.builds(wrap, st.sampled_from(forms), st.lists(inner, min_size=1, max_size=3)),
        max_leaves=8,
    )


@given(wrapped("{}", "'''{}'''", "[[Page|{}]]", "{{{{nowrap|{}}}}}", "<small>{}</small>", "{{{{cite|a={0}}}}}"))
def test_nested_wikitext_gives_its_words(case):
    assert read_wikitext(case[0], {})[0].split() == case[1]


@given(wrapped("<div>{}</div>", "<b>{}</b>", "<table><tr><td>{}</table>", "<nav>{0}</nav>", "<div hidden>{0}</div>"))
def test_nested_html_gives_its_words(case):
    assert read_html(case[0]).text.split() == case[1]


@given(TEXTS)
def test_escaped_text_stays_text(text):
    assert read_html(f"<p>{html.escape(text)}").text.split() == text.split()


@given(st.integers() | st.floats(allow_nan=False) | st.booleans() | st.lists(st.integers()))
def test_a_setting_is_read_as_python_prints_it(value):
    assert parse_assignment(f"a.b={value}") == ("a.b", value)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(50, 99), st.booleans(), st.booleans()), max_size=3))
def test_voc_objects(folder, objects):
    xml = "".join(
        f"<object><name> {'ab'[kind]}\n</name><difficult>{hard:d}</difficult><bndbox><ymax>99</ymax><xmin>{left}</xmin>"
        f"<xmax>{right}.0</xmax><ymin>1</ymin></bndbox></object>"
        for left, right, kind, hard in objects
    )
    found = read_objects(written(folder / "a.xml", f"<annotation>{xml}</annotation>"), ["a", "b"], (99, 99))
    assert list(zip(*(column.tolist() for column in found), strict=True)) == [
        ([left - 1, 0, right, 99], kind, hard) for left, right, kind, hard in objects
    ]


RECORD = {"id": 1, "text": "An owl", "images": ["a.jpg"]}
WIT = {"image": {"bytes": b"a"}, "image_url": "a.jpg", "wit_features": {"language": ["en"], "page_title": ["Owl"]}}
COCO = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "An owl"}]}
CLEF = '<image><text xml:lang="en"><caption article="text/1">R&D</caption></text><license>GFDL</license></image>'
BOX = "<object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object>"
WIKITEXT = "== A ==\n{{lang|de|b}} [[File:A.jpg|30x90px|c]] <gallery>\nB.jpg|d\n</gallery>\n{|\n|e||f\n|} &#65;"
HTML = (
    "<meta charset=utf-8><base href=b/><h2>A</h2><a href=a.jpg><img width=99 srcset='a.jpg 2x' src='data:;base64,QQ=='>"
)


def beside(path):
    return items(path.parent)


FILES = {  # with its content, or else the set that holds it, and its reader
    "t.csv": ('id,text,images\n1,"An, owl","[\'a.jpg\']"\n2,b,C:\\a.jpg\n', items),
    "captions.csv": ("images,captions\n\"['a.jpg', None]\",\"[['An <b>owl</b>'] nan]\"\n", items),
    "t.tsv": ('text\timage\n"An" owl\ta.jpg\n', items),
    "t.jsonl": (json.dumps(RECORD), items),
    "t.json": (json.dumps([RECORD]), items),
    "t.parquet": (as_parquet([RECORD]), items),
    "wit.parquet": (as_parquet([WIT]), items),
    "captions.json": (json.dumps(COCO), items),
    "a.json": (json.dumps(RECORD), beside),
    "a.html": (HTML, beside),
    "a.md": ("---\ntitle: A\nimage: a.jpg\n---\n# B\n![[a.jpg|300]] ![c](a b.jpg)\n", beside),
    "a.tar": (as_tar({"é.txt": b"An owl", "é.jpg": b"a"}).rstrip(b"\0") + bytes(1024), items),
    "a.tar.gz": (gzip.compress(as_tar({"a.txt": b"An owl"}), mtime=0), items),
    "dump.xml": (dump(page("A", WIKITEXT)), lambda path: items(path, text_only=True)),
    "metadata/1/1.xml": (CLEF, lambda path: items(path.parents[2], text_only=True)),
    "list_of_images.json": ('["images/0/1#1.jpg"]', items),
    "recipe.toml": ('base = "small"\n[model]\nchannels = [8, 8, 8, 8, 8]\ndropout = 0.5\n', lambda p: resolve(p, {})),
    "voc.xml": (f"<annotation>{BOX}</annotation>", lambda path: read_objects(path, ["a"], (9, 9))),
    "ImageSets/Main/sea_val.txt": (layouts.voc, lambda path: Voc(path.parents[2]).split("val")),
    "Partitions/ClassName.txt": (layouts.sun397, lambda path: Sun397(path.parents[1]).partition(1)),
    "Partitions/Testing_01.txt": (layouts.sun397, lambda path: Sun397(path.parents[1]).partition(1)),
    "fold_indices.txt": (layouts.stl10, lambda path: Stl10(path.parent)),
    WIKIPEDIA_LIST: (lambda root: layouts.wikipedia(root, 1), lambda path: (items(path), Wikipedia(path.parent))),
}
NOISE = st.binary(max_size=2) | st.sampled_from([mark.encode() for mark in [*"\"'[]{}<>/\\\n\0,-.9é", "9" * 300]])


@pytest.mark.parametrize("name", FILES)
def test_any_damage_gives_a_result_or_a_message(name, tmp_path):
    (content, reader), root = FILES[name], tmp_path / "set"
    path = content(root) / name if callable(content) else written(root / name, content)
    for other in "text/1", "text_dump/1":
        written(root / other, WIKITEXT)
    picture(root / "a.jpg")
    clean = path.read_bytes()
    assert reader(path)

    @given(st.integers(0, len(clean)), st.sampled_from([0, 1, 2, 8, len(clean)]), NOISE)
    def damaged(place, lost, noise):
        path.write_bytes(clean[:place] + noise + clean[place + lost :])
        with suppress(InputError):
            reader(path)

    damaged()
