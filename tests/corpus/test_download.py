"""Every test talks to a server of its own on loopback."""

import sqlite3
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from dumps import dump, page
from tiny import TINY_FLAGS, picture

from ttn_fast import InputError
from ttn_fast.config.settings import DownloadSettings
from ttn_fast.sources.download import fetch, host
from ttn_fast.sources.download.fetch import addresses, hashed

CONTACT = "me@example.org"


def thumbnail(name, wiki="commons"):
    return f"/wikipedia/{wiki}/thumb/{hashed(name)}/500px-{name}"


class Handler(BaseHTTPRequestHandler):
    """Gives a path's answers in turn, and the last one ever after: bytes, a status with headers, or a fault."""

    def do_GET(self):
        self.server.requests.append(unquote(self.path))
        self.server.agents.add(self.headers["User-Agent"])
        answers = self.server.answers[unquote(self.path)]
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        answer = answer() if callable(answer) else answer
        if answer == "stall":
            self.rfile.read(1)  # until the client gives up
            return
        status, headers = answer if isinstance(answer, tuple) else (200, {"Content-Type": "image/jpeg"})
        body = answer if isinstance(answer, bytes) else b"Something else"
        self.send_response(status)
        for name, value in ({"Content-Length": len(body) + (answer == "short")} | headers).items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(host, "FIRST_WAIT", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.agents, server.answers = [], set(), defaultdict(lambda: [(404, {})])
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while the download waits."""
    clock = SimpleNamespace(now=0.0)

    def wait(seconds):
        clock.now += seconds + 1e-9

    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 1e9 + clock.now))
    event = SimpleNamespace(wait=wait, set=lambda: None)
    monkeypatch.setattr(host, "threading", SimpleNamespace(Lock=threading.Lock, Event=lambda: event))
    return clock


def download(server, folder, *names):
    """Each name's outcome in the ledger."""
    fetch.download(names, "listing", "wikipedia/de", folder, CONTACT, DownloadSettings(host=server.url))
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger:
        return dict(ledger.execute("SELECT name, outcome FROM files"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("?/??/*")}


def test_addresses_are_wikimedias():
    assert addresses("Example.jpg", "wikipedia/en", 500) == [
        "/wikipedia/commons/thumb/a/a9/Example.jpg/500px-Example.jpg",
        "/wikipedia/commons/a/a9/Example.jpg",
        "/wikipedia/en/thumb/a/a9/Example.jpg/500px-Example.jpg",
        "/wikipedia/en/a/a9/Example.jpg",
    ]
    assert addresses("A?é.svg", "wikipedia/commons", 330)[-1].endswith("/A%3F%C3%A9.svg/330px-A%3F%C3%A9.svg.png")


def test_a_dump_becomes_a_corpus_and_nothing_is_asked_twice(server, ttn, tmp_path):
    places = [thumbnail("Café_50%?.jpg"), f"/wikipedia/commons/{hashed('Narrow.jpg')}", thumbnail("Local.jpg", "de")]
    for seed, place in enumerate(places):
        server.answers[place] = [picture(tmp_path / "served.jpg", seed).read_bytes()]
    server.answers[thumbnail("Narrow.jpg")] = [(400, {})]
    names = ["Café 50%?.jpg", "Narrow.jpg", "Local.jpg", "Gone.jpg", "Drawing.png", "../../Up.jpg", "%2F%2Fa@b/C.jpg"]
    wikitext = "Two words" + "".join(f"[[File:{name}]]" for name in names)
    (tmp_path / "a.xml").write_text(dump(page("A", wikitext), page("B", "Short[[File:Unused.jpg]]")))
    command = ["ingest", tmp_path / "a.xml", "--images", tmp_path / "images", "--out", tmp_path / "corpus", "--json"]
    command += [f"--set=download.host={server.url}", "--set=ingest.jpeg_only=true", "--set=ingest.min_words=2"]

    assert ttn(*command).status == 2 and not server.requests
    assert ttn(*command, "--download", CONTACT).json["images"] == 3
    assert set(files(tmp_path / "images")) == {"Café_50%?.jpg", "Narrow.jpg", "Local.jpg"}
    assert len(server.requests) == 1 + 2 + 3 + 4 and all(CONTACT in agent for agent in server.agents)
    assert "up to date" in ttn(*command, "--download", CONTACT).err and len(server.requests) == 10


def test_run_downloads_too(server, ttn, tmp_path):
    for seed in range(8):
        server.answers[thumbnail(f"{seed}.jpg")] = [picture(tmp_path / "served.jpg", seed).read_bytes()]
    pages = [page(seed, ["boats sail", "planets orbit"][seed % 2] + f"[[File:{seed}.jpg]]") for seed in range(8)]
    (tmp_path / "a.xml").write_text(dump(*pages))
    flags = ["--images", tmp_path / "work/images", "--download", CONTACT, f"--set=download.host={server.url}"]
    result = ttn("run", tmp_path / "a.xml", "--out", tmp_path / "work", *flags, *TINY_FLAGS, "--device=cpu", "--json")
    assert result.json["embed"]["rows"] == 8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--images=images", "--download=yes"], "e-mail address"),
        (["--images=images", "--download=a@b\r\nHost: c"], "e-mail address"),
        ([f"--download={CONTACT}"], "needs --images"),
        (["--images=corpus/images", f"--download={CONTACT}"], "outside corpus"),
        (["--images=images", f"--download={CONTACT}", "--text-only"], "--text-only"),
        (["--images=images", f"--download={CONTACT}", "--set=download.width=512"], "330 or 500"),
    ],
)
def test_a_mistake_in_the_flags_sends_nothing(server, ttn, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.xml").write_text(dump(page("A", "Text [[File:A.jpg]]")))
    refused = ttn("ingest", "a.xml", "--out=corpus", f"--set=download.host={server.url}", *flags)
    assert refused.status == 2 and cause in refused.err and not server.requests


@pytest.mark.parametrize(
    "fault", [(429, {}), (503, {}), "stall", "short", (200, {"Content-Type": "text/html"})], ids=str
)
def test_a_fault_is_tried_a_few_times_recorded_and_resumed(server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(host, "ATTEMPTS", 2)
    monkeypatch.setattr(host, "STALL", 0.5 if fault == "stall" else host.STALL)
    server.answers[thumbnail("A.jpg")] = [fault, fault, fault, b"a"]
    assert download(server, tmp_path, "A.jpg") == {"A.jpg": "failed"}
    assert len(server.requests) == 2 and not files(tmp_path)
    assert download(server, tmp_path, "A.jpg") == {"A.jpg": "done"} and files(tmp_path) == {"A.jpg": b"a"}


def test_large_files_and_redirects_are_not_taken(server, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "MAX_BYTES", 100)
    server.answers[thumbnail("A.jpg")] = [bytes(101)]
    server.answers[thumbnail("B.jpg")] = [(302, {"Location": f"{server.url}/elsewhere"})]
    assert download(server, tmp_path, "A.jpg", "B.jpg") == {"A.jpg": "too_large", "B.jpg": "failed"}
    assert len(server.requests) == 2 and not files(tmp_path)


def test_a_body_that_takes_too_long_fails(server, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "DEADLINE", -1)
    server.answers[thumbnail("A.jpg")] = [b"a"]
    assert download(server, tmp_path, "A.jpg") == {"A.jpg": "failed"}


def test_a_damaged_ledger_is_named(server, tmp_path):
    (tmp_path / "ledger.sqlite").write_text("Something else")
    with pytest.raises(InputError, match="Delete it"):
        download(server, tmp_path, "A.jpg")


def test_a_host_that_is_down_stops_the_download_which_then_resumes(server, tmp_path):
    names = [f"{number}.jpg" for number in range(30)]
    server.answers.default_factory = lambda: [(403, {})]
    server.answers[thumbnail("0.jpg")] = server.answers[thumbnail("1.jpg")] = [b"first"]
    with pytest.raises(ConnectionError, match="10 images in a row"):
        download(server, tmp_path, *names)
    (tmp_path / hashed("1.jpg")).unlink()
    server.answers = defaultdict(lambda: [b"second"])
    assert download(server, tmp_path, *names) == dict.fromkeys(names, "done")
    assert files(tmp_path) == dict.fromkeys(names, b"second") | {"0.jpg": b"first"}


@pytest.mark.parametrize("retry_after", ["90", formatdate(1e9 + 90, usegmt=True)])
def test_retry_after_is_obeyed(server, clock, tmp_path, retry_after):
    server.answers[thumbnail("A.jpg")] = [(429, {"Retry-After": retry_after}), lambda: b"%d" % clock.now]
    download(server, tmp_path, "A.jpg")
    assert files(tmp_path) == {"A.jpg": b"90"}


def test_a_very_long_pause_stops_the_download(server, clock, tmp_path):
    server.answers[thumbnail("A.jpg")] = [(429, {"Retry-After": "86400"})]
    with pytest.raises(ConnectionError, match="pause"):
        download(server, tmp_path, "A.jpg")
    assert len(server.requests) == 1


def test_the_bandwidth_is_25_megabits(server, clock, tmp_path):
    server.answers[thumbnail("A.jpg")] = [bytes(2_500_000)]
    download(server, tmp_path, "A.jpg")
    assert clock.now == pytest.approx(0.8)


def test_downloads_together_keep_to_two_connections(server, tmp_path):
    busy, counts = [], []

    def slowly():
        busy.append(None)
        time.sleep(0.02)
        counts.append(len(busy))
        busy.pop()
        return b"a"

    server.answers.default_factory = lambda: [slowly]
    names = [f"{number}.jpg" for number in range(10)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda folder: download(server, tmp_path / folder, *names), ["shared", "shared", "other"]))
    assert max(counts) <= 2 and len(server.requests) == 20
