"""ImageCLEF, the authors' set, COCO and Rasiwasia's, each in its own layout."""

import bz2
import json
import shutil

import pytest
from tiny import items, lay_out, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast import InputError
from ttn_fast.sources.base import Article, Dropped
from ttn_fast.sources.file_names import inside


def outline(path, **options):
    """Each article's text and picture names, and the reason for each drop."""
    found = items(path, **options)
    articles = {item.name: (item.text, [p.name for p in item.pictures]) for item in found if isinstance(item, Article)}
    return articles, {item.name: item.reason for item in found if isinstance(item, Dropped)}


@pytest.mark.parametrize("name", ["a\0.jpg", "half an emoji \ud83d.jpg"])
def test_a_name_that_no_file_can_have_is_missing(name, tmp_path):
    assert inside(tmp_path, name).reason == "missing_image"


def metadata(english, german=""):
    return f"""<?xml version="1.0" encoding="UTF-8" ?>\r\n<image id="1"><name>Q & A.jpg</name>
    <text xml:lang="de"><caption article="{german}"/></text><text xml:lang="en"><description/>{english}</text>
    <license>GFDL</license></image>"""


@pytest.fixture
def clef(tmp_path):
    (tmp_path / "secret").write_text("not the set's")
    owl = '<caption article="text/en/1/300">An owl</caption>'
    files = {
        "metadata/1/1.xml": "\ufeff" + metadata(owl, "text/de/1/400"),
        "metadata/1/2.xml": metadata('<caption article=""/>'),
        "metadata/1/3.xml": metadata(""),
        "metadata/1/4.xml": metadata(owl)[:90],
        "metadata/1/5.xml": metadata('<caption article="text/../../secret"/>'),
        "metadata/2/7.xml": metadata('<caption article=""/>' + owl),
        "text/en/1/300": "The '''owl''' [[hunting|hunts]].&lt;ref&gt;A book&lt;/ref&gt;{{stub}}",
        "text/de/1/400": "Die Eule",
    }
    images = [*(f"images/1/{number}.jpg" for number in range(1, 7)), "images/2/7.PNG"]
    return lay_out(tmp_path / "clef", files | dict.fromkeys(images))


def test_imageclef(clef, tmp_path):
    assert outline(clef) == (
        {"text/en/1/300": ("The owl hunts.", ["images/1/1.jpg", "images/2/7.PNG"])},
        {
            "images/1/2.jpg": "other_language",
            "images/1/3.jpg": "other_language",
            "metadata/1/4.xml": "malformed_xml",
            "text/../../secret": "missing_text",
            "images/1/6.jpg": "no_text",
        },
    )
    for file in list(clef.glob("metadata/*/*")):
        file.rename(file.with_suffix(".XML"))
    (clef / "text").rename(clef / "_text")
    (clef / "images").rename(tmp_path / "other disk")
    (clef / "images").symlink_to(tmp_path / "other disk")
    assert ttn_fast.ingest(clef, tmp_path / "en")["images"] == 2
    assert ttn_fast.ingest(clef, tmp_path / "de", settings={"ingest.language": "de"})["images"] == 1
    shutil.rmtree(clef / "_text")
    with pytest.raises(InputError, match="lacks text/"):
        items(clef)


PAGE = "<page><title>{}</title><ns>0</ns><id>{}</id><revision><id>9</id><text>{}</text></revision></page>"
DUMP = "<mediawiki>" + PAGE.format("Plain", 5, "No picture") + PAGE.format("Owl", 25, "An [[owl]]") + "</mediawiki>"


@pytest.mark.parametrize(("name", "title"), [("enwiki.xml.bz2", "Owl"), ("0/25.txt", "25")])
@pytest.mark.parametrize(
    ("listed", "stored"), [("images/0/", "images/0/"), ("/images/", "images/"), ("a/b/", "images/a/b/")]
)
def test_the_authors_set(name, title, listed, stored, tmp_path):
    picture(tmp_path / "outside.jpg")
    names = [listed + file for file in ("25#1.jpg", "9#1.jpg", "25#2.jpg", "25#/../../../../../outside.jpg")]
    files = {"list_of_images.json": json.dumps([*names, "stray.jpg", 7]), "text_dump/0/25.txt": "An [[owl]]"}
    root = lay_out(tmp_path / "set", files | {stored + file: None for file in ("25#1.jpg", "9#1.jpg", "25#2.jpg")})
    if name.endswith(".bz2"):
        (root / "text_dump/0/25.txt").unlink()
        (root / "text_dump" / name).write_bytes(bz2.compress(DUMP.encode()))
    assert outline(root / "list_of_images.json")[0] == {title: ("An owl", [names[0], *names[2:]])}
    dropped = {"malformed_row": 2, "outside_source": 1, "missing_text": 1}
    assert ttn_fast.ingest(root, tmp_path / "corpus") == {"articles": 1, "images": 2, "dropped": dropped}


COCO = {
    "info": {"year": 2017},
    "licenses": [{"id": 4, "name": "Attribution License"}],
    "images": [{"license": 4, "file_name": "b.jpg", "id": 9}, {"file_name": "a.jpg", "id": 3}],
    "annotations": [
        {"image_id": 3, "id": 1, "caption": "A café. "},
        {"image_id": 9, "id": 2, "caption": "A dog.\n"},
        {"image_id": 3, "id": 3, "caption": "Tables."},
    ],
}
CAPTIONED = {"b.jpg": ("A dog.", ["b.jpg"]), "a.jpg": ("A café.\nTables.", ["a.jpg"])}


def coco(tmp_path, text, images="train2017", name="annotations/captions_train2017.json"):
    return lay_out(tmp_path / "coco", {name: text, f"{images}/a.jpg": None, f"{images}/b.jpg": None}) / name


@pytest.mark.parametrize("images", ["train2017", "images/train2017", "images"])
def test_coco_finds_its_images(images, tmp_path):
    path = coco(tmp_path, json.dumps(COCO), images)
    assert outline(path) == outline(tmp_path / "coco") == (CAPTIONED, {})
    first = items(path)[0].pictures[0]
    assert (first.content, first.credit["license"]) == (tmp_path / "coco" / images / "b.jpg", "Attribution License")


def test_coco_as_people_save_it(tmp_path):
    text = "\ufeff" + json.dumps(COCO, indent=1, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    path = coco(tmp_path, text, "elsewhere", "mine.JSON")
    with pytest.raises(InputError, match=r"such as b\.jpg.*--images"):
        items(path)
    assert outline(path, images=tmp_path / "coco/elsewhere") == outline(path, text_only=True) == (CAPTIONED, {})
    path.write_bytes(text[1:].encode("cp1252"))
    with pytest.raises(InputError, match="--encoding"):
        items(path, text_only=True)
    assert outline(path, text_only=True, encoding="cp1252") == (CAPTIONED, {})


def test_coco_loses_nothing_silently_and_stays_in_its_folder(tmp_path):
    picture(tmp_path / "outside.jpg")
    images = [{"id": 5, "file_name": "../../outside.jpg"}, {"id": 6, "file_name": "a.jpg"}, {"id": 3, "file_name": "c"}]
    captions = [{"image_id": 5, "caption": "Out."}, {"image_id": 8, "caption": "Lost."}, {"image_id": 3}]
    path = coco(
        tmp_path, json.dumps({"images": COCO["images"] + images, "annotations": COCO["annotations"] + captions})
    )
    dropped = {"malformed_row": 2, "outside_source": 1, "no_usable_image": 1, "no_text": 1, "no_image": 1}
    assert ttn_fast.ingest(path, tmp_path / "corpus") == {"articles": 2, "images": 2, "dropped": dropped}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(COCO)[:-20], "cut off"),
        (json.dumps(COCO | {"annotations": [{"image_id": 3, "category_id": 1}]}), "objects, not captions"),
        (json.dumps(COCO)[:-2] + "," + "[" * 100_000, "nested over"),
    ],
    ids=["cut off", "instances", "deep"],
)
def test_coco_refusals(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        items(coco(tmp_path, text))


def test_two_coco_splits_are_not_mixed_unasked(tmp_path):
    shutil.copy(path := coco(tmp_path, json.dumps(COCO)), path.with_name("captions_val2017.json"))
    with pytest.raises(InputError, match=r"captions_train2017\.json, .*captions_val2017\.json"):
        items(tmp_path / "coco")


def test_json_lines_with_a_list_of_images_is_not_coco(tmp_path):
    path = write_jsonl(tmp_path / "captions_1.json", [{"images": ["a.jpg"], "text": "x", "info": 1}] * 2)
    assert outline(path)[0] == {"a.jpg": ("x", ["a.jpg"])}


def test_rasiwasia(tmp_path):
    text = (
        "<document id=\"t-1\" name=\"Owl\">\r\n<text>\r\nR&D on ''owls'' < 5 kg\r\n</text><image>../img/i.jpg</image>"
    )
    files = {"texts/t-1.xml": text, "texts/t-2.xml": text[:50], "images/biology/i.JPG": None}
    lists = {
        "trainset_txt_img_cat.list": "\ufefft-1\ti\t2\r\n\r\nt-2\tj\t2\r\nt-3\r\n",
        "testset_txt_img_cat.list": "../t\ti\t2",
    }
    root = lay_out(tmp_path / "set", files | lists | {"t.xml": text})
    kept, dropped = (
        {"t-1": ("R&D on owls < 5 kg", ["images/biology/i.JPG"])},
        {"t-2": "malformed_text", "line 4": "malformed_row"},
    )
    assert outline(root / "trainset_txt_img_cat.list") == (kept, dropped)
    assert outline(root) == (kept, dropped | {"../t": "missing_text"})


def test_the_real_rasiwasia_files(data, tmp_path):
    root = data / "formats/rasiwasia"
    with pytest.raises(InputError, match=r"lacks images/.*--text-only"):
        ttn_fast.ingest(root, tmp_path / "corpus")
    summary = ttn_fast.ingest(root, tmp_path / "corpus", text_only=True)
    assert summary == {"articles": 3, "images": 0, "dropped": {"missing_text": 2863}}
    assert len({line["name"] for line in read_jsonl(tmp_path / "corpus/dropped.jsonl")}) == 2863
    texts = [text for text, _ in outline(root, text_only=True)[0].values()]
    assert "(1964–74 & 1978–79)" in texts[1]
    assert not any(mark in text for text in texts for mark in ("<", "''", "../img"))
