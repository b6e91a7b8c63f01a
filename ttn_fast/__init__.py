"""High-throughput TextTopicNet. The names in `__all__` are the public API; each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ttn_fast.api import batches as batches
    from ttn_fast.api import fit_topics as fit_topics
    from ttn_fast.api import ingest as ingest
    from ttn_fast.api import run as run
    from ttn_fast.api import train_model as train_model
    from ttn_fast.apps.demo import demo as demo
    from ttn_fast.apps.doctor import doctor as doctor
    from ttn_fast.apps.profile import profile_training as profile_training
    from ttn_fast.apps.report import write_report as write_report
    from ttn_fast.apps.serve import serve_index as serve_index
    from ttn_fast.errors import InputError as InputError
    from ttn_fast.errors import TrainingError as TrainingError
    from ttn_fast.evaluate.classification import evaluate_folder as evaluate_folder
    from ttn_fast.evaluate.classification import evaluate_stl10 as evaluate_stl10
    from ttn_fast.evaluate.classification import evaluate_sun397 as evaluate_sun397
    from ttn_fast.evaluate.classification import evaluate_voc_svm as evaluate_voc_svm
    from ttn_fast.evaluate.detection.task import evaluate_voc_detect as evaluate_voc_detect
    from ttn_fast.evaluate.finetune import evaluate_stl10_finetune as evaluate_stl10_finetune
    from ttn_fast.evaluate.finetune import evaluate_voc_finetune as evaluate_voc_finetune
    from ttn_fast.evaluate.retrieval import evaluate_pairs as evaluate_pairs
    from ttn_fast.evaluate.retrieval import evaluate_wikipedia as evaluate_wikipedia
    from ttn_fast.index.build import build_index as build_index
    from ttn_fast.index.model import annotate as annotate
    from ttn_fast.index.model import load as load
    from ttn_fast.index.searcher import Searcher as Searcher
    from ttn_fast.index.searcher import search as search
    from ttn_fast.kernels.kl_topk import KLIndex as KLIndex
    from ttn_fast.kernels.kl_topk import kl_topk as kl_topk
    from ttn_fast.kernels.sigmoid_cross_entropy import sigmoid_cross_entropy as sigmoid_cross_entropy
    from ttn_fast.models.export import export_model as export_model
    from ttn_fast.models.importing import import_model as import_model
    from ttn_fast.utils.parallel import set_threads as set_threads

_MODULES = {
    "InputError": "errors",
    "KLIndex": "kernels.kl_topk",
    "Searcher": "index.searcher",
    "TrainingError": "errors",
    "annotate": "index.model",
    "batches": "api",
    "build_index": "index.build",
    "demo": "apps.demo",
    "doctor": "apps.doctor",
    "evaluate_folder": "evaluate.classification",
    "evaluate_pairs": "evaluate.retrieval",
    "evaluate_stl10": "evaluate.classification",
    "evaluate_stl10_finetune": "evaluate.finetune",
    "evaluate_sun397": "evaluate.classification",
    "evaluate_voc_detect": "evaluate.detection.task",
    "evaluate_voc_finetune": "evaluate.finetune",
    "evaluate_voc_svm": "evaluate.classification",
    "evaluate_wikipedia": "evaluate.retrieval",
    "export_model": "models.export",
    "fit_topics": "api",
    "import_model": "models.importing",
    "ingest": "api",
    "kl_topk": "kernels.kl_topk",
    "load": "index.model",
    "profile_training": "apps.profile",
    "run": "api",
    "search": "index.searcher",
    "serve_index": "apps.serve",
    "set_threads": "utils.parallel",
    "sigmoid_cross_entropy": "kernels.sigmoid_cross_entropy",
    "train_model": "api",
    "write_report": "apps.report",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ttn_fast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ttn_fast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
