"""Which network and which loss learn most in the same time?

    python benchmarks/equal_time.py TRAIN.csv TEST.csv VOC --work DIR [--steps 600] [--out FILE]

Each entrant is the recipe `small` with a change. The time is what the CaffeNet takes for --steps. Every network's pace
is timed, and it trains for the steps that fit, so that its schedule ends with them. All are scored by recall on TEST
and by an SVM on VOC's pool5. The two with the highest sum of those, and the recipe itself, run two more seeds.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import race
import torch
from records import add_to_record

import ttn_fast
from ttn_fast.config.recipes import SMALL
from ttn_fast.utils.devices import choose_precision, describe_device

_SMALL_TIMM = {"model.pretrained": False, "model.image_size": 112, "model.crop_size": 96}
ENTRANTS: dict[str, dict[str, Any]] = {
    "CaffeNet, sigmoid": {"train.loss": "sigmoid"},
    "CaffeNet, kl": {"train.loss": "kl"},
    "CaffeNet, joint": {"train.loss": "joint"},
    "test_resnet": _SMALL_TIMM | {"model.backbone": "test_resnet"},
    "test_vit": _SMALL_TIMM | {"model.backbone": "test_vit"},
    "lcnet_050": _SMALL_TIMM | {"model.backbone": "lcnet_050"},
}
_RECIPES_OWN = "CaffeNet, sigmoid"
_TIMED = {"train.steps": 45, "train.log_every": 5}  # the pace is the median of the lines, so it leaves the start out


@dataclass(frozen=True)
class Contest:
    test: Path
    voc: Path
    work: Path
    caffenet_steps: int

    def pace(self, entrant: str) -> float:
        """Images a second. A network's losses cost the same, so it is timed once."""
        if not (file := self.work / f"{entrant.partition(',')[0]}.json").exists():
            with TemporaryDirectory() as out:
                timed = race.apart(ttn_fast.train_model, self.work / "targets", out, **self._options(entrant, _TIMED))()
            file.write_text(json.dumps(timed["images_per_second"]))
        return json.loads(file.read_text())

    def steps(self, entrant: str) -> int:
        share = 1 if entrant.startswith("CaffeNet") else self.pace(entrant) / self.pace(_RECIPES_OWN)
        return round(share * self.caffenet_steps)

    def scores(self, entrant: str, seed: int) -> dict[str, float]:
        model, options = self.work / f"{entrant}-{seed}", self._options(entrant, {"train.steps": self.steps(entrant)})
        ttn_fast.train_model(self.work / "targets", model, seed=seed, **options)

        def recall(layer: str) -> float:
            return ttn_fast.evaluate_pairs(model, self.test, layer=layer, device="cpu")["text_to_image"]["recall_at_10"]

        voc = ttn_fast.evaluate_voc_svm(model, self.voc, layers="pool5", cache=self.work / "cache", device="cpu")
        figures = {"joint": recall("joint"), "topics": recall("prob"), "map": voc["map"]["pool5"]}
        return {name: round(figure, 1) for name, figure in figures.items()}

    def _options(self, entrant: str, settings: dict[str, Any]) -> dict[str, Any]:
        return {"recipe": "small", "settings": ENTRANTS[entrant] | settings, "device": "cpu"}


def merit(scores: dict[str, float]) -> float:
    return scores["joint"] + scores["map"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test", "voc"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--work", type=Path, required=True, help="keeps the runs, so the same command resumes")
    parser.add_argument("--out", type=Path, help="add the result to this record")
    given = parser.parse_args()

    ttn_fast.ingest(given.train, given.work / "corpus")
    ttn_fast.fit_topics(given.work / "corpus", given.work / "targets", recipe="small")
    contest, cpu = Contest(given.test, given.voc, given.work, given.steps), torch.device("cpu")
    results: dict[str, Any] = {
        name: {"settings": settings, "images_per_second": round(contest.pace(name), 1), "steps": contest.steps(name)}
        for name, settings in ENTRANTS.items()
    }
    for name, result in results.items():
        result["seeds"] = [contest.scores(name, seed=0)]
    for name in {_RECIPES_OWN, *sorted(results, key=lambda name: -merit(results[name]["seeds"][0]))[:2]}:
        results[name]["seeds"] += [contest.scores(name, seed) for seed in (1, 2)]
    machine = {"hardware": describe_device(cpu), "precision": choose_precision("auto", cpu)[0]}
    seconds = round(given.steps * SMALL.train.batch_size / contest.pace(_RECIPES_OWN))
    add_to_record(given.out, f"{given.steps} steps", machine | {"seconds": seconds, "entrants": results})


if __name__ == "__main__":
    main()
