"""A changed bit in the middle of a large file of a CORPUS is noticed as it is first read."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash
from format1.readings import unpacked

from ttn_fast import InputError
from ttn_fast.corpus import store
from ttn_fast.corpus.store import Corpus
from ttn_fast.storage import artefact
from ttn_fast.storage.artefact import Artefact

READS = {
    "jpeg": lambda corpus, images: list(map(corpus.jpeg, images)),
    "jpegs": lambda corpus, images: corpus.jpegs(np.array(images)),
}


@pytest.fixture(autouse=True)
def large_files(monkeypatch):
    monkeypatch.setattr(artefact, "SMALL_FILE", 0)


@pytest.fixture
def folder(work, tmp_path):
    return shutil.copytree(work / "corpus", tmp_path / "corpus")


def opened(folder, check="quick"):
    return Corpus(Artefact.open(folder, "corpus", check))


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


def test_the_hashes_are_the_start_of_each_images_xxh3(folder):
    corpus = opened(folder)
    expected = [int(xxhash.xxh3_128(corpus.jpeg(image)).hexdigest()[:16], 16) for image in range(60)]
    assert (corpus.hashes.dtype, corpus.hashes.tolist()) == (np.uint64, expected)


@pytest.mark.parametrize("read", READS)
def test_only_the_damaged_image_is_refused_and_every_time(read, folder):
    flip(folder / "images-00000.bin", opened(folder).offsets[30]["start"] + 900)
    corpus = opened(folder)
    READS[read](corpus, [29, 31])
    for _ in range(2):
        with pytest.raises(InputError, match=r"image 30.*images-00000\.bin is damaged"):
            READS[read](corpus, [29, 30])


def test_threads_check_each_image_once(folder, monkeypatch):
    hashed, jpeg_hash, corpus = [], store.jpeg_hash, opened(folder)
    monkeypatch.setattr(store, "jpeg_hash", lambda jpeg: hashed.append(len(jpeg)) or jpeg_hash(jpeg))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(corpus.jpegs, np.split(np.arange(60), 12)))
    corpus.jpegs(np.arange(60)), corpus.first(9).jpegs(np.arange(9)), corpus.jpeg(0)
    assert sorted(hashed) == sorted(corpus.offsets["length"])


@pytest.mark.parametrize("byte", [8, 15, 16, 23, 24, 29, 31], ids="byte {}".format)
@pytest.mark.parametrize("read", READS)
def test_a_changed_place(byte, read, folder):
    flip(folder / "offsets.npy", -32 * 30 + byte)
    with pytest.raises(InputError, match=r"offsets\.npy is damaged"):
        READS[read](opened(folder, "size"), [30])


def test_a_changed_article_number_or_hash(folder):
    flip(folder / "hashes.npy", -8 * 30)
    with pytest.raises(InputError, match=r"hashes\.npy is damaged"):
        opened(folder, "size").jpeg(30)
    flip(folder / "offsets.npy", -32 * 30)
    with pytest.raises(InputError, match=r"offsets\.npy is damaged"):
        opened(folder, "size").article_of_image.tolist()


@pytest.mark.parametrize("read", READS)
def test_format_1_is_checked_a_shard_at_a_time(read, tmp_path):
    folder = unpacked(tmp_path) / "corpus"
    flip(shard := folder / "images-00001.bin", shard.stat().st_size // 2)
    corpus = opened(folder)
    READS[read](corpus, np.flatnonzero(corpus.offsets["shard"] == 0).tolist())
    with pytest.raises(InputError, match=r"images-00001\.bin is damaged"):
        READS[read](corpus, list(range(len(corpus))))


def test_one_thumbnail_of_format_1_costs_no_pass_over_its_shard(tmp_path, monkeypatch):
    corpus = opened(unpacked(tmp_path) / "corpus")
    monkeypatch.setattr(Artefact, "checked_file", None)
    assert corpus.peek(3).startswith(b"\xff\xd8")


def test_format_1_is_hashed_in_runs_and_with_progress(tmp_path, monkeypatch, capsys):
    corpus, images = opened(unpacked(tmp_path) / "corpus"), np.arange(12)[::-1]
    expected, reads, jpegs = [store.jpeg_hash(corpus.jpeg(image)) for image in images], [], corpus.jpegs
    monkeypatch.setattr(corpus, "jpegs", lambda run: reads.append(len(run)) or jpegs(run))
    monkeypatch.setattr(store, "_IMAGES_A_READ", 5)
    monkeypatch.setattr("ttn_fast.utils.log._SECONDS_BETWEEN_LINES", -1)
    assert corpus.hashes_of(images).tolist() == expected
    assert sorted(reads) == [2, 5, 5]
    assert "hashing pictures: 10/12" in capsys.readouterr().err


def test_embedding_stops(ttn, work, folder, tmp_path):
    flip(folder / "images-00000.bin", opened(folder).offsets[30]["start"] + 40)  # in a quantisation table
    status, _, err = ttn("embed", work / "model", folder, "--out", tmp_path / "index")
    assert status == 2 and "images-00000.bin is damaged" in err
