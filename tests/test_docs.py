"""The manual's examples run, and whatever it names exists."""

import re
import shlex
import shutil
import tomllib
import types
from pathlib import Path

import click
import openpyxl
import pytest
import uvicorn
from markdown_it import MarkdownIt
from tiny import TINY, TINY_FLAGS, picture, read_jsonl

import ttn_fast
from scripts import settings_reference
from ttn_fast import cli, sources
from ttn_fast.apps import demo

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page, kind):
    blocks = MarkdownIt("js-default").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in [block, *(block.children or [])] if token.type == kind]


def fenced(page, language):
    return [token.content for token in tokens(page, "fence") if token.info == language]


def spans(page):
    return [token.content for token in tokens(page, "code_inline")]


def commands(script):
    """The arguments of each `ttn` in it, under torchrun and sbatch too."""
    script = re.sub(r'--wrap "(.*)"', r"\1", script.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:\bttn|-m ttn_fast) ([^&\n]+)", script)]


def test_the_readme_runs(ttn, source, tmp_path, monkeypatch):
    """With a tiny network and a tiny demo. CI runs the two `pip` lines."""
    monkeypatch.chdir(tmp_path)
    site, photos = shutil.copytree(source.parent / "images", Path("saved-site")), Path("Photos")
    shutil.copy(shutil.copytree(site, photos) / "sea-000.jpg", "photo.jpg")
    book = openpyxl.Workbook()
    book.active.append(["File name", "Description"])
    for article in read_jsonl(source):
        name = Path(article["image"]).name
        book.active.append([name, article["text"]])
        (site / name).with_suffix(".html").write_text(f'<img src="{name}"><p>{article["text"]}')
    book.save("captions.xlsx")
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: None)
    monkeypatch.setattr(demo, "_ARTICLES", 24)
    monkeypatch.setattr(demo, "_SETTINGS", TINY)

    said = {}
    for name, *arguments in commands("".join(fenced(README, "sh"))):
        finished = ttn(name, *arguments, *{"run": TINY_FLAGS, "serve": ["--port=0"]}.get(name, []))
        assert finished.status == 0, finished.err
        said[name] = finished.out
    exec("".join(fenced(README, "python")), python := {})

    assert "Search 60 images at http://127.0.0.1" in said["serve"]
    assert said["search"].count(".jpg") == 10
    assert python["features"].shape == (60, 32)
    assert python["features"].loc["Photos/sea-000.jpg"].to_numpy() == pytest.approx(
        python["vectors"][0], rel=0.05, abs=1e-3
    )
    assert python["topics"].sum() == pytest.approx(1)


def test_the_python_page_runs(work, tmp_path, monkeypatch):
    """Without the examples whose libraries take seconds to import."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(work, "out")
    picture(tmp_path / "photo.jpg")
    examples = fenced(ROOT / "docs/python.md", "python")
    exec("".join(each for each in examples if not each.startswith(("import timm", "import datasets"))), python := {})
    assert python["found"].tolist() == python["searcher"].nearest(python["queries"], layer="joint")[1].tolist()
    assert ttn_fast.load("own-model").embed_images("photo.jpg").shape == python["images"].shape
    assert python["indices"].tolist() == [[0]]
    assert python["loss"].isfinite()


def test_the_python_page_names_the_whole_api():
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in ttn_fast.__all__ if not re.search(rf"[`.]{name}\b", page)] == []


def test_the_python_page_gives_the_keys_of_json(source, tmp_path):
    results = ttn_fast.run(source, tmp_path, settings=TINY)
    printed = results | {
        "run": results,
        "search": ttn_fast.search(tmp_path / "index", text="boat"),
        "annotate": ttn_fast.annotate(tmp_path / "model", source.parent / "images/sea-000.jpg"),
        "eval pairs": ttn_fast.evaluate_pairs(tmp_path / "model", tmp_path / "corpus"),
    }
    table = (ROOT / "docs/python.md").read_text(encoding="utf-8").partition("| main keys |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(.+?)`", row) for row in table.splitlines()[2:]]
    assert {command: set(keys) - set(printed[command]) for command, *keys in rows} == {name: set() for name in printed}


def test_the_example_source_is_read(tmp_path, monkeypatch):
    reader = types.ModuleType("captions")
    exec(*fenced(ROOT / "docs/architecture.md", "python"), vars(reader))
    monkeypatch.setitem(sources.FILE_READERS, "captions", reader)
    table = picture(tmp_path / "source/a.jpg").with_name("all.captions")
    table.write_text("a.jpg = A dog.\n\nb.jpg\n")
    result = ttn_fast.ingest(table, tmp_path / "corpus")
    assert (result["images"], result["dropped"]) == (1, {"malformed_row": 1})


@each_page
def test_links_lead_somewhere(page):
    def anchors(target):
        titles = re.findall(r"(?m)^#+ (.+)", target.read_text(encoding="utf-8"))
        return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    for link in re.findall(r'(?:\]\(<?|src=")(?!<?https?:)([^)"]+)', page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_pages_that_the_code_names_exist():
    code = [file for folder in ("ttn_fast", "scripts", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in code for page in re.findall(r"\bdocs/\w+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert {page for page in named if not (ROOT / page).exists()} == set()


def test_the_readme_lists_every_page():
    assert set(re.findall(r"(?m)^\| \[.*?\]\((docs/.*?)\)", README.read_text(encoding="utf-8"))) == {
        f"docs/{page.name}" for page in PAGES[1:]
    }


@each_page
def test_commands_parse(page):
    for arguments in commands("".join(fenced(page, "sh"))):
        command = cli.ttn
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        command.make_context(command.name, arguments)


@each_page
def test_what_is_named_exists(page):
    def named(pattern, texts):
        return set(re.findall(pattern, "\n".join(texts)))

    def flags(command):
        own = {flag for option in command.get_params(click.Context(command)) for flag in option.opts}
        return own.union(*map(flags, getattr(command, "commands", {}).values()))

    prose, shell = spans(page), spans(page) + fenced(page, "sh")
    scripts = [file.read_text() for folder in ("scripts", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    ours = [span for span in prose if span.startswith(("-", "ttn "))]
    assert named(r"(?<![\w-])--[\w-]+", ours) <= flags(cli.ttn) | named(r'"(--[\w-]+)"', scripts)
    assert named(r"\bttn ([a-z]+)", prose) <= set(cli.ttn.commands)

    settings = settings_reference.rows()
    sections = "|".join({name.partition(".")[0] for name in settings})
    files = r"(?:py|csv|json|onnx|safetensors|sbatch)\b"
    assert named(rf"(?<![\w./])(?:{sections})\.(?!{files})\w+", shell) <= set(settings)

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert named(r"\.\[(\w+)\]", shell) <= set(extras)
    python = prose + fenced(page, "python")
    assert named(r"\bttn_fast\.(?!_|kernels|csrc)(\w+)(?![\w.])", python) <= set(ttn_fast.__all__)
    paths = named(r"(?<![\w/])(?:ttn_fast|kernels|csrc|scripts|benchmarks|tests|\.ci)/[\w./]*", shell)
    outputs = {"benchmarks/results/gpu.json"}
    assert {path for path in paths - outputs if not (ROOT / path).exists()} == set()


def test_the_settings_reference_is_current():
    stored = settings_reference.PAGE.read_text(encoding="utf-8").partition(settings_reference.MARK)[2]
    assert stored == settings_reference.table(), "run scripts/settings_reference.py"
