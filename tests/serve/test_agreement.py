"""Ingest, embed, a search and the page all see the same picture in a file."""

import io

import numpy as np
from browsing import serving
from PIL import Image
from tiny import picture, write_jsonl

import ttn_fast


def awkward_files(folder):
    plain = [Image.open(picture(folder / "plain.png", seed, (80, 60))).copy() for seed in range(7)]
    turned = Image.Exif()
    turned[0x0112] = 6
    plain[4].putalpha(plain[4].getchannel("R"))
    kinds = {
        "grey": (plain[0].convert("L"), "JPEG", {}),
        "cmyk": (plain[1].convert("CMYK"), "JPEG", {}),
        "palette": (plain[2].quantize(16), "GIF", {}),
        "16 bits": (Image.fromarray(np.asarray(plain[3])[..., 0] * np.uint16(257)), "PNG", {}),
        "transparent": (plain[4], "WEBP", {}),
        "progressive": (plain[5], "JPEG", {"progressive": True}),
        "turned": (plain[6], "JPEG", {"exif": turned}),
    }
    for kind, (image, format, options) in kinds.items():
        image.save(path := folder / f"{kind}, é #1 50%.JPG", format, **options)
        yield path


def test_awkward_pictures_with_awkward_names(work, tmp_path):
    files = list(awkward_files(tmp_path))
    table = write_jsonl(tmp_path / "t.jsonl", [{"text": "boat", "images": [file.name for file in files]}])
    assert ttn_fast.ingest(table, tmp_path / "corpus")["dropped"] == {}
    ttn_fast.build_index(work / "model", [tmp_path / "corpus", *files], tmp_path / "index", layer="fc7", device="cpu")
    with serving(tmp_path / "index") as client:
        for row, file in enumerate(files):
            twins = [row, row + len(files)]
            for answer in (
                ttn_fast.search(tmp_path / "index", image=file, k=2, device="cpu"),
                client.post("api/search?k=2", content=file.read_bytes()).json(),
            ):
                assert [result["row"] in twins for result in answer["results"]] == [True, False], file.name
                assert answer["results"][0]["distance"] < 1e-4, file.name
            ingested, loose = (client.get(f"pictures/{twin}.jpg").content for twin in twins)
            assert ingested == loose
            assert Image.open(io.BytesIO(loose)).size == ((60, 80) if "turned" in file.name else (80, 60))
