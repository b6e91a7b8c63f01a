import pytest
from browsing import MARKUP, chromium, overflows, serving, tab
from playwright.sync_api import expect

import ttn_fast
from ttn_fast.apps.serve.app import LIMITS

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, client):
    with tab(browser, str(client.base_url)) as page:
        expect(page.locator("#results li")).to_have_count(24)
        yield page


def titles(answer):
    return ["gone.png" if hit["row"] == 62 else hit.get("title", hit["name"]) for hit in answer["results"]]


def type_words(page, words):
    page.get_by_role("searchbox").fill(words)
    page.keyboard.press("Enter")


def test_a_text_query_then_more_like_a_result_then_back(page, index, client):
    shown, by_text = page.locator("#results h3"), ttn_fast.search(index, text="boat", k=24)
    type_words(page, "boat quokka")
    expect(shown).to_have_text(titles(by_text))
    expect(page.locator("#query")).to_contain_text("Ignored as unknown: quokka")
    expect(page.locator("#topics li").first).to_contain_text("Topic")
    expect(page.locator("#results img").first).not_to_have_js_property("naturalWidth", 0)

    page.locator(".picture").first.click()
    like_first = f"api/search?row={by_text['results'][0]['row']}"
    expect(shown).to_have_text(titles(client.get(f"{like_first}&k=24").json()))
    page.get_by_text("Show more").click()
    expect(shown).to_have_text(titles(client.get(f"{like_first}&k=48").json()))

    page.go_back()
    expect(shown).to_have_text(titles(by_text))
    page.get_by_label("Find").select_option("articles")
    page.reload()
    expect(shown).to_have_text(titles(ttn_fast.search(index, text="boat", k=24, find="articles")))


def test_an_upload_finds_itself_with_its_credits(page, index):
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Search by a picture").click()
    chooser.value.set_files(index.with_name("1.jpg"))
    expect(page.locator("#query-picture")).to_have_js_property("naturalWidth", 900)
    first = page.locator("#results li").first
    expect(first.locator("h3, .artist, .licence")).to_have_text(["Harbour", "A. Painter", "CC0"])
    expect(first.locator("h3 a")).to_have_attribute("href", "https://example.org/Harbour")
    expect(first.get_by_text("source")).to_have_attribute("href", "https://example.org/File:Harbour")


def test_a_dropped_picture_is_a_query(page, index):
    make = "bytes => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], 'a')); return t; }"
    dropped = page.evaluate_handle(make, list(index.with_name("1.jpg").read_bytes()))
    page.dispatch_event("body", "drop", {"dataTransfer": dropped})
    expect(page.locator("#query h3")).to_have_text("a")
    expect(page.locator("#results h3").first).to_have_text("Harbour")


def test_a_bad_upload_says_why_and_the_page_goes_on(page, tmp_path):
    for content, message in [(b"<html>", "unreadable image"), (bytes(LIMITS["upload_bytes"] + 1), "over 64 MB")]:
        (tmp_path / "bad.jpg").write_bytes(content)
        page.set_input_files("#file", tmp_path / "bad.jpg")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("#results li")).to_have_count(0)
    type_words(page, "boat")
    expect(page.locator("#results li")).to_have_count(24)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_markup_in_a_title_or_a_query_stays_text_and_fits_a_phone(browser, client, index):
    # Without the content policy, so that this tests the page itself.
    with tab(browser, f"{client.base_url}?row=0", bypass_csp=True, viewport={"width": 340, "height": 700}) as page:
        expect(page.locator("#query :is(h3, .artist)")).to_have_text([MARKUP, MARKUP])
        assert not overflows(page)
        page.set_input_files("#file", index.with_name("0.jpg"))
        first = page.locator("#results li").first
        expect(first.locator("h3, .artist")).to_have_text([MARKUP, MARKUP])
        expect(first.locator(".caption [href], script, [onerror]")).to_have_count(0)
        assert not overflows(page)
        type_words(page, MARKUP)
        expect(page.locator("#query h3")).to_have_text(f"“{MARKUP}”")
        expect(first.locator(".text")).to_have_text("<numbat> & co")
        type_words(page, "<wombat>")
        expect(page.get_by_role("alert")).to_contain_text("<wombat>")
        assert page.title().endswith("ttn-fast")


def test_a_file_that_is_gone_leaves_a_note(page, client):
    page.goto(f"{client.base_url}?row=1")
    for count in (48, 62):
        page.get_by_text("Show more").click()
        expect(page.locator("#results li")).to_have_count(count)
    expect(page.get_by_text("Show more")).to_be_hidden()
    page.get_by_label("More like gone.png").scroll_into_view_if_needed()
    expect(page.locator(".gone")).to_have_attribute("href", "?row=62")


def test_a_suggestion_is_a_link(page, client):
    page.goto(f"{client.base_url}?text=boat+harbuor")
    page.locator("#suggestion").get_by_text("boat harbour").click()
    expect(page.get_by_role("searchbox")).to_have_value("boat harbour")
    expect(page.locator("#suggestion")).to_be_hidden()


def test_an_index_that_words_cannot_search_says_so(browser, work, source, tmp_path):
    ttn_fast.build_index(work / "model", source.parent / "images", tmp_path, layer="fc7", device="cpu")
    with serving(tmp_path) as client, tab(browser, str(client.base_url)) as page:
        expect(page.locator("#no-text")).to_contain_text("--layer joint")
        expect(page.get_by_role("searchbox")).to_be_disabled()
        page.locator(".picture").first.click()
        expect(page.get_by_role("status")).to_have_text("The nearest 24 pictures")
        expect(page.locator("#meaning")).to_be_hidden()
