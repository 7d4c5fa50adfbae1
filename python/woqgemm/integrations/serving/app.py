"""The HTTP side: /v1/chat/completions, /v1/completions, /v1/models and /health."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import jinja2
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from woqgemm.integrations.serving import protocol
from woqgemm.integrations.serving.batching import Batcher
from woqgemm.integrations.serving.protocol import ChatCompletion, Refusal, TextCompletion
from woqgemm.integrations.serving.sampling import Sampler
from woqgemm.integrations.serving.text import AnswerText

WAITING_FOR_A_SLOT = 8  # requests, at most, for each slot


def _error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Answer(Response):
    """One request's answer, whole or as events. It is abandoned if its client hangs up."""

    def __init__(self, server: "Server", body: protocol.Completion, prompt: list[int]) -> None:
        super().__init__()
        self._server, self._body, self._prompt = server, body, prompt
        self._is_chat = isinstance(body, ChatCompletion)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": server.name,
        }
        self._count, self._finish_reason = 0, "length"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering = self._stream(send) if self._body.stream else self._whole(scope, receive, send)
        tasks = [asyncio.create_task(answering), asyncio.create_task(hang_up())]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            self._server.admitted -= 1
            for task in tasks:
                task.cancel()

    async def _pieces(self) -> AsyncGenerator[str, None]:
        body, batcher = self._body, self._server.batcher
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        text = AnswerText(self._server.tokenizer, [] if self._is_chat else self._prompt, stops)
        room = batcher.context - len(self._prompt)
        most = min(body.max_completion_tokens or body.max_tokens or room, room)
        async with aclosing(
            batcher.tokens(self._server.sampler(body, self._prompt), most)
        ) as tokens:
            async for token in tokens:
                self._count += 1
                if token not in batcher.end_tokens and (piece := text.add(token)):
                    yield piece
                if token in batcher.end_tokens or text.stopped:
                    self._finish_reason = "stop"
                    break
        if piece := text.finish():
            yield piece

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._count,
            "total_tokens": len(self._prompt) + self._count,
        }

    def _reply(self, text: str, message: dict[str, str], reason: str | None) -> dict[str, Any]:
        key = "delta" if self._body.stream else "message"
        content = {key: message} if self._is_chat else {"text": text}
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": reason}
        return self._head | {"choices": [choice]}

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            text = "".join([piece async for piece in self._pieces()])
        except RuntimeError as error:
            return await JSONResponse(_error(500, str(error)), 500)(scope, receive, send)
        reply = self._reply(text, {"role": "assistant", "content": text}, self._finish_reason)
        await JSONResponse(reply | {"usage": self._usage()})(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def event(data: dict[str, Any]) -> None:
            body = f"data: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if self._is_chat:
            self._head["object"] = "chat.completion.chunk"
            await event(self._reply("", {"role": "assistant", "content": ""}, None))
        try:
            async with aclosing(self._pieces()) as pieces:
                async for piece in pieces:
                    await event(self._reply(piece, {"content": piece}, None))
        except RuntimeError as error:
            await event(_error(500, str(error)))
        else:
            await event(self._reply("", {}, self._finish_reason))
            if self._body.stream_options and self._body.stream_options.include_usage:
                await event(self._head | {"choices": [], "usage": self._usage()})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


class Server:
    """`app` is its ASGI application."""

    def __init__(self, name: str, model: Any, tokenizer: Any, batcher: Batcher) -> None:
        self.name = name.encode(errors="replace").decode()  # a path need not be UTF-8, as JSON must
        self.tokenizer, self.batcher = tokenizer, batcher
        self.admitted = 0  # requests that are running or waiting
        self._defaults = model.generation_config
        self._vocabulary = model.config.get_text_config().vocab_size
        self._most_bytes = max(1 << 20, 32 * batcher.context)
        self._started = int(time.time())
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/v1/completions", self._complete, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/health", self._health),
            ],
            exception_handlers={Refusal: _refused, HTTPException: _refused},
        )

    def sampler(self, body: protocol.Completion, prompt: list[int]) -> Sampler:
        def setting(name: str, otherwise: float) -> Any:
            values = (getattr(body, name), getattr(self._defaults, name), otherwise)
            return next(value for value in values if value is not None)

        samples = self._defaults.do_sample or body.temperature is not None
        return Sampler(
            prompt,
            temperature=setting("temperature", 1.0) if samples else 0.0,
            top_k=setting("top_k", 0),
            top_p=setting("top_p", 1.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            frequency_penalty=body.frequency_penalty or 0.0,
            presence_penalty=body.presence_penalty or 0.0,
            suppressed=list(self._defaults.suppress_tokens or ()),
            draws=random.Random(body.seed),
        )

    async def _models(self, request: Request) -> Response:
        card = {"id": self.name, "object": "model", "created": self._started, "owned_by": "woqgemm"}
        return JSONResponse({"object": "list", "data": [card]})

    async def _health(self, request: Request) -> Response:
        load = {"running": self.batcher.running, "waiting": self.batcher.waiting}
        return JSONResponse(load, 200 if self.batcher.is_alive else 503)

    async def _complete(self, request: Request) -> Response:
        kind = ChatCompletion if "/chat/" in request.url.path else TextCompletion
        body = protocol.parse(kind, await self._read(request))
        prompt = await run_in_threadpool(self._encode, body)
        if not 0 < len(prompt) < self.batcher.context:
            limit = f"this server takes 1 to {self.batcher.context - 1}"
            code = "context_length_exceeded" if prompt else None
            raise Refusal(400, f"the prompt has {len(prompt)} tokens; {limit}", code)
        if outside := [token for token in prompt if not 0 <= token < self._vocabulary]:
            limit = f"the model has 0 to {self._vocabulary - 1}"
            raise Refusal(400, f"the prompt holds token {outside[0]}; {limit}")
        if self.admitted >= (1 + WAITING_FOR_A_SLOT) * self.batcher.slots:
            raise Refusal(429, f"{self.admitted} requests are running or waiting; try again later")
        self.admitted += 1
        return _Answer(self, body, prompt)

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

    def _encode(self, body: Any) -> list[int]:
        if isinstance(body, TextCompletion):
            given: Any = body.prompt
            given = (
                given[0] if isinstance(given, list) and given and type(given[0]) is str else given
            )
            return list(
                self.tokenizer(given, verbose=False).input_ids if type(given) is str else given
            )
        if self.tokenizer.chat_template is None:
            raise Refusal(400, f"{self.name} has no chat template; use /v1/completions")
        chat = [message.plain() for message in body.messages]
        try:
            encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise Refusal(400, f"the model's chat template refuses the messages: {error}") from None
        return list(encoded["input_ids"])


def _refused(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    return JSONResponse(_error(error.status, str(error), error.code), error.status)
