"""The routes serve only what the index's rows name, whatever happens to those files later."""

import io
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from browsing import serving
from PIL import Image
from starlette.exceptions import HTTPException
from tiny import picture, write_jsonl

import ttn_fast
from ttn_fast.apps.serve.answers import Answers
from ttn_fast.apps.serve.video import VideoResponse
from ttn_fast.index.format import OpenIndex

NAMES = ["linked", "replaced", "piped", "touched"]


@pytest.fixture(scope="module")
def root(work, clips, tmp_path_factory):
    """`secret.png` is in no row. Uncompressed, all the pictures are files of one size."""
    root = tmp_path_factory.mktemp("files")
    files = [f"{folder}/{name}.png" for folder in ("loose", "site") for name in NAMES]
    for seed, file in enumerate(["secret.png", "member.png", *files]):
        picture(root / file, seed, compress_level=0)
    with tarfile.open(root / "loose/shard.tar", "w") as tar:
        tar.add(root / "member.png", "member.png")
    articles = [{"text": f"{'A boat. ' * 99}The end of {name}", "image": f"{name}.png"} for name in NAMES]
    ttn_fast.ingest(write_jsonl(root / "site/all.jsonl", articles), root / "corpus")
    videos = [shutil.copy(clip, root) for clip in clips.values()]
    ttn_fast.build_index(work / "model", [root / "corpus", root / "loose", *videos], root / "index", device="cpu")
    return root


@pytest.fixture(scope="module")
def client(root):
    with serving(root / "index") as client:
        yield client


def row_of(client, name):
    return next(hit["row"] for hit in client.get("api/sample?k=99").json()["results"] if hit["name"].endswith(name))


def shows(response, file):
    served, original = (Image.open(each).resize((8, 8)) for each in (io.BytesIO(response.content), file))
    return np.abs(np.asarray(served, float) - np.asarray(original)).mean() < 4


def tamper(file, secret):
    """As its name says."""
    if file.stem == "touched":
        os.utime(file, (0, 0))
    elif file.stem == "replaced":
        shutil.copyfile(secret, file)
    else:
        status = file.stat()
        os.utime(secret, ns=(status.st_atime_ns, status.st_mtime_ns))
        file.unlink()
        file.symlink_to(secret) if file.stem == "linked" else os.mkfifo(file)


@pytest.mark.parametrize("name", NAMES)
def test_another_file_in_a_picture_s_place_is_not_served(root, client, name):
    url, original = f"pictures/{row_of(client, f'loose/{name}.png')}.jpg?size=large", root / f"loose/{name}.png"
    assert shows(before := client.get(url), original)
    tamper(original, root / "secret.png")
    after = client.get(url)
    assert after.content == before.content if name == "touched" else after.status_code == 404


@pytest.mark.parametrize("name", NAMES)
def test_a_corpus_then_shows_its_stored_square(root, client, name):
    original = io.BytesIO((file := root / f"site/{name}.png").read_bytes())
    tamper(file, root / "secret.png")
    response = client.get(f"pictures/{NAMES.index(name)}.jpg?size=large")
    assert shows(response, original)
    assert Image.open(io.BytesIO(response.content)).size == ((40, 30) if name == "touched" else (256, 256))


def test_a_tar_gives_only_its_member(root, client):
    row = row_of(client, "member.png")
    assert shows(client.get(f"pictures/{row}.jpg"), root / "member.png")
    assert client.get(f"videos/{row}").status_code == 404


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_video_comes_in_ranges_without_its_location_until_it_is_replaced(root, client, clips, kind):
    if not clips:
        pytest.skip("ffmpeg is not installed")

    def frames(file):
        return subprocess.check_output(["ffmpeg", "-loglevel", "error", "-i", file, "-f", "rawvideo", "-"])

    url, file = f"videos/{row_of(client, kind)}", root / f"clip.{kind}"
    (root / "served").write_bytes(whole := client.get(url).content)
    assert (file.read_bytes().count(b"Quayside"), whole.count(b"Quayside")) == (1 + (kind == "mp4"), 0)
    assert frames(root / "served") == frames(file)
    for asked, part in {"10-": slice(10, None), "5-300": slice(5, 301), "-70": slice(-70, None)}.items():
        response = client.get(url, headers={"Range": f"bytes={asked}"})
        assert (response.status_code, response.content) == (206, whole[part])
    assert client.get(url, headers={"Range": f"bytes={len(whole)}-"}).status_code == 416
    file.write_bytes(whole)
    assert client.get(url).status_code == 404


@pytest.mark.parametrize(
    "output", ["-c:s srt a.mkv", "-c:s webvtt a.webm", "-c:s mov_text -movflags frag_keyframe+empty_moov a.mp4"]
)
def test_a_video_whose_subtitles_cannot_be_blanked_is_not_sent(tmp_path, clips, output):
    if not clips:
        pytest.skip("ffmpeg is not installed")
    (tmp_path / "gps.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\n51.5 N, 0.1 W\n")
    command = "ffmpeg -loglevel error -y -f lavfi -i color=size=32x32:duration=1"
    subprocess.run(f"{command} {output}".split(), cwd=tmp_path, check=True)
    with (file := tmp_path / output.split()[-1]).open("rb") as plain:
        assert VideoResponse(plain, "").status_code == 200
    subprocess.run(f"{command} -i gps.srt {output}".split(), cwd=tmp_path, check=True)
    with pytest.raises(HTTPException, match="where it was filmed"):
        VideoResponse(file.open("rb"), "")


def test_an_article_is_whole_while_its_corpus_is_there(root, client):
    article = client.get("api/articles/1").json()
    assert (article["has_text"], article["marked"]["text"][0][-15:]) == (True, "end of replaced")
    (root / "corpus").rename(root / "moved")
    try:
        article = Answers(OpenIndex(root / "index"), "cpu").article(1)
    finally:
        (root / "moved").rename(root / "corpus")
    assert (article["has_text"], article["marked"]["text"]) == (False, [article["excerpt"]])


def test_a_folder_is_never_looked_up_on_the_disk(root, client, monkeypatch):
    def spy(function):
        return lambda path=".", *others, **options: seen.append(str(path)) or function(path, *others, **options)

    seen = []
    (root / "shortcut").symlink_to(root / "loose")
    for name in "stat", "lstat", "open", "scandir", "listdir", "readlink", "access":
        monkeypatch.setattr(os, name, spy(getattr(os, name)))
    for query in "sample?k=3", "search?text=boat", "search?row=0":
        assert client.get(f"api/{query}&folder={root}/shortcut").status_code == 400
        assert (
            client.get(f"api/{query}&folder={root}/loose/shard.tar/").json()["results"][0]["name"][-10:] == "member.png"
        )
    assert not [path for path in seen if "shortcut" in path or "shard" in path]
    ttn_fast.search(root / "index", text="boat", folder=root / "shortcut")  # as the command line does look it up
    assert str(root / "shortcut") in seen
