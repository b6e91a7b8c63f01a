"""The token that lets a visitor in: in the address at first, then in a cookie, and for programs in a header."""

import os
import re
import secrets
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ttn_fast.errors import InputError

_SHORTEST = 16  # nothing limits the rate of guesses


def choose_token(is_shared: bool) -> str | None:
    """One that the user chooses comes from the environment, as other users of a machine can read a command line."""
    if not (token := os.environ.get("TTN_TOKEN")):
        return secrets.token_hex(24) if is_shared else None
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{{_SHORTEST},}}", token):
        raise InputError(
            f"TTN_TOKEN must be {_SHORTEST} or more of A-Z, a-z, 0-9, - and _. Try `openssl rand -hex 24`."
        )
    return token


def has_token(request: Request, token: str) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    offered = [credentials * (scheme.lower() == "bearer"), request.cookies.get(_cookie_name(request), "")]
    return any(_is_equal(each, token) for each in offered)


def exchange(request: Request, token: str) -> Response:
    """Redirect to the same address without its token, and set the cookie if that was the right one."""
    others = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    response = RedirectResponse(f"./?{others}" if others else "./", 303)  # relative, as a proxy may add a prefix
    if _is_equal(request.query_params["token"], token):
        # Lax, since a browser would withhold a Strict cookie from a link in a chat or a mail. With no path, it
        # applies to the page's folder.
        is_https = request.scope["scheme"] == "https" or request.headers.get("x-forwarded-proto") == "https"
        response.set_cookie(_cookie_name(request), token, path=None, secure=is_https, httponly=True, samesite="lax")
    return response


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, so two servers on one machine need two names."""
    return f"ttn-token-{request.scope['server'][1]}"


def _is_equal(offered: str, token: str) -> bool:
    return secrets.compare_digest(offered.strip().encode(errors="replace"), token.encode())
