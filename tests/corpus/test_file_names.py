import json
import unicodedata

import pytest
from tiny import items, picture

import ttn_fast
from ttn_fast.index.inputs import Inputs

SOURCES = {
    "table.csv": "image,caption\nNAME,A room\n",
    "captions.json": json.dumps(
        {"images": [{"id": 1, "file_name": "NAME"}], "annotations": [{"image_id": 1, "caption": "A room"}]}
    ),
    "dump.xml": "<mediawiki><page><title>A</title><ns>0</ns>"
    "<revision><text>A room [[File:NAME]]</text></revision></page></mediawiki>",
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("listed", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_may_be_composed_in_only_the_name_or_the_file(source, listed, stored, tmp_path):
    (folder := tmp_path / "source").mkdir()
    picture(folder / unicodedata.normalize(stored, "Café.jpg"))
    (folder / source).write_text(SOURCES[source].replace("NAME", unicodedata.normalize(listed, "Café.jpg")), "utf-8")
    summary = ttn_fast.ingest(folder / source, tmp_path / "corpus", images=folder)
    assert summary == {"articles": 1, "images": 1, "dropped": {}}


def found(folder, cell, **options):
    (folder / "table.tsv").write_text(f"text\timage\nA room\t{cell}\n", "utf-8")
    return items(folder / "table.tsv", **options)[0].pictures[0].content


@pytest.mark.parametrize(
    "cell",
    [
        r".\rooms\Café #1 50%.jpg",
        r"ROOMS\café #1 50%.JPG",
        r"C:\Users\me\Trip\rooms\Café #1 50%.jpg",
        r"d:/trip/trip/rooms/Café #1 50%.jpg",
        r'"""\\server\share\Trip\rooms\Café #1 50%.jpg"""',
    ],
)
def test_a_path_as_windows_takes_it(cell, tmp_path):
    photo = picture(tmp_path / "Trip/rooms/Café #1 50%.jpg")
    assert found(tmp_path / "Trip", cell) == photo


def test_images_names_the_folder_where_a_table_does_not(tmp_path):
    photo, _ = picture(tmp_path / "Photos/a.jpg"), picture(tmp_path / "a.jpg")
    assert "--images" in found(tmp_path, r"C:\Photos\a.jpg").detail
    for cell in "a.jpg", "Photos/a.jpg", r"C:\Photos\a.jpg":
        assert found(tmp_path, cell, images=photo.parent) == photo
    with pytest.raises(ttn_fast.InputError, match="is not a folder"):
        found(tmp_path, "a.jpg", images=tmp_path / "Fotos")


def test_of_files_that_differ_only_in_case_none_is_guessed(tmp_path):
    lower, upper = picture(tmp_path / "é.jpg"), picture(tmp_path / "É.jpg")
    assert [found(tmp_path, cell) for cell in ("e\u0301.jpg", "É.jpg")] == [lower, upper]
    assert not found(tmp_path, "é.JPG").exists()


def test_a_wiki_tells_names_apart_by_their_case(tmp_path):
    picture(tmp_path / "A.JPG")
    (tmp_path / "dump.xml").write_text(SOURCES["dump.xml"].replace("NAME", "A.jpg"))
    assert items(tmp_path / "dump.xml", images=tmp_path)[0].pictures[0].content.reason == "missing_image"


def test_coco_and_embed_s_lists_take_windows_paths_too(tmp_path):
    photo = picture(tmp_path / "rooms/a.JPG")
    (tmp_path / "captions.json").write_text(SOURCES["captions.json"].replace("NAME", r"rooms\\a.jpg"))
    assert items(tmp_path / "captions.json")[0].pictures[0].content == photo
    (tmp_path / "list.txt").write_text(r"rooms\a.jpg")
    assert [item.path for item in Inputs([tmp_path / "list.txt"], tmp_path, 1)] == [str(photo)]


def test_a_pair_s_accents_may_differ_in_form(tmp_path):
    picture(tmp_path / "cafe\u0301.jpg")
    (tmp_path / "café.txt").write_text("A room")
    assert [(item.text, len(item.pictures)) for item in items(tmp_path)] == [("A room", 1)]
