"""A source that lists its pictures may lack only a few of them. A site may lack any number."""

import json
import shutil

import pytest
from tiny import TINY_FLAGS, lay_out, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.corpus import chunks


def table(folder, good, bad, name="t.jsonl", wrong="wrong/{}.jpg"):
    images = [picture(folder / f"{number}.jpg", number).name for number in range(good)]
    images += [wrong.format(number) for number in range(bad)]
    return write_jsonl(folder / name, [{"text": f"text {n}", "image": image} for n, image in enumerate(images)])


def test_wrong_paths_stop_the_run_and_one_is_shown(ttn, tmp_path):
    arguments = "ingest", table(tmp_path, 3, 27), "--out", tmp_path / "corpus"
    status, _, err = ttn(*arguments)
    assert (status, (tmp_path / "corpus").exists()) == (2, False)
    assert "27 of 30 images" in err and str(tmp_path / "wrong/0.jpg") in err and "--images" in err
    assert ttn(*arguments, "--set", "ingest.max_damaged=1", "--json").json["images"] == 3


def test_the_path_shown_is_in_the_folder_that_was_named(tmp_path):
    source = table(tmp_path / "photos", 3, 27).rename(tmp_path / "t.jsonl")
    with pytest.raises(ttn_fast.InputError, match=r"photos/wrong/0\.jpg"):
        ttn_fast.ingest(source, tmp_path / "corpus", images=tmp_path / "photos")


@pytest.mark.parametrize(
    ("wrong", "told"),
    [("https://example.org/{}.jpg", "img2dataset"), ("D:\\trip\\{}.jpg", "Windows"), ("{}.heic", "none of JPEG")],
)
def test_every_other_way_to_lose_a_picture(wrong, told, tmp_path):
    lay_out(tmp_path, {f"{number}.heic": "ftypheic" for number in range(27)})
    with pytest.raises(ttn_fast.InputError, match=f"27 of 30 images.*{told}"):
        ttn_fast.ingest(table(tmp_path, 3, 27, wrong=wrong), tmp_path / "corpus")


def test_a_long_run_stops_early(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_FAIR_SAMPLE", 100)
    with pytest.raises(ttn_fast.InputError, match="125 of 128 images"):
        ttn_fast.ingest(table(tmp_path, 3, 300), tmp_path / "corpus")


def test_a_good_table_does_not_hide_a_bad_one(tmp_path):
    tables = table(tmp_path, 120, 0), table(tmp_path, 0, 12, "bad.jsonl")
    with pytest.raises(ttn_fast.InputError, match=r"12 of 12 images.*bad\.jsonl"):
        ttn_fast.ingest(tables, tmp_path / "corpus")


def test_small_tables_add_up(tmp_path):
    tables = [table(tmp_path, 1, 6, name) for name in ("a.jsonl", "b.jsonl")]
    with pytest.raises(ttn_fast.InputError, match="12 of 14 images"):
        ttn_fast.ingest(tables, tmp_path / "corpus")


def test_coco_and_pairs_list_their_pictures_too(tmp_path):
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(12)]
    coco = json.dumps({"images": images, "annotations": [{"image_id": n, "caption": "An owl"} for n in range(12)]})
    pairs = {f"{number}.{suffix}": "An owl" for number in range(11) for suffix in ("heic", "txt")}
    for name, files in {
        "coco": {"annotations/captions_val.json": coco, "val/0.jpg": None},
        "pairs": pairs | {"a.jpg": None, "a.txt": "An owl"},
    }.items():
        with pytest.raises(ttn_fast.InputError, match="11 of 12 images"):
            ttn_fast.ingest(lay_out(tmp_path / name, files), tmp_path / "corpus")


def test_a_site_may_lack_most_of_its_pictures(tmp_path):
    pages = {f"{n}.html": f'<img src="gone{n}.jpg"><img src="{n}.svg">Page {n}' for n in range(20)}
    files = pages | {f"{n}.svg": "<svg/>" for n in range(20)} | {"a.html": '<img src="a.jpg">An owl', "a.jpg": None}
    assert ttn_fast.ingest(lay_out(tmp_path / "site", files), tmp_path / "corpus")["images"] == 1


def test_filters_are_no_loss(tmp_path):
    source = table(tmp_path, 20, 0)
    picture(tmp_path / "0.jpg", size=(99, 99))
    assert ttn_fast.ingest(source, tmp_path / "corpus", settings={"ingest.min_side": 99})["images"] == 1


def test_a_run_ends_by_repeating_what_was_dropped(ttn, source, tmp_path):
    own = shutil.copytree(source.parent, tmp_path / "source") / source.name
    write_jsonl(own, [*read_jsonl(own), {"text": "A boat", "image": "gone.jpg"}])
    status, out, _ = ttn("run", own, "--out", tmp_path / "out", *TINY_FLAGS)
    assert status == 0
    assert "1 missing_image" in "".join(out.splitlines()[-3:])
