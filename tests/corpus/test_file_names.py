import json
import unicodedata

import pytest
from tiny import picture

import ttn_fast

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
