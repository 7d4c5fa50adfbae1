"""Sends the scheduler's deltas to a client in OpenAI's shapes, whole or as events."""

import asyncio
import functools
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from woqgemm.serving.answer import Delta, Logprob, Request
from woqgemm.serving.forms import Parts
from woqgemm.serving.protocol import ChatCompletion, Completion, error_body


class _Failure(Exception):
    pass


class Reply(Response):
    """Its requests are cancelled if the client hangs up."""

    def __init__(
        self, name: str, body: Completion, requests: list[Request], spell: Callable[[int], bytes]
    ) -> None:
        super().__init__()
        self._body, self._requests, self._spell = body, requests, spell
        self._is_chat = isinstance(body, ChatCompletion)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self._call_counts = [itertools.count() for _ in requests]
        self._offsets = [0] * len(requests)
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Delta]] = asyncio.Queue()
        for index, request in enumerate(requests):
            request.emit = functools.partial(self._put, index)

    def _put(self, index: int, delta: Delta) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, delta))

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
            for request in self._requests:
                request.is_cancelled = True
            for task in tasks:
                task.cancel()

    async def _deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        unfinished = len(self._requests)
        while unfinished:
            index, delta = await self._queue.get()
            if delta.error is not None:
                raise _Failure(f"the model failed: {delta.error or type(delta.error).__name__}")
            unfinished -= delta.finish_reason is not None
            yield index, delta

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = [Parts() for _ in self._requests]
        logprobs: list[list[Logprob]] = [[] for _ in self._requests]
        reasons = {}
        try:
            async for index, delta in self._deltas():
                parts[index].extend(delta.parts)
                logprobs[index] += [delta.logprob] if delta.logprob else []
                reasons[index] = delta.finish_reason
        except _Failure as error:
            return await JSONResponse(error_body(500, str(error)), 500)(scope, receive, send)
        choices = [self._choice(i, parts[i], logprobs[i], reasons[i]) for i in sorted(reasons)]
        reply = self._head | {"choices": choices, "usage": self._usage()}
        await JSONResponse(reply)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def event(data: dict[str, Any]) -> None:
            body = f"data: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def chunk(choice: dict[str, Any]) -> None:
            await event(self._head | {"choices": [choice]})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for index in range(len(self._requests) if self._is_chat else 0):
            opening = {"delta": {"role": "assistant", "content": ""}}
            await chunk(self._choice(index, Parts(), [], None) | opening)
        try:
            async for index, delta in self._deltas():
                if delta.parts != Parts() or delta.logprob:
                    logprobs = [delta.logprob] if delta.logprob else []
                    await chunk(self._choice(index, delta.parts, logprobs, None))
                if delta.finish_reason:
                    await chunk(self._choice(index, Parts(), [], delta.finish_reason))
        except _Failure as error:
            await event(error_body(500, str(error)))
        else:
            if self._body.stream_options and self._body.stream_options.include_usage:
                await event(self._head | {"choices": [], "usage": self._usage()})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _usage(self) -> dict[str, Any]:
        firsts = self._requests[:: self._body.n or 1]
        prompt = sum(len(request.prompt) for request in firsts)
        answer = sum(request.answer_tokens for request in self._requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }

    def _choice(
        self, index: int, parts: Parts, logprobs: list[Logprob], reason: str | None
    ) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": reason}
        if not self._is_chat:
            listed = self._text_logprobs(index, logprobs) if logprobs else None
            return choice | {"text": parts.content, "logprobs": listed}
        if logprobs:
            choice["logprobs"] = {"content": [self._chat_logprob(entry) for entry in logprobs]}
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            | ({"index": next(self._call_counts[index])} if self._body.stream else {})
            for call in parts.calls
        ]
        fields = {
            "content": parts.content,
            "reasoning_content": parts.reasoning,
            "tool_calls": calls,
        }
        message = {name: value for name, value in fields.items() if value}
        if self._body.stream:
            return choice | {"delta": message}
        return choice | {
            "message": {"role": "assistant", "content": None if calls else ""} | message
        }

    def _text(self, token: int) -> str:
        return self._spell(token).decode(errors="backslashreplace")

    def _chat_logprob(self, entry: Logprob) -> dict[str, Any]:
        def described(token: int, value: float) -> dict[str, Any]:
            return {"token": self._text(token), "logprob": value, "bytes": list(self._spell(token))}

        top = [described(*pair) for pair in entry.likeliest]
        return described(entry.token, entry.value) | {"top_logprobs": top}

    def _text_logprobs(self, index: int, entries: list[Logprob]) -> dict[str, Any]:
        texts = [self._text(entry.token) for entry in entries]
        *offsets, end = itertools.accumulate(map(len, texts), initial=self._offsets[index])
        self._offsets[index] = end
        return {
            "tokens": texts,
            "token_logprobs": [entry.value for entry in entries],
            "top_logprobs": [{self._text(t): v for t, v in entry.likeliest} for entry in entries],
            "text_offset": offsets,
        }
