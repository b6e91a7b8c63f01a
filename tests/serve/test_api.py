import io
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from browsing import serving
from caffe_files import caffemodel, caffenet
from PIL import Image
from tiny import vast_png

import ttn_fast
from ttn_fast.apps.serve import listen
from ttn_fast.apps.serve.app import LIMITS
from ttn_fast.index import searcher


def ranking(answer):
    return [(hit["name"], pytest.approx(hit["distance"], abs=1e-5)) for hit in answer["results"]]


@pytest.mark.parametrize("find", ["images", "articles"])
def test_it_answers_as_ttn_search_does(client, index, source, find):
    photo, options = source.parent / "images/sea-000.jpg", {"k": 7, "find": find}
    by_text = client.get("api/search", params={"text": "boat quokka", **options}).json()
    assert ranking(by_text) == ranking(ttn_fast.search(index, text="boat", **options))
    assert (len(by_text["results"]), by_text["query"]["ignored"]) == (7, ["quokka"])
    by_upload = client.post("api/search", params=options, content=photo.read_bytes()).json()
    assert ranking(by_upload) == ranking(ttn_fast.search(index, image=photo, device="cpu", **options))


def test_the_query_s_topics_are_numbered_as_in_the_arrays(client, work):
    (weights,) = ttn_fast.load(work / "model").embed_texts("boat")
    words = json.loads((work / "targets/manifest.json").read_text())["summary"]["topics"]
    first = client.get("api/search?text=boat").json()["query"]["topics"][0]
    assert first == {"topic": weights.argmax(), "weight": weights.max(), "words": words[weights.argmax()][:4]}


def test_a_row_comes_with_its_credits_and_without_its_path(client):
    answer = client.get("api/search?row=1&k=240").json()
    assert {"title": "Harbour", "license": "CC0", "artist": "A. Painter"}.items() <= answer["query"].items()
    assert sorted(hit["row"] for hit in answer["results"]) == [0, *range(2, 63)]
    assert not {"path", "corpus", "stamp"} & {key for hit in [answer["query"], *answer["results"]] for key in hit}


def test_a_list_may_start_later(client):
    whole, rest = (client.get(f"api/search?text=boat&k=9&start={start}").json()["results"] for start in (0, 4))
    assert (len(rest), rest) == (5, whole[4:])


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("text=trawler+lighthouse", "“trawler” in the caption; “lighthouse” in the article"),
        ("text=quay+lighthouses&find=articles", "“lighthouses” in the text; “quay” in the captions"),
        ("text=boat&by=joint", "Close in meaning"),
        ("text=boat&by=topics&find=articles", "Shares the topic “"),
        ("row=2&layer=joint", "Looks alike"),
    ],
)
def test_a_result_says_why_it_was_found(client, query, reason):
    (first,) = client.get(f"api/search?{query}&k=1&explain=true").json()["results"]
    assert first["reason"].startswith(reason)


def test_a_larger_sample_adds_to_a_smaller_one(client):
    few, every = ([hit["row"] for hit in client.get(f"api/sample?k={k}").json()["results"]] for k in (5, 100))
    assert (every[:5], sorted(every)) == (few, list(range(63)))


def test_a_thumbnail_is_its_row_s_picture_in_its_own_shape(client, index):
    response = client.get("pictures/1.jpg")
    original = np.asarray(Image.open(index.with_name("1.jpg")).resize((480, 320)), float)
    assert np.abs(np.asarray(Image.open(io.BytesIO(response.content))) - original).mean() < 2
    assert client.get("pictures/1.jpg", headers={"If-None-Match": response.headers["etag"]}).status_code == 304
    assert client.get("pictures/1.jpg", headers={"If-None-Match": '"another index"'}).status_code == 200


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("api/search", 400, "exactly one of text and row"),
        ("api/search?text=boat&row=1", 400, "exactly one of text and row"),
        ("api/search?text=quokka", 400, "no caption or article has quokka"),
        ("api/search?text=", 400, "No known word"),
        ("api/search?text=%ff%00%ed%a0%80", 400, "No known word"),
        pytest.param("api/search?text=" + "語" * 2001, 400, "over 2,000 characters", id="long text"),
        ("api/search?text=boat&k=0", 400, "from 1 to 240"),
        ("api/search?text=boat&k=241", 400, "from 1 to 240"),
        ("api/search?text=boat&k=²", 400, "whole number"),
        ("api/search?text=boat&find=cats", 400, "images or articles"),
        ("api/search?text=boat&image=0.jpg", 400, "not 'image'"),
        ("api/search?row=63", 400, "no row 63"),
        ("api/search?row=-1", 400, "whole number"),
        pytest.param("api/search?row=" + "9" * 5000, 400, "whole number", id="long number"),
        ("api/search?row=1&layer=fc9", 400, "not fc9"),
        ("pictures/62.jpg", 404, "missing image"),
        ("pictures/63.jpg", 404, "from 0 to 62"),
        ("pictures/-1.jpg", 404, "from 0 to 62"),
        ("pictures/..%2f0.jpg", 404, "Not Found"),
        ("pictures/1.jpg?size=vast", 400, "small or large"),
        ("videos/1", 404, "not a video"),
        ("videos/63", 404, "from 0 to 62"),
        ("api/articles/62", 404, "from 0 to 61"),
        ("manifest.json", 404, "Not Found"),
        ("%2e%2e/app.py", 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_its_cause(client, index, path, status, message):
    response = client.get(path)
    assert response.status_code == status
    assert message in response.json()["error"]
    assert str(index) not in response.text


def test_a_bad_upload_gets_its_cause(client, index, tmp_path):
    photo, most = index.with_name("1.jpg"), LIMITS["upload_bytes"]
    for request, status, message in [
        ({"content": b""}, 400, "unreadable image"),
        ({"content": photo.read_bytes(), "params": {"layer": "fc9"}}, 400, '"index holds its images as'),
        ({"content": b"<html>Not found</html>"}, 400, "unreadable image"),
        ({"content": str(photo).encode()}, 400, "unreadable image"),
        ({"content": photo.read_bytes()[:3000]}, 400, "truncated"),
        ({"content": vast_png(tmp_path / "vast.png").read_bytes()}, 400, "over 210,000,000 pixels"),
        ({"files": {"image": photo.read_bytes()}}, 415, "--data-binary"),
        ({"content": bytes(most)}, 400, "unreadable image"),
        ({"content": bytes(most + 1)}, 413, "over 64 MB"),
        ({"content": iter([bytes(most), b"!"])}, 413, "over 64 MB"),  # chunked
    ]:
        response = client.post("api/search", **request)
        assert (response.status_code, message in response.text) == (status, True), response.text


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ["localhost:8000", "127.0.0.1", "[::1]:80", "photos.TEST:1"]),
        *((host, 403) for host in ["other.test", "localhost.other.test", "127.0.0.1.other.test", "[", ""]),
    ],
)
def test_only_its_own_host_names_are_answered(client, host, status):
    assert [client.get(path, headers={"Host": host}).status_code for path in ("", "api/index")] == [status] * 2


def test_another_site_may_only_link_to_the_page(client):
    responses = [
        client.get(path, headers={"Sec-Fetch-Site": "cross-site"}) for path in ("", "api/index", "pictures/1.jpg")
    ]
    assert [response.status_code for response in responses] == [200, 403, 403]
    assert all("default-src 'none'" in response.headers["content-security-policy"] for response in responses)


def test_queries_at_once_get_their_own_answers(client, index):
    def ask(number):
        if number % 4 == 0:
            return client.post("api/search", content=index.with_name(f"{number % 8 // 4}.jpg").read_bytes()).content
        return client.get(
            ["api/search?text=boat", f"api/search?row={number}", f"pictures/{number}.jpg"][number % 3]
        ).content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(32))) == list(map(ask, range(32)))


def test_words_do_not_wait_while_the_first_upload_loads_the_network(index, monkeypatch):
    is_loading, may_finish, new_encoder = threading.Event(), threading.Event(), searcher.new_encoder

    def slowly(*arguments, **options):
        is_loading.set()
        may_finish.wait()
        return new_encoder(*arguments, **options)

    monkeypatch.setattr(searcher, "new_encoder", slowly)
    with serving(index) as client, ThreadPoolExecutor(1) as pool:
        upload = pool.submit(client.post, "api/search", content=index.with_name("1.jpg").read_bytes())
        try:
            assert is_loading.wait(60)
            for path in "api/search?text=boat", "api/search?row=1", "pictures/1.jpg":
                assert client.get(path).status_code == 200
        finally:
            may_finish.set()
        assert upload.result().json()["results"][0]["row"] == 1


def test_word_vectors_give_nearest_words_and_no_topics(vector_work):
    with serving(vector_work / "index") as client:
        answer = client.get("api/search?text=boat").json()
    assert (answer["measure"], answer["query"]["topics"], answer["query"]["words"][0]) == ("fused", [], "boat")


def test_an_imported_model_answers_pictures_and_refuses_words(index, tmp_path):
    (tmp_path / "net.caffemodel").write_bytes(caffemodel(caffenet()))
    ttn_fast.import_model(tmp_path / "net.caffemodel", tmp_path / "model")
    ttn_fast.build_index(tmp_path / "model", index.with_name("1.jpg"), tmp_path / "index")
    with serving(tmp_path / "index") as client:
        assert "no text side" in client.get("api/index").json()["why_no_text"]
        assert "no text side" in client.get("api/search?text=boat").json()["error"]
        answer = client.post("api/search", content=index.with_name("1.jpg").read_bytes()).json()
    assert (answer["results"][0]["name"][-5:], answer["query"]["topics"]) == ("1.jpg", [])


def test_the_command_listens_on_loopback_and_stops_cleanly(index):
    command = [sys.executable, "-m", "ttn_fast", "serve", index, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.get(f"{url}api/index", trust_env=False, timeout=60).json()["images"] == 63
            server.send_signal(signal.SIGINT)
            assert (*server.communicate(timeout=60), server.returncode) == ("", "", 0)
        finally:
            server.kill()


def test_a_bad_start_exits_2_with_the_cause(ttn, work):
    with listen("127.0.0.1", 0) as taken:
        for arguments, message in [
            ([work / "index", "--port", taken.getsockname()[1]], "--port 0 takes any free one"),
            ([work / "index", "--port", 70_000], "from 0 to 65535"),
            ([work / "index", "--host", ""], "--host is empty"),
            ([work / "index", "--allow-host", "http://photos.test"], "a bare name"),
            ([work], "Did you mean"),
        ]:
            finished = ttn("serve", *arguments)
            assert (finished.status, finished.out, message in finished.err) == (2, "", True)


def test_the_128th_connection_is_refused_until_others_close(index):
    with serving(index) as client:
        with ExitStack() as idle:
            for _ in range(127):
                idle.enter_context(socket.create_connection((client.base_url.host, client.base_url.port)))
            assert client.get("").status_code == 503
        assert any(client.get("").status_code == 200 for _ in range(100))
