"""WebDataset tars and WIT's Parquet."""

import gzip
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import items, picture, read_jsonl

import ttn_fast
from ttn_fast import InputError
from ttn_fast.corpus.store import Corpus
from ttn_fast.sources import wit
from ttn_fast.sources.pictures import pack_picture
from ttn_fast.storage.artefact import Artefact


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return [picture(tmp_path_factory.mktemp("photo") / "a.jpg", seed).read_bytes() for seed in range(3)]


def write_tar(path, members):
    """Bytes make a file, and a string a link."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


def ingested(source, out, **options):
    """Each article's name and text, each image's JPEG, and the drop log."""
    ttn_fast.ingest(source, out, **options)
    corpus = Corpus(Artefact.open(out, "corpus"))
    return (
        [(article["name"], article["text"]) for article in corpus.articles("name", "text")],
        [corpus.jpeg(image) for image in range(len(corpus))],
        [(line["name"], line["reason"]) for line in read_jsonl(out / "dropped.jsonl")],
    )


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "no suffix"])
def test_a_tar(name, photos, tmp_path):
    members = {
        "./v1.0/a.JPG": photos[0],
        "./v1.0/._a.JPG": b"macOS",
        "./v1.0/a.left.png": photos[1],
        "./v1.0/a.txt": "\ufeffcafé\r\nopen\r\n".encode(),
        "b.json": json.dumps({"caption": "second"}).encode(),
        "b.jpg": photos[2],
        "b.cls": b"7",
        "c.jpg": photos[2],
        "c.txt": "café".encode("cp1252"),
    }
    assert ingested(write_tar(tmp_path / name, members), tmp_path / "corpus") == (
        [("v1.0/a", "café\nopen"), ("b", "second")],
        [pack_picture(photo) for photo in photos],
        [("b.cls", "other_file"), ("c", "malformed_text")],
    )


def test_a_folder_of_tars_in_any_order(photos, tmp_path):
    tars = [
        write_tar(tmp_path / "set/0.tar", {"a.jpg": photos[0], "b.txt": b"two", "a.txt": b"one", "b.jpg": photos[1]}),
        write_tar(tmp_path / "set/1.tar", {"a.jpg": photos[2], "a.txt": b"three"}),
    ]
    pq.write_table(pa.table({"url": ["as img2dataset leaves it"]}), tmp_path / "set/0.parquet")
    expected = [("a", "one"), ("b", "two"), ("a", "three")], [pack_picture(photo) for photo in photos], []
    assert ingested(tmp_path / "set", tmp_path / "folder") == ingested(tars, tmp_path / "several") == expected
    picture(tmp_path / "set/z.jpg")
    assert [item.name for item in items(tmp_path / "set")] == ["0.parquet", "0.tar", "1.tar", "z"]


def test_no_member_reaches_outside(photos, tmp_path):
    secret = picture(tmp_path / "secret.jpg", seed=9)
    members = {"../up.jpg": photos[0], "../up.txt": b"up", "link.jpg": str(secret), "link.txt": b"link"}
    tar = write_tar(tmp_path / "set/a.tar", members)
    _, jpegs, log = ingested(tar, tmp_path / "corpus")
    assert (jpegs, log) == ([pack_picture(photos[0])], [("link.jpg", "other_file"), ("link", "no_image")])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus", "secret.jpg", "set"]


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("damage", ["cut in a text", "cut at a header", "bad header"])
def test_a_damaged_tar_keeps_what_is_whole_and_says_so(damage, is_compressed, photos, tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": photos[0], "a.txt": b"one", "b.jpg": photos[1], "b.txt": b"second"})
    whole = tar.read_bytes()
    header = whole.index(b"b.txt")
    content = {
        "cut in a text": whole[: header + 515],
        "cut at a header": whole[:header],
        "bad header": whole.replace(b"b.txt", b"x.txt"),
    }[damage]
    tar.write_bytes(gzip.compress(content) if is_compressed else content)
    articles, _, log = ingested(tar, tmp_path / "corpus")
    assert (articles, sorted(log)) == ([("a", "one")], [("a.tar", "malformed_archive"), ("b", "no_text")])


def test_a_tar_without_texts_says_what_a_sample_is(photos, tmp_path, ttn):
    result = ttn("ingest", write_tar(tmp_path / "a.tar", {"a.jpg": photos[0]}), "--out", tmp_path / "corpus")
    assert result.status == 2
    assert "1 × no_text" in result.err
    assert "<key>.txt" in result.err


def wit_row(photo, name, pages, mime_type="image/jpeg", side=1000):
    languages, titles = zip(*pages, strict=True)
    return {
        "image": {"bytes": photo, "path": None},
        "image_url": f"https://upload.example/a/ab/{name}",
        "original_height": side,
        "original_width": 1000,
        "mime_type": mime_type,
        "wit_features": {
            "language": languages,
            "page_title": titles,
            "page_url": [f"https://{language}.example/{title}" for language, title in pages],
            "context_page_description": [f"About {title}." for title in titles],
            "context_section_description": [None] * len(pages),
            "caption_reference_description": [f"See {name}."] * len(pages),
        },
    }


@pytest.fixture
def wit_base(photos, tmp_path):
    (tmp_path / "wit/data").mkdir(parents=True)
    (tmp_path / "wit/README.md").write_text("WIT")
    rows = [
        wit_row(photos[0], "a.jpg", [("de", "Eule"), ("en", "Owl"), ("en", "Night")]),
        wit_row(photos[1], "b.png", [("en", "Owl")], mime_type="image/png"),
        wit_row(photos[2], "c.jpg", [("fr", "Hibou")]),
        wit_row(photos[2], "d.jpg", [("en", "Dot")], side=100),
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "wit/data/train-00000-of-00330.parquet", row_group_size=3)
    return tmp_path / "wit"


def test_wit(wit_base, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(wit, "_PIECE_ROWS", 2)
    assert ingested(wit_base, tmp_path / "en") == (
        [
            ("Owl", "Owl\nAbout Owl.\nSee a.jpg.\nSee b.png."),
            ("Night", "Night\nAbout Night.\nSee a.jpg."),
            ("Dot", "Dot\nAbout Dot.\nSee d.jpg."),
        ],
        [pack_picture(photos[number]) for number in (0, 1, 0, 2)],
        [("c.jpg", "other_language")],
    )
    (file,) = wit_base.glob("data/*")
    assert ingested(file, tmp_path / "de", settings={"ingest.language": "de"}, text_only=True)[0][0][0] == "Eule"


def test_the_papers_filters_judge_the_original_of_a_thumbnail(wit_base, tmp_path):
    _, jpegs, log = ingested(wit_base, tmp_path / "corpus", recipe="paper", settings={"ingest.min_words": 1})
    assert len(jpegs) == 2
    assert {("b.png", "image_not_jpeg"), ("d.jpg", "image_too_small")} < set(log)


@pytest.mark.parametrize("name", ["wit_v1.train.tsv", "wit_v1.train.tsv.gz"])
def test_wits_tsv_points_to_img2dataset(name, tmp_path):
    table = (
        b"language\tpage_url\timage_url\tpage_title\nen\thttps://en.example/Owl\thttps://upload.example/a.jpg\tOwl\n"
    )
    (tmp_path / name).write_bytes(gzip.compress(table) if name.endswith(".gz") else table)
    with pytest.raises(InputError, match="img2dataset"):
        items(tmp_path / name)
