"""Run as a script: tries each file named with little memory and processor time, and prints what a user is told."""

import asyncio
import json
import resource
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil

import ttn_fast
from ttn_fast.apps.serve.app import new_app
from ttn_fast.config.recipes import resolve
from ttn_fast.evaluate.datasets import read_rows

BYTES, SECONDS = 2**30, 20


async def endless_upload():
    async def body():
        while True:
            yield bytes(2**20)

    transport = httpx.ASGITransport(
        new_app(SimpleNamespace(index=SimpleNamespace(path=Path("index")), searcher=None), [])
    )
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return (await client.post("/api/search", content=body())).text


def told(path):
    try:
        if path.suffix == ".upload":
            return asyncio.run(endless_upload())
        if path.suffix == ".toml":
            resolve(path, None)
        elif path.suffix == ".list":
            read_rows(path)
        else:
            ttn_fast.ingest(path, f"{path}.corpus", images=path.parent)
    except ttn_fast.InputError as error:
        return str(error)
    return "accepted"


ttn_fast.set_threads(1)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + BYTES,) * 2)
for path in map(Path, sys.argv[1:]):
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # its signal ends the process
    print(json.dumps([path.name, told(path)]), flush=True)
