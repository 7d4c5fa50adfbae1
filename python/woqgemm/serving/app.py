"""The HTTP side. It runs on a thread of its own, and hands the model's work to `work`'s thread."""

import asyncio
import concurrent.futures
import contextlib
import functools
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from woqgemm.serving import protocol
from woqgemm.serving.access import ClosingWhenIdle
from woqgemm.serving.completions import Completions
from woqgemm.serving.prompts import TooLong
from woqgemm.serving.protocol import Refusal, error_body
from woqgemm.serving.replies import Reply
from woqgemm.serving.scheduler import Scheduler

if TYPE_CHECKING:
    from woqgemm.serving.embeddings import Embedder

WAITING_FOR_A_SLOT = 8  # requests, at most, for each slot


class Server:
    """`app` is its ASGI application, for a model that either generates or embeds."""

    def __init__(self, name: str, engine: "Scheduler | Embedder") -> None:
        self._name = name.encode(
            errors="replace"
        ).decode()  # a path need not be UTF-8, as JSON must
        self._engine = engine
        self._capacity = (1 + WAITING_FOR_A_SLOT) * engine.slots
        self._most_bytes = max(1 << 20, 32 * engine.context)
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._started = int(time.time())
        if isinstance(engine, Scheduler):
            self._completions = Completions(engine, self._capacity)
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/v1/completions", self._complete, methods=["POST"]),
                Route("/v1/embeddings", self._embed, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/health", self._health),
            ],
            exception_handlers=dict.fromkeys((Refusal, HTTPException, ValueError), _refused),
        )

    def work(self) -> None:
        """Runs the model until `stop`. OpenMP keeps a team for each thread that has used it, and
        stops spinning once the teams outnumber the CPUs; so call it where the model was loaded.
        """
        is_busy = False
        while True:
            while not (is_busy and self._jobs.empty()):
                try:  # Ctrl-C ends no wait if its signal goes to another thread
                    job = self._jobs.get(timeout=0.25)
                except queue.Empty:
                    continue
                if job is None:
                    return
                job()
                is_busy = True
            is_busy = isinstance(self._engine, Scheduler) and self._engine.step()

    def stop(self) -> None:
        self._jobs.put(None)

    def _load(self) -> dict[str, int]:
        if isinstance(self._engine, Scheduler):
            return {"running": len(self._engine.running), "waiting": len(self._engine.waiting)}
        return {"running": 0, "waiting": self._jobs.qsize()}

    def _admit(self, count: int) -> None:
        if (load := sum(self._load().values())) + count > self._capacity:
            raise Refusal(429, f"{load} requests are running or waiting; try again later")

    async def _models(self, request: Request) -> Response:
        card = {"id": self._name, "object": "model", "created": self._started}
        return JSONResponse({"object": "list", "data": [card | {"owned_by": "woqgemm"}]})

    async def _health(self, request: Request) -> Response:
        return JSONResponse(self._load())

    async def _complete(self, request: Request) -> Response:
        if not isinstance(self._engine, Scheduler):
            raise Refusal(404, f"{self._name} only embeds; use /v1/embeddings")
        data = await self._read(request)
        body: protocol.Completion
        if "/chat/" in request.url.path:
            body = chat = protocol.parse(protocol.ChatCompletion, data)
            requests = await run_in_threadpool(self._completions.of_chat, chat)
        else:
            body = text = protocol.parse(protocol.TextCompletion, data)
            requests = await run_in_threadpool(self._completions.of_text, text)
        self._admit(len(requests))
        reply = Reply(self._name, body, requests, self._completions.token_bytes)
        self._engine.waiting.extend(requests)
        self._jobs.put(lambda: None)  # wakes the model's thread
        return reply

    async def _embed(self, request: Request) -> Response:
        if isinstance(self._engine, Scheduler):
            raise Refusal(404, f"POST /v1/embeddings needs an encoder, and {self._name} generates")
        body = protocol.parse(protocol.Embedding, await self._read(request))
        self._admit(1)
        result: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._jobs.put(functools.partial(_fulfil, result, self._engine.embed, body))
        return JSONResponse(await asyncio.wrap_future(result) | {"model": self._name})

    async def _read(self, request: Request) -> bytes:
        # A web page may post any other type to a local address without the browser asking first.
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind != "application/json":
            raise Refusal(415, f"Content-Type is {kind or 'missing'}; it must be application/json")
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._most_bytes:
                    raise Refusal(413, f"the body has more than {self._most_bytes} bytes")
        except ClientDisconnect:
            raise Refusal(400, "the body ended early") from None
        return bytes(body)


def _fulfil(result: "concurrent.futures.Future[Any]", job: Callable[..., Any], *args: Any) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(job(*args))
        except Exception as error:
            result.set_exception(error)


def _refused(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    elif isinstance(error, ValueError):
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        error = Refusal(400, str(error), code)
    return JSONResponse(error_body(error.status, str(error), error.code), error.status)


@contextlib.contextmanager
def listening(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    options: dict[str, Any] = {"ws": "none", "lifespan": "off", "timeout_graceful_shutdown": 0.1}
    server = uvicorn.Server(uvicorn.Config(app, http=ClosingWhenIdle, log_level="error", **options))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        for connection in list(server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        server.should_exit = True
        thread.join()
