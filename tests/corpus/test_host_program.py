"""A program that uses ttn-fast as a library keeps its own limits and warnings, on every thread."""

import csv
import io
import logging
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pytest
import torch
from PIL import Image, PngImagePlugin
from tiny import TINY, items, picture, vast_png

import ttn_fast
from ttn_fast.sources import excel, pictures
from ttn_fast.train import run
from ttn_fast.utils import devices

SCRIPT = """
import csv, sys, warnings
from PIL import Image, PngImagePlugin

def state():
    of_pillow = [each for each in warnings.filters if each[2].__module__.startswith("PIL")]
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, csv.field_size_limit(), of_pillow

before = state()
import ttn_fast
assert ttn_fast.ingest(*sys.argv[1:])["images"] == 1
assert state() == before, state()
"""


def wordy_png():
    (info := PngImagePlugin.PngInfo()).add_text("comment", "x" * 5_000_000, zip=True)
    Image.new("RGB", (9, 9)).save(file := io.BytesIO(), "PNG", pnginfo=info)
    return file.getvalue()


def test_importing_and_ingesting_change_no_setting(tmp_path):
    (tmp_path / "a.png").write_bytes(wordy_png())
    (tmp_path / "t.csv").write_text("image,text\na.png," + "word " * 100_000)
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "t.csv", tmp_path / "corpus"], check=True)


def test_the_hosts_limits_hold_while_we_read(tmp_path, monkeypatch):
    def host():
        with pytest.raises(Image.DecompressionBombError):
            Image.open(vast_png(tmp_path / "vast.png", 14_000))
        with pytest.raises(ValueError, match="too large"):
            Image.open(io.BytesIO(wordy_png()))

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(pictures, "_check", lambda *_: pool.submit(host).result())
        pictures.pack_picture(wordy_png())
    host()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "bmp", "tif"])
def test_our_reads_keep_our_limits(suffix, tmp_path, monkeypatch):
    path = picture(tmp_path / f"a.{suffix}", size=(20, 20))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert pictures.pack_picture(path) and pictures.is_icon(path)


def test_a_table_is_read_whatever_the_hosts_limit_on_cells(tmp_path):
    (tmp_path / "t.csv").write_text("image,text\na.png,A boat in the harbour")
    before = csv.field_size_limit(10)
    try:
        assert (items(tmp_path / "t.csv")[0].text, csv.field_size_limit()) == ("A boat in the harbour", 10)
    finally:
        csv.field_size_limit(before)


def test_a_filter_that_the_host_adds_while_a_workbook_is_read_stays(tmp_path, monkeypatch):
    (book := openpyxl.Workbook()).active.append(["image", "text"])
    book.save(tmp_path / "t.xlsx")
    monkeypatch.setattr(excel, "_check_expansion", lambda _: warnings.filterwarnings("error", "the host's"))
    items(tmp_path / "t.xlsx")
    with pytest.raises(UserWarning):
        warnings.warn("the host's", stacklevel=1)


def test_a_run_leaves_torchs_and_the_loggers_settings(source, tmp_path, monkeypatch):
    def tune_as_for_a_gpu(*_, **__):
        torch.backends.cudnn.benchmark = True

    monkeypatch.setattr(run, "tune_process", tune_as_for_a_gpu)
    monkeypatch.setattr(devices, "tune_process", tune_as_for_a_gpu)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(logging.getLogger("gensim"), "level", logging.WARNING)
    ttn_fast.run(source, tmp_path, settings=TINY)
    assert (torch.backends.cudnn.benchmark, logging.getLogger("gensim").level) == (False, logging.WARNING)
