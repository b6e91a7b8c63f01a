import math
import shutil
from pathlib import Path

import pytest
from browsing import MARKUP, chromium, overflows, tab
from caffe_files import caffemodel, caffenet
from format1.readings import unpacked
from selectolax.lexbor import LexborHTMLParser
from tiny import TINY, contents, picture, read_jsonl, write_jsonl

import ttn_fast
from ttn_fast.apps.report import figures
from ttn_fast.corpus.store import Corpus
from ttn_fast.storage.artefact import Artefact, read_sealed, write_sealed

FIGURES = ["topics", "by-text", "by-layer", "units", "filters"]


@pytest.fixture(scope="module", autouse=True)
def coarse_occlusion():
    """For speed. test_figures.py has the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "STRIDE", 50)
        yield


@pytest.fixture(scope="module")
def marked_up(source, tmp_path_factory):
    """The report of a run whose titles, credits, links and dropped names all hold markup."""
    folder = tmp_path_factory.mktemp("report")
    rows = [
        {"title": f"{number}{MARKUP}", "text": row["text"], "image": str(source.parent / row["image"])}
        | {"url": "javascript:alert(1)" if number % 2 else f'https://example.org/"{MARKUP}'}
        | {"license": MARKUP, "artist": "x" * 300}
        for number, row in enumerate(read_jsonl(source)[:18])
    ]
    rows.append({"title": "Lost", "text": "boat", "image": f"{MARKUP}.jpg"})
    ttn_fast.run(write_jsonl(folder / "a.jsonl", rows), folder / "out", settings=TINY, device="cpu")
    assert ttn_fast.write_report(folder / "out", texts=f"boat {MARKUP}", device="cpu")["not_shown"] == {}
    return folder / "out/report.html"


def parsed(path):
    return LexborHTMLParser(path.read_text(encoding="utf-8"))


def text(page, selector):
    return " ".join(page.css_first(selector).text().split())


def shown(page):
    return [figure for figure in FIGURES if page.css(f"#{figure} img")]


def test_it_has_every_figure_and_users_text_stays_text(marked_up):
    page = parsed(marked_up)
    assert (shown(page), len(page.css("#curves polyline")) >= 4) == (FIGURES, True)
    assert "all 18 distinct pictures" in text(page, ".note")
    assert all(words in text(page, "#drops") for words in ("dropped 2 items", "1 Pictures whose file was not found"))
    assert "held out to tell whether training worked: on 3 held-out pictures" in text(page, "#verdict")
    assert len(page.css(".topic")) == TINY["topics.count"]
    assert all(MARKUP in text(page, part) for part in ("#drops", "#credits", "#by-text h3", "figcaption"))
    assert not page.css("script, [onerror], link")
    assert all(image.attributes["src"].startswith("data:image/") for image in page.css("img"))
    assert all(link.attributes["href"].startswith(("#", "https://")) for link in page.css("a"))
    assert len(page.css("#credits li")) == len({image.attributes["alt"] for image in page.css("img[title]")})


@pytest.fixture(scope="module")
def compared(work, vector_work, tmp_path_factory):
    """Of two runs, one that was stopped while it wrote its log, and one of format 1."""
    folder = tmp_path_factory.mktemp("comparison")
    stopped = shutil.copytree(work / "model", folder / "<img src=x onerror=alert(1)>")
    (stopped / "manifest.json").unlink()
    (stopped / "metrics.jsonl").write_bytes((work / "model/metrics.jsonl").read_bytes()[:-9])
    return ttn_fast.write_report([work, vector_work, stopped, unpacked(folder) / "lda"], folder / "comparison.html")


def test_a_browser_shows_both_pages_alone_and_they_fit_a_phone(marked_up, compared):
    with chromium() as browser:
        for path, narrowest in (marked_up, 11), (Path(compared["report"]), math.inf):
            with tab(browser, path.as_uri(), viewport={"width": 340, "height": 700}) as page:
                page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
                assert page.evaluate("Math.min(...[...document.images].map(image => image.naturalWidth))") == narrowest
                assert not overflows(page)


def test_a_comparison_has_the_settings_that_differ_the_figures_and_the_curves(compared, work):
    page, summary = parsed(Path(compared["report"])), Artefact.open(work / "model", "model").summary
    assert compared["settings"]["topics.method"] == ["lda", "word2vec", None, "lda"]
    assert "train.steps 150 4 150 20" in " ".join(page.css_first("#settings").text(separator=" ").split())
    assert "seed" not in compared["settings"]
    assert compared["runs"][0]["held_out"]["loss"] == summary["held_out_loss"]
    assert compared["runs"][2]["verdict"].startswith("Training is unfinished")
    assert "no picture was held out" in compared["runs"][3]["verdict"]
    assert all(why in text(page, "#caveats") for why in ("they had other targets", "mixup raises them"))
    (losses,) = page.css('svg[aria-label^="Training loss"]')
    assert len({line.attributes["class"] for line in losses.css("polyline")}) == 4


def test_an_unfinished_run_has_its_curves(ttn, work, tmp_path):
    (shutil.copytree(work / "model", tmp_path / "model") / "manifest.json").unlink()
    assert ttn("report", tmp_path).out.startswith("Training is unfinished, at step 150 of 150: at step 150, on 9 ")
    assert parsed(tmp_path / "report.html").css("#curves polyline")


def test_it_reads_only_its_sample_says_so_and_repeats_itself(ttn, work, tmp_path, monkeypatch):
    read, jpegs = set(), Corpus.jpegs
    monkeypatch.setattr(Corpus, "jpegs", lambda corpus, images: read.update(images) or jpegs(corpus, images))
    command = ["report", work, "--out", out := tmp_path / "new/a.html", "--sample", 7]
    result, first = ttn(*command, "--json").json, out.read_bytes()
    assert (result["sample"], result["images"]) == (7, 60)
    assert len(read) <= 7 + len(parsed(out).css(".carriers img")) < 60
    assert "a random sample: 7 of 60 pictures" in text(parsed(out), ".note")
    assert ("7 of 60 images" in ttn(*command).out, out.read_bytes()) == (True, first)


def test_word_vectors_have_no_topics_and_one_picture_is_enough(vector_work, tmp_path):
    result = ttn_fast.write_report(vector_work, out := tmp_path / "a.html", sample=1)
    assert (list(result["not_shown"]), shown(parsed(out))) == (["topics"], ["by-text", "by-layer", "filters"])
    assert "word2vec, whose dimensions are not topics" in text(parsed(out), "#topics")


def test_a_model_alone_or_with_an_index_shows_what_it_can(work, tmp_path):
    model = shutil.copytree(work / "model", tmp_path / "model")
    assert "which is gone" in ttn_fast.write_report(model)["not_shown"]["by_layer"]
    assert shown(parsed(model / "report.html")) == ["filters"]

    photos = [picture(tmp_path / f"photos/{number}.png", number) for number in range(8)]
    ttn_fast.build_index(model, photos, tmp_path / "index")
    photos[0].unlink()
    for folder in (tmp_path, tmp_path / "index"):
        assert ttn_fast.write_report(folder)["sample"] == 7
        page = parsed(folder / "report.html")
        assert shown(page) == FIGURES[1:]
        assert "cannot be read any more: 1." in text(page, ".note")


def test_an_imported_model_has_no_topics_and_is_searched_by_its_index_s_words(work, tmp_path):
    (tmp_path / "net.caffemodel").write_bytes(caffemodel(caffenet()))
    ttn_fast.import_model(tmp_path / "net.caffemodel", tmp_path / "model")
    ttn_fast.build_index(tmp_path / "model", work / "corpus", tmp_path / "index")
    result = ttn_fast.write_report(tmp_path, sample=7, texts="boat")
    assert (set(result["not_shown"]), result["outcome"]) == ({"topics", "curves"}, "unknown")
    page = parsed(tmp_path / "report.html")
    assert (shown(page), "imported from net.caffemodel" in text(page, ".lead")) == (FIGURES[1:], True)
    with pytest.raises(ttn_fast.InputError, match="no text side"):
        ttn_fast.write_report(tmp_path / "model", texts=["boat"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone", "gone does not exist"),
        ("corpus", "holds the output of `ttn ingest`"),
        ("mine.html", "has no manifest.json"),
        (". --out mine.html", "not a report"),
        (". --out corpus", "not a file"),
        (". --out new/a.html --text quokka", "No known word in 'quokka'"),
        (". ./", "given more than once"),
        (". model --text boat", "a comparison shows no pictures"),
        (". gone", "gone does not exist"),
        (". model --out mine.html", "not a report"),
        (". --sample 0", "from 1 to 20,000"),
        (". --seed -1", "seed must be from 0"),
        (". --out new/a.html --device tpu", "The device must be"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(ttn, work, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(folder := shutil.copytree(work, tmp_path / "work"))
    (folder / "mine.html").write_text("<p>Mine")
    before, finished = contents(folder), ttn("report", *arguments.split())
    assert (finished.status, contents(folder), (folder / "new").exists()) == (2, before, False)
    assert message in finished.err


def test_the_log_of_a_later_unfinished_run_is_not_plotted(work, tmp_path):
    model = shutil.copytree(work / "model", tmp_path / "model")
    assert "curves" not in ttn_fast.write_report(model)["not_shown"]
    started = read_sealed(model / "run.json", "")
    write_sealed(model / "run.json", started | {"settings": started["settings"] | {"train.learning_rate": 0.5}})
    assert "curves" in ttn_fast.write_report(model)["not_shown"]
    page = parsed(model / "report.html")
    assert ("not available" in text(page, "#curves"), page.css("#curves polyline")) == (True, [])


def test_a_damaged_log_is_named(ttn, work, tmp_path):
    model = shutil.copytree(work / "model", tmp_path / "model")
    (model / "metrics.jsonl").write_text('{"step": 1, "lo')
    finished = ttn("report", model)
    assert (finished.status, "metrics.jsonl is damaged" in finished.err) == (2, True)
