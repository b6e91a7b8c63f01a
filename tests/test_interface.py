"""What users' scripts rely on. interface.txt has a line for each promise: a release may add lines, and removes none."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import caffe_files
import click
import layouts
import numpy as np
import pytest
import uvicorn
from browsing import serving
from drawn_voc import draw_voc
from format1.readings import unpacked
from tiny import TINY, TINY_FLAGS, read_jsonl

import ttn_fast
from scripts import settings_reference
from ttn_fast import cli
from ttn_fast.apps import demo
from ttn_fast.apps.profile import layers, sweep
from ttn_fast.apps.serve.answers import Answers
from ttn_fast.apps.serve.app import new_app
from ttn_fast.config.recipes import RECIPES
from ttn_fast.data.loaders import Batch
from ttn_fast.index.format import OpenIndex
from ttn_fast.index.model import Model
from ttn_fast.models.network import Network
from ttn_fast.sources import FILE_READERS, FOLDER_READERS

PROMISES = Path(__file__).with_name("interface.txt").read_text(encoding="utf-8").splitlines()

# Objects whose keys come from the data, the settings or the machine.
TABLES = {"c", "checks", "dropped", "layers", "missing", "per_class", "runs", "settings", "versions"}
TABLES |= {"passed_over", "skipped_by_reason"}
TRAINING = shlex.join(TINY_FLAGS)
TUNING = "--set train.steps=1 --set train.batch_size=2 --cache cache"
COMMANDS = {
    "demo": "--out demo",
    "run": f"{{source}} --out run {TRAINING}",
    "ingest": "{source} --out new-corpus",
    "topics": "corpus --out new-targets --set topics.count=3",
    "targets": "corpus vectors.npy --out given-targets",
    "train": f"lda/targets --out new-model {TRAINING}",
    "embed": "lda/model query.png --out new-index",
    "search": "lda/index --text boat",
    "serve": "lda/index --port 0",
    "duplicates": "lda/index",
    "annotate": "lda/model query.png",
    "eval pairs": "lda/model {source}",
    "eval wikipedia": "lda/model wikipedia --cache cache",
    "eval voc-svm": "lda/model voc --layer fc7 --cache cache",
    "eval sun397": "lda/model sun397 --layer fc7 --cache cache",
    "eval stl10": "lda/model stl10 --layer fc7 --cache cache",
    "eval folder": "lda/model folder --layer fc7 --cache cache",
    "eval voc-finetune": f"lda/model voc {TUNING}",
    "eval stl10-finetune": f"lda/model stl10 --folds 1 {TUNING}",
    "eval voc-detect": f"lda/model boxes --proposals boxes/proposals --set detect.short_side=96 {TUNING}",
    "report": "lda/index --out report.html",
    "profile": f"lda/targets --out profile --seconds 0.1 --set feed.loader=resident {TRAINING}",
    "export": "lda/model --format torch --out new-export",
    "import": "tiny.caffemodel --out new-import",
    "doctor": "",
}
REQUESTS = ["/api/index", "/api/sample?k=1", "/api/search?text=boat&k=1&find=articles"]
REQUESTS += ["/api/search?row=0&of=images&k=1&find=images&layer=prob", "/api/search?k=0"]


def assert_pinned(subject, lines):
    found = {f"{subject}: {line}" for line in lines}
    pinned = {line for line in PROMISES if line.startswith(f"{subject}: ")}
    changes = [f"- {line}" for line in sorted(pinned - found)] + [f"+ {line}" for line in sorted(found - pinned)]
    assert found
    assert not changes, "\n".join(["A - breaks a promise. A + is a new one: add it to interface.txt.", *changes])


def keys(value, above=""):
    """Each key's path, as jq spells it."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{above}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{above}[]" if above.rpartition(".")[2] in TABLES else f"{above}.{key}"
            if not path.endswith("[]"):
                yield path
            yield from keys(item, path)


def signature(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return name + re.sub("<function.*>", "...", str(inspect.Signature([p for p in parameters if p.name != "self"])))


def members(kind):
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            yield signature(f"{kind.__name__}.{name}", member) if callable(member) else f"{kind.__name__}.{name}"


def commands(group, above=""):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield above + name, command


def usage(parameter):
    about = parameter.to_info_dict()
    if isinstance(parameter, click.Argument):
        return parameter.name.upper() + "..." * (about["nargs"] < 0)
    value = "" if about["is_flag"] else f" {'|'.join(about['type'].get('choices', [about['type']['name']]))}"
    notes = ["required"] * about["required"] + ["repeatable"] * about["multiple"]
    notes += [f"default {about['default']}"] * (about["default"] is not None and not about["is_flag"])
    return ", ".join([" ".join(about["opts"]) + value, *notes])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = unpacked(tmp_path_factory.mktemp("interface"))
    for name in ("wikipedia", "voc", "sun397", "stl10", "folder"):
        getattr(layouts, name)(folder / name)
    draw_voc(folder / "boxes")
    np.save(folder / "vectors.npy", np.load(folder / "lda/targets/targets.npy"))
    (folder / "tiny.caffemodel").write_bytes(caffe_files.caffemodel(caffe_files.caffenet((4, 4, 4, 4, 4), hidden=8)))
    return folder


def test_python():
    lines = [*members(Model), *members(Batch)]
    lines += [f"Batch.{field.name}" for field in dataclasses.fields(Batch) if field.repr]
    lines += [signature(f"Model.network.{name}", getattr(Network, name)) for name in ("forward", "features")]
    for name in ttn_fast.__all__:
        value = getattr(ttn_fast, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            lines.append(f"{name}, a {value.__base__.__name__}")
        else:
            lines += [signature(name, value), *(members(value) if inspect.isclass(value) else ())]
    assert_pinned("python", lines)


def test_flags():
    lines = []
    for name, command in commands(cli.ttn):
        arguments = [usage(each) for each in command.params if isinstance(each, click.Argument)]
        lines.append(" ".join([name, *arguments]))
        lines += [f"{name} {usage(each)}" for each in command.params if isinstance(each, click.Option)]
    assert_pinned("ttn", lines)


def test_names_that_flags_take():
    assert_pinned("--set", settings_reference.rows())
    assert_pinned("--recipe", RECIPES)
    assert_pinned("--format", FILE_READERS | FOLDER_READERS)


@pytest.mark.parametrize("command", dict(commands(cli.ttn)))
def test_json(command, root, source, ttn, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setattr(demo, "_ARTICLES", 36)
    monkeypatch.setattr(demo, "_SETTINGS", TINY)
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_, **__: None)
    monkeypatch.setattr(sweep, "_LOADERS", ("resident",))
    monkeypatch.setattr(layers, "matrix_product_flops", lambda *_: 1e11)
    arguments = (word.format(source=source) for word in shlex.split(f"{command} {COMMANDS[command]} --json"))
    result = ttn(*arguments).json
    if command in ("demo", "run", "profile"):  # below lie other commands' results, or what suits the machine
        result = dict.fromkeys(result)
    assert_pinned(f"{command} --json", keys(result))


def test_the_training_log(work):
    assert_pinned("metrics.jsonl", keys(read_jsonl(work / "model/metrics.jsonl")[-1]))


def test_routes(root):
    routes = new_app(Answers(OpenIndex(root / "lda/index"), "cpu"), [])._app.routes
    lines = (f"{method} {route.path}" for route in routes for method in route.methods - {"HEAD"})
    assert_pinned("route", (line for line in lines if not line.endswith((".css", ".js", ".svg"))))  # the page's own
    with serving(root / "lda/index") as client:
        for request in REQUESTS:
            assert_pinned(f"GET {request}", keys(client.get(request).json()))
        request = "/api/search?k=1&find=images&layer=prob"
        assert_pinned(f"POST {request}", keys(client.post(request, content=(root / "query.png").read_bytes()).json()))
