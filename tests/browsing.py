"""A real server on a free loopback port, and headless Chromium."""

import shutil
import threading
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import sync_playwright

from ttn_fast.apps.serve import listen, new_server
from ttn_fast.index.format import OpenIndex

MARKUP = '<script>document.title="ran"</script><img src=x onerror="document.title=`ran`">'

_OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_OFFLINE += ["--disable-component-update", "--disable-sync"]


def serving(index, names=()):
    return running(new_server(OpenIndex(index), "cpu", names))


@contextmanager
def running(server):
    """A client of it."""
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_OFFLINE) as browser:
        yield browser


@contextmanager
def tab(browser, url, **options):
    """Fails if the page throws, breaks its content policy, or asks for anything that is not under `url`."""
    faults, own = [], (url.partition("?")[0], "blob:", "data:")
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(url)
        yield page
    assert not faults


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
