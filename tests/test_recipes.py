import pytest
import torch

from ttn_fast import InputError
from ttn_fast.config import parse_assignment
from ttn_fast.config.recipes import PAPER, resolve, suited_to
from ttn_fast.utils import devices


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("5_000", 5000),
        ("1e-3", 0.001),
        (".5", 0.5),
        ("True", True),
        ("bf16", "bf16"),
        ("'en'", "en"),
        ("'en", "'en"),
        ("", ""),
        ("no", "no"),
        ("[1, 2]", [1, 2]),
    ],
)
def test_values(text, value):
    assert parse_assignment(f"a.b = {text}") == ("a.b", value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("train.steps", 1.5, "a whole number or auto"),
        ("train.steps", 0, "at least 1"),
        ("train.batch_size", True, "a whole number"),
        ("train.learning_rate", float("nan"), "a number"),
        ("train.precision", "int8", "auto or fp32"),
        ("model.channels", [8, 8], "a list of 5"),
        ("model.crop_size", 131, "must not exceed"),
        ("model.crop_size", 112, "such as 115"),
        ("batch_size", 8, "Did you mean train.batch_size"),
    ],
)
def test_bad_settings(name, value, message):
    with pytest.raises(InputError, match=message):
        resolve(None, {name: value})


def test_a_file_lies_between_its_base_and_the_flags(tmp_path):
    (path := tmp_path / "mine.toml").write_bytes(
        '\ufeffbase = "paper"\r\n[train]\r\nsteps = 7\r\nbatch_size = 3\r\n'.encode()
    )
    assert resolve(path, {"train.steps": 9}) == PAPER.changed({"train.steps": 9, "train.batch_size": 3})


@pytest.mark.parametrize(
    ("content", "message"), [("[train", "not TOML"), ('base = "huge"', "no recipe"), ("steps = 5", "train.steps")]
)
def test_bad_files(tmp_path, content, message):
    (path := tmp_path / "mine.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        resolve(path, None)


def test_paper_needs_a_large_corpus_and_a_gpu():
    assert [suited_to(images, gpu)[0] for images in (5000, 4_200_000) for gpu in (False, True)] == ["small"] * 3 + [
        "paper"
    ]


def test_auto_precision_is_fp32_without_bf16_instructions(monkeypatch):
    monkeypatch.setattr(devices, "_cpu_info", lambda: {"flags": "avx2 avx512f avx512bw avx512vl avx512dq"})
    assert devices.choose_precision("auto", torch.device("cpu"))[0] == "fp32"
