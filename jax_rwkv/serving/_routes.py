"""The HTTP routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jax_rwkv.serving import _requests
from jax_rwkv.serving._answers import Answer
from jax_rwkv.serving._settings import PATIENCE_SECONDS, Refusal, Settings
from jax_rwkv.serving._worker import Ticket, Worker

JSON = "application/json"
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # For proxies.


def make_app(worker: Worker, settings: Settings, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), (api_key or "").encode())
        if not is_right or scheme.lower() != "bearer":
            message = "The header `Authorization: Bearer KEY` is missing, or its key is wrong."
            raise Refusal(message, None, "invalid_api_key", 401)

    async def hold_a_place() -> AsyncIterator[Ticket]:
        with worker.ticket() as ticket:  # Until the last of the response has been sent.
            yield ticket

    async def answer(
        request: Request, ticket: Ticket, read: Callable[[bytes, Settings], _requests.Order]
    ) -> Response:
        content = await _body(request, settings.limits.body_bytes)
        try:
            order = await asyncio.to_thread(read, content, settings)
            worker.submit(ticket, order)
        except ValueError as error:
            raise Refusal(str(error)) from None
        except RecursionError:
            raise Refusal("The body is nested too deeply.") from None
        reply = Answer(order, ticket, settings)
        if order.stream:
            return StreamingResponse(reply.stream(), 200, UNBUFFERED, "text/event-stream")
        watch = asyncio.create_task(_fail_on_leaving(request, ticket))
        try:
            return Response(await reply.whole(), media_type=JSON)
        finally:
            watch.cancel()

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[] if api_key is None else [Depends(check_key)])
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    @guarded.post("/v1/completions")
    async def complete(request: Request, ticket: Annotated[Ticket, Depends(hold_a_place)]) -> Any:
        return await answer(request, ticket, _requests.completion)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request, ticket: Annotated[Ticket, Depends(hold_a_place)]) -> Any:
        return await answer(request, ticket, _requests.chat_completion)

    @guarded.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Any:
        _requests.check_model(name, settings)
        return card

    @guarded.get("/metrics")
    async def metrics() -> Any:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"}

    async def refuse(request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
            headers = error.headers
            error = Refusal(message, status=error.status_code)
        if not isinstance(error, Refusal):
            error = Refusal("The server failed. Its log says why.", status=500)
        worker.metrics.errors.labels(error.status).inc()
        headers = headers or ERROR_HEADERS.get(error.status)
        return Response(json.dumps(error.body), error.status, headers, JSON)

    app.include_router(guarded)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


async def _body(request: Request, most: int) -> bytes:
    def check(size: int) -> None:
        if size > most:
            raise Refusal(f"A body may have {most:,} bytes.", None, "request_too_large", 413)

    check(int(request.headers.get("content-length", 0)))
    content = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for part in request.stream():
                content += part
                check(len(content))
    except TimeoutError:
        raise Refusal(f"The body took over {PATIENCE_SECONDS} seconds.", status=408) from None
    except ClientDisconnect:
        raise _left() from None
    return bytes(content)


async def _fail_on_leaving(request: Request, ticket: Ticket) -> None:
    await request.receive()  # After the body, the only message is that the client has gone.
    ticket.fail(_left())


def _left() -> Refusal:
    return Refusal("The client has left.", status=499)  # As nginx counts it.
