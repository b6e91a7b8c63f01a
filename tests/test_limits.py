"""docs/limits.md: input far past each limit is refused with its cause, under the caps of `capped.py`."""

import bz2
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dumps import HEAD, dump, page
from PIL import Image
from tiny import vast_png

from ttn_fast import InputError
from ttn_fast.apps.serve.app import LIMITS
from ttn_fast.config import recipes
from ttn_fast.evaluate.detection import scenes
from ttn_fast.index import video
from ttn_fast.sources import base, columns, excel, jsonl, mediawiki_xml, pictures
from ttn_fast.sources.download import host
from ttn_fast.sources.markup import html, markdown, wikitext

HUGE = 2**36  # bytes, as a hole that takes no room on disk


def holding(content, size=None, name=""):
    """Makes the file, or the folder that has it under `name`."""

    def make(path):
        (path / name).parent.mkdir(exist_ok=True)
        made = content() if callable(content) else content
        (path / name).write_bytes(made.encode() if isinstance(made, str) else made)
        if size:
            os.truncate(path / name, size)

    return make


def vast_pair(path):
    vast_png(path / "a.png").with_suffix(".txt").write_text("A picture")


def tar_header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a.txt")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def swelling_parquet(path):
    table = pa.table({"text": pa.repeat("a" * 2**20, 160), "image": ["a.jpg"] * 160})
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)


def workbook(rows):
    def make(path):
        openpyxl.Workbook().save(empty := io.BytesIO())
        with zipfile.ZipFile(empty) as parts, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
            for name in parts.namelist():
                head, sheet, tail = parts.read(name).partition(b"<sheetData>")
                with book.open(name, "w") as part:
                    part.writelines([head, sheet, *(rows if sheet else []), tail])

    return make


def row(text):
    return f'{{"image": "a.jpg", "text": {text}}}'


DROPPED = {
    "pixels": (vast_pair, "over 210,000,000 pixels"),
    "article.jsonl": (holding(lambda: row(json.dumps("a" * (10**7 + 1)))), "over 10,000,000 characters"),
    "caption": (holding("A caption", HUGE, "a.txt"), "over 10,000,000 characters"),
    "page": (holding("<p>", HUGE, "a.html"), "at most 134,217,728 bytes"),
    "tags": (holding(lambda: "<p>" * 3 * 10**6, name="a.html"), "over 2,000,000 tags"),
    "markdown": (holding(lambda: "*a* " * 10**6, name="a.md"), "over 2,000,000 characters"),
    "member.tar": (holding(tar_header(HUGE), 2 * HUGE), "at most 134,217,728 bytes"),
    "header.tar": (holding(tar_header(HUGE, tarfile.XHDTYPE), 2 * HUGE), "header is over"),
    "header.tar.gz": (holding(gzip.compress(tar_header(HUGE, tarfile.GNUTYPE_LONGNAME))), "header is over"),
    "backwards.tar": (holding(tar_header(0) + tar_header(-512), 10_240), "damaged"),
    "deep.jsonl": (holding(row("[" * 600 + "]" * 600)), "nested over 16 deep"),
    "deeper.jsonl": (holding(row("[" * 10**6)), "recursion"),
    "deep sidecar": (holding(row("[" * 600 + "]" * 600), name="a.json"), "nested over 16 deep"),
    "deep html": (holding("<div>" * 10**6, name="a.html"), "nested over 5,000 deep"),
    "deep markdown": (holding(">" * 10**4, name="a.md"), "nested over 100 deep"),
    "deep wikitext.xml": (holding(dump(page("A", "{{a|" * 10**6))), "nested over 100 deep"),
}
REFUSED = {
    "line.csv": (holding("image,text\na.jpg,", HUGE), "line of over 134,217,728"),
    "line.jsonl": (holding('{"text": "', HUGE), "line of over 134,217,728"),
    "record.json": (holding(lambda: '["' + "a" * 2**25), "record of over 16,777,216"),
    "deep.json": (holding("[" * 10**6), "nested over 16 deep"),
    "deep.xml": (holding(HEAD + "<a>" * 10**6), "nested over 16 deep"),
    "entities.xml": (holding('<!DOCTYPE mediawiki [<!ENTITY a "aa">]><mediawiki>&a;'), "DOCTYPE"),
    "swelling.tar.gz": (
        holding(lambda: gzip.compress(tar_header(2**31)) + gzip.compress(bytes(2**20)) * 2**11),
        "expands over 100 times",
    ),
    "swelling.xml.bz2": (
        holding(lambda: bz2.compress(HEAD.encode()) + bz2.compress(b" " * 10**7) * 500),
        "expands over 1,000 times",
    ),
    "swelling.parquet": (swelling_parquet, "expands over 100 times"),
    "swelling.xlsx": (workbook([b" " * 2**20] * 2**8), "expands over 100 times"),
    "rows.xlsx": (workbook([b'<row r="99999999999"/>']), "over 1,048,576 rows"),
    "recipe.toml": (holding("", HUGE), "over 65,536 bytes"),
    "labels.list": (holding("", HUGE), "over 10,000,000 bytes"),
    "endless.upload": (holding(""), "over 64 MB"),
}
PAST = DROPPED | REFUSED


@pytest.fixture(scope="module")
def capped():
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the cap on memory")
    with TemporaryDirectory() as folder:
        for name, (make, _) in PAST.items():
            make(Path(folder, name))
        command = [sys.executable, "-m", "tests.capped", *(Path(folder, name) for name in PAST)]
        return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit_the_refusal_names_it_in_little_time_and_memory(name, capped):
    told = dict(map(json.loads, capped.stdout.splitlines()))
    assert name in told, f"status {capped.returncode}: {capped.stderr}"
    assert PAST[name][1] in told[name]
    assert ("Dropped:" in told[name]) == (name in DROPPED)


def test_a_vast_annotation_is_not_read(tmp_path):
    holding("<annotation>", HUGE)(tmp_path / "a.xml")
    with pytest.raises(InputError, match="over 4,194,304 bytes"):
        scenes.read_objects(tmp_path / "a.xml", [], (1, 1))


def test_a_phone_s_largest_photograph_is_read():
    Image.new("L", (16_320, 12_240), 90).save(jpeg := io.BytesIO(), "JPEG")
    assert pictures.open_picture(jpeg.getvalue()).getpixel((9, 9)) == (90, 90, 90)


def test_markdown_is_whole_up_to_its_limits():
    assert "deepest" in markdown.markdown_to_html(">" * 100 + " deepest")
    assert "<img" in markdown.markdown_to_html(f"<img src='data:image/png;base64,{'A' * 3 * 10**6}'>")


STATED = {
    "a picture": f"{pictures.MAX_PIXELS:,}",
    "a PNG's compressed metadata": f"{pictures.MAX_PNG_TEXT:,}",
    "an article": f"{base.MAX_TEXT:,}",
    "a line or a cell": f"{base.MAX_RECORD:,}",
    "lines above": columns.HEADER_WITHIN - 1,
    "an Excel workbook": f"{excel.MAX_UNPACKED:,} bytes of XML, and {excel.MAX_ROWS:,}",
    "a part of an Excel workbook": base.MAX_EXPANSION,
    "a record of a JSON document": f"{jsonl.MAX_ELEMENT:,}",
    "an HTML page": f"{base.MAX_RECORD:,} bytes and {html.MAX_TAGS:,}",
    "a Markdown page": f"{markdown.MAX_LENGTH:,}",
    "a file in a tar": f"{base.MAX_RECORD:,}",
    "a downloaded picture": f"{host.MAX_BYTES // 10**6} MB",
    "a video": f"{video.MAX_FRAMES:,}",
    "a recipe": f"{recipes.MAX_BYTES:,}",
    "a list of an evaluation set": f"{base.MAX_TEXT:,}",
    "a VOC annotation": f"{scenes.MAX_BYTES:,}",
    "HTML": f"{html.MAX_DEPTH:,}",
    "Markdown": markdown.MAX_DEPTH,
    "wikitext": wikitext.MAX_DEPTH,
    "JSON": base.MAX_DEPTH,
    "a compressed tar": base.MAX_EXPANSION,
    "a column of Parquet": base.MAX_EXPANSION,
    "a compressed dump": f"{mediawiki_xml.MAX_EXPANSION:,}",
    "an upload": f"{LIMITS['upload_bytes'] // 10**6} MB",
    "a text": f"{LIMITS['text_characters']:,}",
    "`k`": LIMITS["k"],
}


def test_the_page_states_the_limits_of_the_code():
    lines = (Path(__file__).parents[1] / "docs/limits.md").read_text("utf-8").splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| ")]
    for what, limit in STATED.items():
        assert any(row[0].startswith(f"| {what}") and f"{row[1]} ".startswith(f"{limit} ") for row in rows), what
