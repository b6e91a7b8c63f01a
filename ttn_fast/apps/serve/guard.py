"""Keeps other sites out of the server, and the page away from other sites."""

from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # the same port may serve another index tomorrow
}


class Guard:
    def __init__(self, app: ASGIApp, names: Iterable[str]) -> None:
        self._app, self._names = app, {"localhost", *(name.lower() for name in names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        why = self._objection(scope["path"], Headers(scope=scope))
        await (JSONResponse({"error": why}, 403) if why else self._app)(scope, receive, send_with_headers)

    def _objection(self, path: str, headers: Headers) -> str | None:
        if not self._is_own(headers.get("host", "")):
            return "This server does not answer to that host name. Start it with --allow-host NAME."
        if path != "/" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return "Another site may link to the search page, but not use its API or its pictures."
        return None

    def _is_own(self, host: str) -> bool:
        """Any site can point a name of its own at this machine (DNS rebinding). It cannot do so with an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ip_address(name))
        except ValueError:
            return False
