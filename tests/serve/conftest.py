import shutil
import subprocess

import pytest
from browsing import MARKUP, serving
from tiny import picture, write_jsonl

import ttn_fast


@pytest.fixture(scope="session")
def credited(tmp_path_factory):
    """A corpus of two articles, beside their pictures. The first has markup in every field."""
    folder = tmp_path_factory.mktemp("serve")
    rows = [
        {"title": MARKUP, "url": "javascript:document.title='ran'", "image_url": "data:text/html,x"},
        {"title": "Harbour", "url": "https://example.org/Harbour", "image_url": "https://example.org/File:Harbour"},
    ]
    rows[0] |= {"caption": "<numbat> & co <script>", "artist": MARKUP, "license": MARKUP + "x" * 300}
    rows[0] |= {"text": f"A boat with a numbat.\n{MARKUP}"}
    rows[1] |= {"caption": "Two trawlers at the quay", "artist": "A. Painter", "license": "CC0"}
    rows[1] |= {"text": "Boat after boat comes in.\n" + "The tide turns.\n" * 60 + "At dusk the lighthouse is lit."}
    for number, row in enumerate(rows):
        row["image"] = str(picture(folder / f"{number}.jpg", number, (900, 600)))
    ttn_fast.ingest(write_jsonl(folder / "credited.jsonl", rows), folder / "credited")
    return folder / "credited"


@pytest.fixture(scope="session")
def index(work, credited):
    """Rows 0 and 1 are `credited`, 2 to 61 are `work`'s corpus, and 62 is a loose file that has since been deleted."""
    inputs = [credited, work / "corpus", gone := picture(credited.with_name("gone.png"), 5)]
    ttn_fast.build_index(work / "model", inputs, credited.with_name("index"), device="cpu")
    gone.unlink()
    return credited.with_name("index")


@pytest.fixture(scope="session")
def client(index):
    with serving(index, ["Photos.test"]) as client:
        yield client


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Three seconds of ffmpeg's test card in each container, or nothing without ffmpeg.

    A tag says where it was filmed, and in the MP4 so do subtitles, as a drone's do.
    """
    folder = tmp_path_factory.mktemp("clips")
    if not shutil.which("ffmpeg"):
        return {}
    files = {kind: folder / f"clip.{kind}" for kind in ("mp4", "webm", "avi")}
    options = ["-metadata", "comment=Quayside", "-pix_fmt", "yuv420p"]
    outputs = [*options, files["mp4"], "-sn", *options, files["webm"], *options, files["avi"]]
    (track := folder / "track.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nGPS: Quayside\n")
    inputs = ["-f", "lavfi", "-i", "testsrc=d=3:s=64x48:r=4", "-i", track]
    subprocess.run(["ffmpeg", "-loglevel", "error", *inputs, "-c:s", "mov_text", *outputs], check=True)
    return files
