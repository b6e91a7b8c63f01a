"""Does a text find the right seconds of a video that is made of photographs?

    python benchmarks/video_search.py MODEL CAPTIONS.csv [--out benchmarks/results/video_search.json]

The table has `image` and `caption`, with five captions to an image, and MODEL has not seen it. A photograph shows a
subject if three of its captions name it and none names another. Each video has the next photograph of each subject, in
a random order. A query is right if its nearest frame lies in the seconds of its subject.
"""

import argparse
import csv
import json
import random
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import ttn_fast
from ttn_fast.storage.artefact import Artefact

SUBJECTS = ["dog", "snow", "beach", "bike", "pool"]
SECONDS, SIZE, MOST_VIDEOS = 3, (640, 480), 10


def photographs_by_subject(table: Path) -> dict[str, list[Path]]:
    captions, found = defaultdict(list), defaultdict(list)
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            captions[row["image"]].append(row["caption"].lower())
    for image, texts in captions.items():
        named = {subject: sum(bool(re.search(rf"\b{subject}", text)) for text in texts) for subject in SUBJECTS}
        if sum(named.values()) == named[subject := max(named, key=named.get)] >= 3:
            found[subject].append(table.parent / image)
    return found


def write_video(path: Path, photographs: list[Path]) -> None:
    frames = b"".join(Image.open(file).convert("RGB").resize(SIZE).tobytes() for file in photographs)
    source = f"-f rawvideo -pix_fmt rgb24 -s {SIZE[0]}x{SIZE[1]} -framerate 1/{SECONDS} -i -"
    command = f"ffmpeg -loglevel error {source} -vf fps=10 -c:v libx264 -preset veryfast -pix_fmt yuv420p"
    subprocess.run([*command.split(), path], input=frames, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, help="add the result to this record, under the model's recipe")
    arguments = parser.parse_args()

    photographs, right = photographs_by_subject(arguments.table), dict.fromkeys(SUBJECTS, 0)
    videos = min(MOST_VIDEOS, *(len(photographs[subject]) for subject in SUBJECTS))
    for number in range(videos):
        order = random.Random(number).sample(SUBJECTS, len(SUBJECTS))
        with TemporaryDirectory() as work:
            write_video(video := Path(work, "video.mp4"), [photographs[subject][number] for subject in order])
            ttn_fast.build_index(arguments.model, video, index := Path(work, "index"), batch_size=16)
            for place, subject in enumerate(order):
                (hit,) = ttn_fast.search(index, text=subject, k=1)["results"]
                right[subject] += hit["time"] // SECONDS == place

    queries, trained = videos * len(SUBJECTS), Artefact.open(arguments.model, "model").summary
    result = {"videos": videos, "queries": queries, "right": sum(right.values()), "by_chance": videos}
    result |= {"right_by_subject": right, "training_images": trained["images"], "training_steps": trained["steps"]}
    print(json.dumps(result, indent=1))
    if out := arguments.out:
        record = json.loads(out.read_text()) if out.exists() else {}
        out.write_text(json.dumps(record | {trained["recipe"]: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
