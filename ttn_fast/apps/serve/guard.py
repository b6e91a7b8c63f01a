"""Middleware that keeps strangers and other sites out of the server, and the page away from other sites."""

from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ttn_fast.apps.serve.tokens import exchange, has_token

STATIC = Path(__file__).with_name("static")

_PUBLIC = ("/page.css", "/icon.svg")  # the page that asks for the token needs these
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",  # the same port may serve another index tomorrow
}


class Guard:
    def __init__(self, app: ASGIApp, names: Iterable[str], token: str | None) -> None:
        self._app, self._names, self._token = app, {"localhost", *(name.lower() for name in names)}, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if not self._is_own(request.headers.get("host", "")):
            return _refusal(403, "This server does not answer to that host name. Start it with --allow-host NAME.")
        if path != "/" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return _refusal(403, "Another site may link to the search page, but not use its API or its pictures.")
        if not self._token or path in _PUBLIC:
            return None
        if path == "/" and "token" in request.query_params:
            return exchange(request, self._token)
        if has_token(request, self._token):
            return None
        challenge = {"WWW-Authenticate": "Bearer"}
        if path == "/":
            return FileResponse(STATIC / "token.html", 401, challenge, "text/html")
        why = "This needs the token that `ttn serve` printed. Send it in the header `Authorization: Bearer TOKEN`."
        return _refusal(401, why, challenge)

    def _is_own(self, host: str) -> bool:
        """Any site can point a name of its own at this machine (DNS rebinding). It cannot do so with an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ip_address(name))
        except ValueError:
            return False


def _refusal(status: int, why: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": why}, status, headers)
