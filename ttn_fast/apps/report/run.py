"""What a report is about: a MODEL, and as much as is at hand of what lies around it."""

from pathlib import Path
from typing import Any

from ttn_fast.errors import InputError
from ttn_fast.index.format import OpenIndex
from ttn_fast.storage.artefact import MANIFEST, Artefact, locate
from ttn_fast.text.targets import Targets
from ttn_fast.text.text_model import TextModel, has_text, measure
from ttn_fast.utils.files import existing


class NotApplicable(Exception):
    """Why this run has no such figure. The report prints it in the figure's place."""


class Run:
    """`folder` is what `ttn run` wrote, a MODEL or an INDEX. Where `index` is set, the pictures come from that."""

    def __init__(self, folder: Path) -> None:
        kind = Artefact.read_manifest(folder).kind if locate(existing(folder), MANIFEST).is_file() else None
        self.index = OpenIndex(folder) if kind == "index" else None
        model = folder / "model" if (folder / "model").is_dir() and not kind else folder
        self.model = self.index.model if self.index else Artefact.open(model, "model")
        self.name = folder.resolve().parent.name if folder.resolve().name == kind else folder.resolve().name
        self.text_model = TextModel.of(self.model) if has_text(self.model) else None
        self.by_kl = measure(self.model) == "kl"
        self.pretrained: str | None = self.model.summary.get("pretrained")
        self.targets, self.why_no_corpus = _training_data(self.model)
        if not self.targets and not kind and (folder / "index").is_dir():
            self.index = OpenIndex(folder / "index")

    def require_targets(self) -> Targets:
        if self.targets is None:
            raise NotApplicable(self.why_no_corpus)
        return self.targets

    def facts(self) -> dict[str, float]:
        summary, corpus = self.model.summary, self.targets.corpus.artefact.summary if self.targets else {}
        facts = {
            "articles": corpus.get("articles"),
            "pictures": corpus.get("images"),
            "known words": len(self.text_model.vocabulary.words) if self.text_model else None,
            "steps": summary.get("steps"),
            "held-out loss": summary.get("held_out_loss"),
            "images a second": summary.get("images_per_second"),
            "parameters": summary.get("parameters"),
        }
        return {name: value for name, value in facts.items() if value is not None}

    def settings(self) -> dict[str, Any]:
        earlier = [self.targets.corpus.artefact, self.targets.artefact] if self.targets else []
        settings = {name: value for stage in earlier for name, value in stage.settings.items() if "." in name}
        return settings | self.model.settings


def _training_data(model: Artefact) -> tuple[Targets | None, str]:
    """A MODEL works alone, and is often copied alone."""
    if "targets" not in model.inputs:
        return None, "An imported model comes without its corpus."
    try:
        (targets := Targets(model.input("targets").path)).corpus.require_images()
    except InputError as why:
        return None, str(why)
    return targets, ""
