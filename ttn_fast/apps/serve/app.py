"""The routes, and the limits on what may be asked. See docs/limits.md."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ttn_fast.apps.serve.answers import SIZES, Answers, Shown
from ttn_fast.apps.serve.guard import STATIC, Guard
from ttn_fast.apps.serve.video import VideoResponse
from ttn_fast.errors import InputError
from ttn_fast.index.folders import StoredFolder
from ttn_fast.sources.pictures import MAX_PIXELS, Unusable, extra_advice, open_picture
from ttn_fast.utils.files import storable
from ttn_fast.utils.parallel import thread_count

LIMITS = {"upload_bytes": 64_000_000, "text_characters": 2000, "k": 240}

_LIST = ("k", "start", "explain", "find", "folder")  # every list of results takes these
_CHOICES = {"size": tuple(SIZES)} | dict.fromkeys(["find", "of"], ("images", "articles"))
_FLAGS = ("exact", "explain")
_RANGES = {"k": (1, LIMITS["k"]), "start": (0, LIMITS["k"]), "row": (0, 10**12)}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {"/": "page.html"} | {
    f"/{file.name}": file.name for file in sorted(STATIC.iterdir()) if file.suffix in _TYPES.keys() - {".html"}
}


def new_app(answers: Answers, host_names: Iterable[str], token: str | None = None) -> ASGIApp:
    index = answers.index
    # A small file can decode to 800 MB, so only so many are open at once. Text queries wait for neither limit.
    uploads, pictures = CapacityLimiter(1), CapacityLimiter(thread_count())

    def row_in_path(request: Request, of: str = "images") -> int:
        if not (count := index.count(of)):
            raise HTTPException(404, f"This index has no {of}.")
        return _whole_number("row", request.path_params["row"], 0, count - 1, status=404)

    def about(_: Request) -> Response:
        return JSONResponse(answers.about() | {"limits": LIMITS})

    def folders(_: Request) -> Response:
        return JSONResponse({"folders": answers.folders})

    def sample(request: Request) -> Response:
        return JSONResponse(answers.sample(**_list_parameters(request)))

    def search(request: Request) -> Response:
        if ("text" in request.query_params) == ("row" in request.query_params):
            raise InputError("Give exactly one of text and row, or POST a picture.")
        if "text" in request.query_params:
            return JSONResponse(answers.by_text(**_list_parameters(request, "text", "by", "exact")))
        return JSONResponse(answers.by_row(**_list_parameters(request, "row", "of", "layer", "exact")))

    async def search_by_upload(request: Request) -> Response:
        asked, upload = _list_parameters(request, "layer", "exact"), await _upload(request)
        return await to_thread.run_sync(partial(_by_upload, answers, upload, asked), limiter=uploads)

    def article(request: Request) -> Response:
        return JSONResponse(answers.article(row_in_path(request, "articles"), **_parameters(request, "text")))

    async def picture(request: Request) -> Response:
        row, size = row_in_path(request), _checked("size", request.query_params.get("size", "small"))
        tag = {"ETag": f'"{index.artefact.fingerprint}"'}
        if request.headers.get("if-none-match") == tag["ETag"]:
            return Response(None, 304, tag)
        try:
            return Response(await to_thread.run_sync(answers.jpeg, row, size, limiter=pictures), 200, tag, "image/jpeg")
        except InputError as why:
            raise HTTPException(404, str(why)) from None

    def video(request: Request) -> Response:
        if "time" not in (row := index.rows([row_in_path(request)])[0]):
            raise HTTPException(404, f"{row['name']} is not a video.")
        try:
            return VideoResponse(answers.originals.open(row), request.headers.get("range", ""))
        except InputError as why:
            raise HTTPException(404, str(why)) from None

    routes = [
        *(Route(path, _file) for path in _FILES),
        Route("/api/index", about),
        Route("/api/folders", folders),
        Route("/api/sample", sample),
        Route("/api/search", search),
        Route("/api/search", search_by_upload, methods=["POST"]),
        Route("/api/articles/{row}", article),
        Route("/pictures/{row}.jpg", picture),
        Route("/videos/{row}", video),
    ]
    handlers: dict[Any, Any] = dict.fromkeys(
        [InputError, HTTPException, ClientDisconnect], partial(_refusal, index.path)
    )
    return Guard(Starlette(routes=routes, exception_handlers=handlers), host_names, token)


def _file(request: Request) -> Response:
    name = _FILES[request.scope["path"]]
    return FileResponse(STATIC / name, media_type=_TYPES[PurePath(name).suffix])


def _by_upload(answers: Answers, upload: bytes, asked: dict[str, Any]) -> Response:
    try:
        return JSONResponse(answers.by_upload(picture=upload, **asked))
    except InputError as error:
        return JSONResponse({"error": _cause(answers.index.path, error)} | _fault_of_picture(upload), 400)


def _fault_of_picture(upload: bytes) -> dict[str, str]:
    """If the file is at fault: the `cause`, in words that can follow its name."""
    try:
        open_picture(upload)
    except Unusable as why:
        if why.reason == "image_too_large":
            return {"cause": f"has over {MAX_PIXELS // 10**6} million pixels. Use a smaller copy."}
        if advice := extra_advice(why.reason):
            return {"cause": f"is in a format that this server cannot read yet. {advice}"}
        if why.detail.startswith("its content is none of"):
            return {"cause": "is not a picture. Use a JPEG, PNG, WebP, GIF or another common format."}
        return {"cause": f"is damaged or incomplete ({storable(why.detail)})."}
    return {}


def _list_parameters(request: Request, *known: str) -> dict[str, Any]:
    given: dict[str, Any] = {"k": 10} | _parameters(request, *known, *_LIST)
    shown = Shown(**{name: given.pop(name) for name in given.keys() & Shown._fields})
    return given | {"shown": shown}


def _parameters(request: Request, *known: str) -> dict[str, Any]:
    for name in request.query_params.keys() - known:
        raise InputError(f"This query takes {', '.join(known)}, not {name[:40]!r}.")
    return {name: _checked(name, value) for name, value in request.query_params.items()}


def _checked(name: str, value: str) -> Any:
    if (choices := ("true", "false") if name in _FLAGS else _CHOICES.get(name)) and value not in choices:
        raise InputError(f"{name} must be {' or '.join(choices)}.")
    if name == "text" and len(value) > LIMITS["text_characters"]:
        raise InputError(f"The text is over {LIMITS['text_characters']:,} characters. Shorten it.")
    if name in _RANGES:
        return _whole_number(name, value, *_RANGES[name])
    return value == "true" if name in _FLAGS else StoredFolder(value) if name == "folder" else value


def _whole_number(name: str, text: str, least: int, most: int, status: int = 400) -> int:
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise HTTPException(status, f"{name} must be a whole number from {least} to {most:,}.")
    return int(text)


async def _upload(request: Request) -> bytes:
    """Held in memory, and never written to disk."""
    most, content = LIMITS["upload_bytes"], bytearray()
    too_large = HTTPException(413, f"The picture is over {most // 10**6} MB. Send a smaller copy.")
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the picture's bytes as the body, not a form: curl --data-binary @FILE.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    async for chunk in request.stream():  # a chunked body declares no length
        content += chunk
        if len(content) > most:
            raise too_large
    return bytes(content)


def _refusal(index: Path, _: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": storable(error.detail)}, error.status_code, error.headers)
    return JSONResponse({"error": _cause(index, error)}, 400)


def _cause(index: Path, error: Exception) -> str:
    """A visitor is not told where the index lies."""
    return storable(str(error).replace(str(index), index.name) if index.is_absolute() else str(error))
