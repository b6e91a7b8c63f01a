import pytest
from browsing import MARKUP, serving
from tiny import picture, write_jsonl

import ttn_fast


@pytest.fixture(scope="session")
def index(work, tmp_path_factory):
    """Rows 0 and 1 are credited, 2 to 61 are `work`'s corpus, and 62 is a loose file that has since been deleted."""
    folder = tmp_path_factory.mktemp("serve")
    rows = [
        {"title": MARKUP, "url": "javascript:document.title='ran'", "image_url": "data:text/html,x"},
        {"title": "Harbour", "url": "https://example.org/Harbour", "image_url": "https://example.org/File:Harbour"},
    ]
    rows[0] |= {"caption": "<numbat> & co", "artist": MARKUP, "license": MARKUP + "x" * 300}
    rows[1] |= {"artist": "A. Painter", "license": "CC0"}
    for number, row in enumerate(rows):
        row |= {"text": "boat " * (number + 1), "image": str(picture(folder / f"{number}.jpg", number, (900, 600)))}
    ttn_fast.ingest(write_jsonl(folder / "credited.jsonl", rows), folder / "credited")
    inputs = [folder / "credited", work / "corpus", gone := picture(folder / "gone.png", 5)]
    ttn_fast.build_index(work / "model", inputs, folder / "index", device="cpu")
    gone.unlink()
    return folder / "index"


@pytest.fixture(scope="session")
def client(index):
    with serving(index, ["Photos.test"]) as client:
        yield client
