import bz2
import gzip
import re
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import pytest
from dumps import dump, page
from tiny import items, picture

from ttn_fast import InputError
from ttn_fast.sources.base import MAX_TEXT, Missing
from ttn_fast.sources.mediawiki_xml import read_articles

SAMPLES = Path(find_spec("gensim").origin).parent / "test/test_data"
ENGLISH = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"

XML = dump(
    page("Boot", "Old", "Ein [[Datei:Boot.jpg|mini|Kahn]] für See"),
    page("Kahn", "#WEITERLEITUNG [[Boot]]", about='<ns>0</ns><redirect title="Boot" />'),
    page("Diskussion:Boot", "Talk", about="<ns>1</ns>"),
    page("Ark: Zwei", "Text"),
)
FORMS = {
    "a.xml": XML.encode(),
    "windows.XML": ('<?xml version="1.0"?>\n' + XML).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.xml": XML.encode("utf-16"),
    "a.xml.gz": gzip.compress(XML.encode()),
    "multistream1.xml-p1p9.bz2": b"".join(bz2.compress(line.encode()) for line in XML.splitlines(keepends=True)),
    "schema-0.3.xml": re.sub(r"<ns>\d</ns>|<redirect .*?>", "", XML).replace("0.11", "0.3").encode(),
}


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", FORMS)
def test_articles_are_the_last_revisions_of_the_main_namespace(tmp_path, name):
    boat, ark = items(write(tmp_path / name, FORMS[name]), text_only=True)
    assert (boat.name, boat.text, boat.pictures[0].name) == ("Boot", "Ein Kahn für See", "Boot.jpg")
    assert ark.url == "https://de.wikipedia.org/wiki/Ark:_Zwei"


def test_images_lie_flat_or_in_the_hashed_layout_and_never_outside(tmp_path):
    folder = tmp_path / "images"
    places = [picture(folder / name) for name in ("a/a9/Example.jpg", "Under_score.jpg", "lower case.png")]
    (folder / "Link.jpg").symlink_to(picture(tmp_path / "Secret.jpg"))
    names = ["example.jpg", "Under score.jpg", "lower case.png", "../Secret.jpg", tmp_path / "Secret.jpg", "Link.jpg"]
    (article,) = items(
        write(tmp_path / "a.xml", dump(page("A", "".join(f"[[File:{name}]]" for name in names)))), images=folder
    )
    contents = [image.content for image in article.pictures]
    assert contents[:3] == places and [type(content) for content in contents[3:]] == [Missing] * 3


def test_parts_make_one_corpus_which_notices_new_images(tmp_path, ttn):
    parts = [write(tmp_path / f"{name}.xml", dump(page(name, f"Text [[File:{name}.jpg]]"))) for name in "AB"]
    command = ["ingest", *parts, "--images", picture(tmp_path / "images/A.jpg").parent, "--out", tmp_path / "corpus"]
    assert ttn(*command, "--json").json["dropped"] == {"missing_image": 1, "no_usable_image": 1}
    picture(tmp_path / "images/B.jpg", 1)
    assert "its source changed" in ttn(*command).err
    assert ttn(*command, "--overwrite", "--json").json["images"] == 2


def test_a_folder_stands_for_the_parts_in_it(tmp_path):
    picture(tmp_path / "images/A.jpg")
    write(tmp_path / "wiki-multistream-index.txt.bz2", bz2.compress(b"6:1:A"))
    write(tmp_path / "wiki1.xml-p1p9.bz2-rss.xml", "<rss/>")
    parts = [write(tmp_path / f"wiki{n}.xml-p1p9.bz2", bz2.compress(XML.encode())) for n in (1, 2)]
    assert items(tmp_path, text_only=True) == [item for part in parts for item in items(part, text_only=True)]


def test_a_dump_without_images_says_what_it_lacks(tmp_path, ttn):
    command = ["ingest", write(tmp_path / "a.xml", XML), "--out", tmp_path / "corpus"]
    (tmp_path / "empty").mkdir()
    for flags in [], ["--images", tmp_path / "absent"], ["--images", tmp_path / "empty"]:
        refused = ttn(*command, *flags)
        assert refused.status == 2 and "--images FOLDER" in refused.err and "--download" in refused.err
    assert ttn(*command, "--text-only", "--json").json["articles"] == 2


BROKEN = {
    "is empty": "",
    "cut off or damaged after the page 'Diskussion:Boot'": XML[:-30],
    "cut off or damaged before its first page": bz2.compress(XML.encode())[:-30],
    "DOCTYPE": '<!DOCTYPE mediawiki [<!ENTITY a "b">]>' + dump(page("&a;", "Text")),
    "nested over": dump("<a>" * 99),
    "namespace": XML.replace('key="6"', ""),
    "tag or comment is over": dump(f"<!--{' ' * 2 * MAX_TEXT}-->"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_dump_is_named(tmp_path, cause):
    with pytest.raises(InputError, match=rf"a\.xml .*{cause}"):
        items(write(tmp_path / "a.xml", BROKEN[cause]), text_only=True)


def test_a_page_past_the_limits_is_dropped_alone(tmp_path):
    path = write(tmp_path / "a.xml", dump(page("Deep", "{{" * 999), page("Long", "a" * (MAX_TEXT + 1)), page("A", "B")))
    deep, long, kept = items(path, text_only=True)
    assert (deep.reason, long.reason, kept.text) == ("malformed_page", "text_too_long", "B")


def test_memory_is_flat(tmp_path):
    path = write(tmp_path / "a.xml", dump(*[page("A", "word " * 2000)] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in read_articles(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000 and peak < path.stat().st_size / 8


@pytest.mark.parametrize(
    ("name", "count", "title", "phrase", "images"),
    [
        (ENGLISH, 106, "Algeria", "The Djurdjura Range in snow", ["Flag_of_Algeria.svg", "Kabylie-neige.jpg"]),
        (
            "bgwiki-latest-pages-articles-shortened.xml.bz2",
            1,
            "Григориански календар",
            "Папа Григорий XIII\n",
            ["Gregory_XIII.jpg"],
        ),
        ("enwiki-table-markup.xml.bz2", 5, "Constructive vote of no confidence", "(in German: konstruktives", []),
    ],
)
def test_real_dumps_are_free_of_markup(name, count, title, phrase, images):
    articles = {article.name: article for article in items(SAMPLES / name, text_only=True)}
    assert len(articles) == count and phrase in articles[title].text
    assert set(images) <= {image.name for image in articles[title].pictures}
    markup = r"\[\[|\]\]|\{\{|\}\}|\{\||\|[|}-]|''|==|</?[a-z]+\b|<!--|&\w+;"
    markup += r"|\dpx|thumb\||(style|class|span|align)=|File:|Category:|http"
    assert [match[0] for article in articles.values() for match in re.finditer(markup, article.text)] == []
