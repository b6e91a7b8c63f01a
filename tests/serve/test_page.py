import os
import re
import shutil
from contextlib import chdir

import pytest
import uvicorn
from browsing import MARKUP, chromium, overflows, running, serving, tab
from playwright.sync_api import expect
from tiny import picture

import ttn_fast
from ttn_fast.apps.serve.app import LIMITS

expect.set_options(timeout=60_000)

CAPTION = "<numbat> & co <script>"  # ingest takes whole tags out of a caption, and leaves these
PHONE = {"width": 340, "height": 700}
SEARCH = re.compile("/api/(search|sample)")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def album(work, credited, clips, tmp_path_factory):
    """An index of more pictures than a list holds: `credited`, `work`'s corpus, two folders and the clips."""
    root = tmp_path_factory.mktemp("album")
    for seed in range(100, 290):
        picture(root / ("trip" if seed < 103 else "home") / f"{seed}.png", seed)
    videos = [os.path.relpath(shutil.copy(clips[kind], root), root) for kind in clips.keys() - {"mp4"}]
    with chdir(root):
        inputs = [credited, work / "corpus", "trip", "home", *videos]
        ttn_fast.build_index(work / "model", inputs, "index", layer=["joint", "prob"], device="cpu")
    (root / "trip/100.png").unlink()
    return root / "index"


@pytest.fixture(scope="module")
def url(album):
    with serving(album) as client:
        yield str(client.base_url)


@pytest.fixture(scope="module")
def shared_tab(browser, url):
    with tab(browser, url) as page:
        yield page


@pytest.fixture
def page(shared_tab, url):
    shared_tab.goto(url)
    expect(cards(shared_tab)).to_have_count(24)
    return shared_tab


def cards(page):
    return page.locator("#results .card")


def expect_results(page, index, **query):
    hits = ttn_fast.search(index, **{"k": 24} | query)["results"]
    keys = [f"{'article' if query.get('find') else 'picture'} {hit['row']}" for hit in hits]
    expect(page.locator("#progress")).to_have_attribute("hidden", "")
    assert cards(page).evaluate_all("cards => cards.map(card => card.dataset.key)") == keys


def type_words(page, words):
    page.get_by_role("searchbox").fill(words)
    page.keyboard.press("Enter")


def drop(page, *paths):
    """Through the browser, which alone can make a folder's entry."""
    session, data = page.context.new_cdp_session(page), {"items": [], "files": list(map(str, paths))}
    for kind in "dragEnter", "dragOver", "drop":
        session.send(
            "Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data | {"dragOperationsMask": 1}}
        )


def test_a_result_opens_large_with_its_caption_article_and_credit(page):
    type_words(page, "trawler lighthouse boat")
    first, viewer = cards(page).filter(has_text="Harbour"), page.locator("#viewer")
    expect(first.locator(".snippet")).to_have_text("Two trawlers at the quay")
    expect(first.locator("mark")).to_have_text("trawlers")
    expect(first.locator(".reason")).to_have_text("“trawler” in the caption; “lighthouse”, “boat” in the article")

    first.click()
    expect(image := viewer.get_by_role("img", name="Two trawlers")).to_have_js_property("naturalWidth", 900)
    expect(image).to_have_css("object-fit", "contain")
    assert image.bounding_box()["width"] > 700
    expect(viewer.locator("h2, .prose, dd")).to_contain_text(["Harbour", "the quay", "1.jpg", "A. Painter", "CC0"])
    for address in "example.org/Harbour", "example.org/File:Harbour":
        expect(viewer.get_by_text(address)).to_have_attribute("href", f"https://{address}")

    place = int(page.locator("[open] #position").inner_text().split()[0])
    page.keyboard.press("ArrowRight")
    expect(page.locator("[open] #position")).to_have_text(f"{place + 1} of 24+")
    page.get_by_label("Previous").click()
    page.get_by_text("Read the article").click()
    expect(page.locator("#reader .prose")).to_contain_text("the lighthouse is lit")
    page.keyboard.press("Escape")
    viewer.get_by_text("More like this").click()
    expect(page.locator("#status")).to_have_text("Pictures like “Harbour”")
    expect(page.locator("#status")).to_be_focused()
    expect(viewer).to_be_hidden()
    page.get_by_label("Compare by").select_option(label="topics")
    expect(cards(page).first.locator(".reason")).to_contain_text("topic")


def test_a_video_opens_at_its_moment_or_else_shows_that_frame(page, url, clips):
    if not clips:
        pytest.skip("ffmpeg is not installed")
    page.get_by_label("Folder").select_option("clip.webm")
    expect(cards(page)).to_have_count(3)
    cards(page).filter(has_text="0:02").click()
    expect(page.locator("video")).to_have_js_property("videoWidth", 64)
    expect(page.locator("video")).to_have_js_property("currentTime", 2)

    page.goto(f"{url}?folder=clip.avi")
    cards(page).filter(has_text="0:01").click()
    expect(page.locator("#trouble")).to_contain_text("its frame at 0:01")
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 64)


def test_articles_are_chosen_at_the_start_stay_chosen_and_can_be_read(page, album):
    page.get_by_role("radio", name="Articles").check()
    expect(page.locator("#results.articles .card")).to_have_count(24)
    type_words(page, "lighthouse")
    first, reader = cards(page).first, page.locator("#reader")
    expect(first.locator("h3, .source, .snippet")).to_contain_text(
        ["Harbour", "credited.jsonl", "the lighthouse is lit"]
    )
    expect(first.locator("img")).to_have_js_property("naturalWidth", 480)

    first.click()
    expect(reader.locator(".prose p")).to_have_count(62)
    page.get_by_text("Next match").click()
    expect(reader.locator("mark")).to_be_in_viewport()
    reader.locator(".card").click()
    expect(page.locator("[open] #position")).to_have_text("1 of 1")
    page.go_back()
    expect(reader.locator(".card")).to_be_focused()
    reader.get_by_label("Close").click()
    expect(first).to_be_focused()

    type_words(page, "boat harbuor")
    page.locator("#suggestion").get_by_text("boat harbour").click()
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("boat harbour")
    expect(page.get_by_role("radio", name="Articles")).to_be_checked()
    expect_results(page, album, text="boat harbour", find="articles")


def test_the_choices_are_those_of_ttn_search(page, album):
    type_words(page, "boat quokka")
    expect(page.locator("#query")).to_contain_text("Ignored as unknown: quokka")
    expect(page.locator("#meaning")).to_contain_text("Topics")
    for label, by in {"words": "words", "meaning": "joint", "words and meaning": "auto", "topics": "topics"}.items():
        page.get_by_label("Match by").select_option(label=label)
        expect_results(page, album, text="boat", by=by)
    page.get_by_label("Folder").select_option(label="trip (3)")
    type_words(page, "snow")
    expect_results(page, album, text="snow", by="topics", folder=album.with_name("trip"))
    expect(page.locator("#end")).to_have_text("That is all: 3 pictures.")
    expect(page.locator(".card:has(.gone)")).to_contain_text("100.png")


def test_the_place_and_the_focus_stay_and_the_address_restores_the_view(page):
    def expect_place():
        expect(cards(page)).to_have_count(96)
        expect(cards(page).nth(73)).to_be_focused()
        assert page.evaluate("scrollY") == place

    type_words(page, "boat")
    expect(page.locator("#status")).to_contain_text("boat")
    for count in 24, 48, 72:
        page.get_by_text("Show more").press("Enter")
        expect(cards(page).nth(count)).to_be_focused()
    page.keyboard.press("Tab")
    assert (place := page.evaluate("scrollY")) > 1000
    page.keyboard.press("Enter")
    expect(page.locator("[open] #position")).to_have_text("74 of 96+")
    address = page.url
    page.go_back()
    expect_place()

    page.keyboard.press("Enter")
    page.locator("#viewer").get_by_text("More like this").click()
    expect(cards(page)).to_have_count(24)
    page.go_back()
    expect(page.locator("[open] #position")).to_have_text("74 of 96+")
    page.keyboard.press("Escape")
    expect_place()
    page.reload()
    expect_place()

    page.goto(address)
    expect(page.locator("[open] #position")).to_have_text("74 of 96+")
    page.keyboard.press("Escape")
    expect(cards(page).nth(73)).to_be_in_viewport()


def test_results_stay_while_the_server_is_away_and_the_end_says_so(page, url):
    page.goto(f"{url}?row=1&shown=192")
    expect(cards(page)).to_have_count(192)
    page.route(SEARCH, lambda route: route.abort("connectionrefused"))
    page.get_by_text("Show more").click()
    expect(page.locator("#end")).to_contain_text("does not answer")
    expect(cards(page)).to_have_count(192)
    page.unroute(SEARCH)
    page.locator("#foot").get_by_text("Try again").click()
    cards(page).nth(215).click()
    page.get_by_label("Next", exact=True).click()
    expect(page.locator("[open] #position")).to_have_text("217 of 240")
    page.keyboard.press("Escape")
    expect(page.locator("#end")).to_contain_text("the first 240 pictures")
    expect(page.locator("#more")).to_be_hidden()

    page.route(SEARCH, lambda route: route.abort("connectionrefused"), times=1)
    type_words(page, "boat")
    page.locator("#retry").click()
    expect(cards(page)).to_have_count(24)


def test_a_bad_file_is_named_with_its_cause_and_a_good_one_shows_progress(page, credited, tmp_path):
    photo = credited.with_name("1.jpg")
    (tmp_path / "Holiday").mkdir()
    for name, content, cause in [
        ("Holiday", None, "is a folder"),
        ("paper.pdf", b"%PDF-1.7", "is a PDF"),
        ("empty.jpg", b"", "is empty"),
        ("saved.jpg", b"<html>", "is not a picture"),
        ("half.jpg", photo.read_bytes()[:3000], "is damaged or incomplete"),
        ("vast.jpg", bytes(LIMITS["upload_bytes"] + 1), "is over 64 MB"),
    ]:
        if content is not None:
            (tmp_path / name).write_bytes(content)
        drop(page, tmp_path / name)
        expect(page.get_by_role("alert")).to_contain_text(f"{name} {cause}")
        expect(cards(page)).to_have_count(24)

    held = []
    page.route(SEARCH, lambda route: held.append(route), times=1)
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Search by a picture").click()
    chooser.value.set_files(photo)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.locator("#progress")).to_contain_text("1.jpg")
    held[0].continue_()
    expect(page.locator("#query img")).to_have_js_property("naturalWidth", 900)
    expect(cards(page).first).to_contain_text("Harbour")
    expect(page.locator(".notice:visible")).to_have_count(0)
    page.get_by_role("radio", name="Articles").check()
    expect(page.locator("#status")).to_have_text("Articles that suit “1.jpg”")


def test_markup_stays_text_and_fits_a_phone(browser, url):
    def expect_text(selector, texts):
        expect(page.locator(selector)).to_contain_text(texts)
        expect(page.locator("body script, [onerror], [href^=javascript], [href^=data]")).to_have_count(0)
        boxes = page.locator("dialog[open], dialog[open] :is(aside, article)")
        assert not overflows(page) and boxes.evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")

    # Without the content policy, so that this tests the page itself.
    with tab(browser, f"{url}?text=numbat", bypass_csp=True, viewport=PHONE) as page:
        expect_text("#results li:first-child :is(h3, .snippet, mark)", [MARKUP, CAPTION, "numbat"])
        cards(page).first.click()
        expect_text("#viewer :is(h2, .prose, dd)", [MARKUP, CAPTION, MARKUP, MARKUP])
        page.get_by_text("Read the article").click()
        expect_text("#reader :is(h2, .snippet, .prose)", [MARKUP, CAPTION, MARKUP])
        page.goto(f"{url}?find=articles")
        type_words(page, f"numbat {MARKUP}")
        expect_text("#status, #results li:first-child :is(h3, .snippet)", [MARKUP] * 3)
        type_words(page, "<wombat>")
        expect_text("#error", ["<wombat>"])
        assert page.title().endswith("ttn-fast")


def test_off_loopback_only_the_printed_address_lets_a_visitor_in(browser, album, ttn, monkeypatch):
    servers = []
    with monkeypatch.context() as patch:  # so that it answers no one before it is started again, on loopback
        patch.setattr(uvicorn.Server, "run", lambda server, sockets: servers.append(server))
        command = "serve", album, "--port=0", "--device=cpu", "--json"
        started = ttn(*command, "--host=0.0.0.0").json
        assert "token" not in ttn(*command, "--host=0.0.0.0", "--no-token").json["url"]
        patch.setenv("TTN_TOKEN", "a-token-of-my-own")
        assert ttn(*command).json["url"].endswith("/?token=a-token-of-my-own")
        patch.setenv("TTN_TOKEN", "short")
        assert "16 or more" in ttn(*command).err
    token = started["token"]
    assert started["url"].endswith(f"/?token={token}") and len(token) == 48

    with running(servers[0]) as client:
        for path in "", "api/index", "api/folders", "api/sample", "api/articles/1", "pictures/1.jpg", "videos/1":
            for headers in {}, {"Authorization": f"Bearer {token[:-1]}"}:
                assert client.get(path, headers=headers).status_code == 401
        assert client.post("api/search", content=b"").status_code == 401
        assert client.get("pictures/1.jpg", headers={"Authorization": f"Bearer {token}"}).status_code == 200

        with tab(browser, f"{client.base_url}?token=wrong") as page:
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(cards(page)).to_have_count(24)
            page.context.clear_cookies()
            page.goto(f"{client.base_url}?token={token}&text=trawler")
            expect(cards(page).first.locator("img")).to_have_js_property("naturalWidth", 480)
            assert page.url == f"{client.base_url}?text=trawler"


def test_an_index_that_words_cannot_search_says_so(browser, work, album, tmp_path):
    ttn_fast.build_index(work / "model", album.with_name("trip"), tmp_path, layer="fc7", device="cpu")
    with serving(tmp_path) as client, tab(browser, str(client.base_url)) as page:
        expect(page.locator("#no-text")).to_contain_text("--layer joint")
        expect(page.get_by_role("searchbox")).to_be_disabled()
        cards(page).first.click()
        page.get_by_text("More like this").click()
        expect(page.locator("#end")).to_have_text("That is all: 1 picture.")
        expect(page.locator("#meaning:visible, #choices label:visible")).to_have_count(0)
