"""Pack what scripts/gpu_check.py needs on a bare machine with no network, into under 40 MB.

    python scripts/gpu_pack.py CORPUS --out gpu-kit

That machine has Python, torch, torchvision, CuPy, Numba, NumPy, SciPy, Pillow and PyArrow. The kit has the wheels of
all else that training, embedding and profiling import, and as much of CORPUS as fits beside them, with its targets.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ttn_fast
from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.artefact import Artefact
from ttn_fast.text.words import lemma, split_forms, stop_words

MOST_BYTES = 40_000_000
# Not their whole trees: TensorBoard's server and gRPC, 13 MB, are never imported.
WHEELS = [
    *("click", "filelock", "lazy-loader", "packaging", "psutil", "safetensors", "simplejpeg", "xxhash"),
    *("joblib", "cloudpickle"),
    "timm",
    *("rich", "markdown-it-py", "mdurl", "pygments"),
    *("tensorboard", "absl-py", "protobuf"),
    *("matplotlib", "contourpy", "cycler", "fonttools", "kiwisolver", "pyparsing", "python-dateutil", "six"),
]
_GLIBC_VERSIONS = ("2_28", "2_27", "2_26", "2_24", "2_17", "2_12", "2_5")  # pip matches each exactly
_SHARE_FOR_PICTURES = 0.8  # of the room that is left; the rest is for texts and topics


def download_wheels(folder: Path, python: str, machine: str) -> None:
    platforms = [f"--platform=manylinux_{version}_{machine}" for version in _GLIBC_VERSIONS]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    command = [sys.executable, "-m", "pip", "download", *options, *platforms, f"--platform=manylinux2014_{machine}"]
    subprocess.run([*command, *WHEELS], check=True)


def prepare_sample(corpus: Corpus, room: int, kit: Path) -> int:
    """Ingest as many of its pictures as fit, drawn from all over it, and fit their topics. Returns their number."""
    shuffled = np.random.default_rng(0).permutation(len(corpus))
    images = np.sort(shuffled[np.cumsum(corpus.offsets["length"][shuffled]) < room * _SHARE_FOR_PICTURES])
    names, ignored = dict[int, list[str]](), stop_words("en")
    with TemporaryDirectory() as folder, (table := Path(folder, "sample.jsonl")).open("w") as rows:
        for image in images.tolist():
            Path(folder, name := f"{image}.jpg").write_bytes(corpus.jpeg(image))
            names.setdefault(int(corpus.article_of_image[image]), []).append(name)
        for article, text in enumerate(corpus.texts()):
            if article in names:
                # That machine has no lemmatiser for the joint head's words, so the texts come as lemmas.
                words = " ".join(filter(None, (lemma(form, "en", ignored) for form in split_forms(text[:2000]))))
                print(json.dumps({"id": article, "text": words, "images": names[article]}), file=rows, flush=True)
        ttn_fast.ingest(table, kit / "corpus")
    ttn_fast.fit_topics(kit / "corpus", kit / "targets", settings={"topics.max_words": 4000, "topics.language": "none"})
    return len(images)


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="the `out/corpus` of a run on photographs")
    parser.add_argument("--out", type=Path, default=Path("gpu-kit"))
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--machine", default="x86_64", help="that machine's processor: x86_64 or aarch64")
    given = parser.parse_args()
    if given.out.exists():
        parser.error(f"{given.out} is there already. Remove it, or give another --out.")
    try:
        corpus = Corpus(Artefact.open(given.corpus, "corpus")).require_images()
        given.out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=given.out.parent) as folder:
            download_wheels((kit := Path(folder, "kit")) / "wheels", given.python, given.machine)
            images = prepare_sample(corpus, MOST_BYTES - size(kit), kit)
            if size(kit) >= MOST_BYTES:
                parser.error(f"The kit takes {size(kit):,} bytes, which is over {MOST_BYTES:,}.")
            kit.rename(given.out)
    except (ttn_fast.InputError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    print(f"{given.out}: {size(given.out) / 1e6:.1f} MB, with {len(WHEELS)} wheels and {images:,} pictures.")


if __name__ == "__main__":
    main()
