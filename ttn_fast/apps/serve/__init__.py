"""`ttn serve`."""

import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import uvicorn

from ttn_fast.apps.serve.answers import Answers
from ttn_fast.apps.serve.app import new_app
from ttn_fast.apps.serve.tokens import choose_token
from ttn_fast.errors import InputError
from ttn_fast.index.format import OpenIndex
from ttn_fast.utils.files import PathLike
from ttn_fast.utils.log import logger

_CONNECTIONS, _HEADER_BYTES = 128, 2**16


def serve_index(
    index: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow_hosts: str | Iterable[str] = (),
    no_token: bool = False,
    device: str = "auto",
    on_ready: Callable[[dict[str, Any]], object] = lambda started: logger.info(f"Serving at {started['url']}"),
) -> None:
    """Serve a search page and its JSON API. It returns only when it is interrupted.

    Args:
        index, device: As for `Searcher`.
        host, port: Where to listen. Port 0 takes any free one.
        allow_hosts: Host names to answer to, besides `localhost` and addresses.
        no_token: Let everyone in. Otherwise visitors need a token if `host` is not a loopback address, or if the
            variable `TTN_TOKEN` sets one.
        on_ready: Called with the `url`, the number of `images` and any `token`, once requests can be made.
    Example:
        >>> ttn_fast.serve_index("out/index", port=8080)
    """
    names = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)
    for name in names:
        if not name or set(name) & set(":/*"):
            raise InputError(f"--allow-host takes a bare name, such as photos.example.org, not {name!r}.")
    opened = OpenIndex(index)
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        address, port = listener.getsockname()[:2]
        is_shared = not ip_address(address).is_loopback
        token = None if no_token else choose_token(is_shared)
        server = new_server(opened, device, [host, *names], token)
        if is_shared and token:
            logger.info(
                "Others need the address below, with its token and with an address of this machine as its host. "
                "This server does not encrypt: on a network that you do not trust, use ssh -L or an HTTPS proxy."
            )
        elif not token and (is_shared or names):  # a name on loopback is a proxy's
            way_out = "Leave out --no-token" if no_token else "Set TTN_TOKEN"
            logger.warning(f"Whoever reaches this server sees every picture and article. {way_out} to ask for a token.")
        shown = "localhost" if ip_address(address).is_unspecified else f"[{address}]" if ":" in address else address
        started = {"url": f"http://{shown}:{port}/", "images": opened.count()}
        on_ready(started | {"url": f"{started['url']}?token={token}", "token": token} if token else started)
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    if not host:  # which would mean every address
        raise InputError("--host is empty. Leave it out, or give an address of this machine.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror.partition(' (')[0] if error.strerror else error}. "
            "Give another --host or --port; --port 0 takes any free one."
        ) from None
    # asyncio sets this only on sockets of its own. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def new_server(
    index: OpenIndex, device: str, host_names: Iterable[str] = (), token: str | None = None
) -> uvicorn.Server:
    config = uvicorn.Config(
        new_app(Answers(index, device), host_names, token),
        http="h11",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,  # a first visit has the token in its address
        server_header=False,
        limit_concurrency=_CONNECTIONS,
        h11_max_incomplete_event_size=_HEADER_BYTES,
        timeout_graceful_shutdown=3,
    )
    return uvicorn.Server(config)
