"""Clients of a server on loopback, which cost little beside it."""

import concurrent.futures
import contextlib
import http.client
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_rwkv.serving import Server


class Streamed(NamedTuple):
    text: str
    usage: dict[str, Any]
    chunks: int
    first_seconds: float


@contextlib.contextmanager
def serving(server: Server) -> Iterator[str]:
    with concurrent.futures.ThreadPoolExecutor() as thread:
        running = thread.submit(server.run)
        try:
            yield server.url
        finally:
            server.stop()
        running.result()


@contextlib.contextmanager
def posted(url: str, body: dict[str, Any] | bytes) -> Iterator[http.client.HTTPConnection]:
    route = "chat/completions" if isinstance(body, dict) and "messages" in body else "completions"
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)
    with contextlib.closing(connection):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", f"/v1/{route}", content)
        yield connection


def stream(url: str, body: dict[str, Any]) -> Streamed:
    start, chunks, first_seconds = time.perf_counter(), [], 0.0
    with posted(url, body | {"stream": True, "stream_options": {"include_usage": True}}) as sent:
        response = sent.getresponse()
        if response.status != 200:
            raise AssertionError(response.read().decode())
        for line in response:
            if line.startswith(b"data: {"):  # The first is sent with the first token.
                first_seconds = first_seconds or time.perf_counter() - start
                chunks.append(json.loads(line[6:]))
    if "error" in chunks[-1]:
        raise AssertionError(chunks[-1])
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    texts = [c["text"] if "text" in c else c["delta"].get("content", "") for c in choices]
    return Streamed("".join(texts), chunks[-1]["usage"], len(choices), first_seconds)


def stream_all(url: str, bodies: Sequence[dict[str, Any]]) -> list[Streamed]:
    with concurrent.futures.ThreadPoolExecutor(max(len(bodies), 1)) as threads:
        return list(threads.map(stream, [url] * len(bodies), bodies))
