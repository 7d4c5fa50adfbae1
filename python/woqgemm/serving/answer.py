"""A request, and its answer as it grows token by token."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from woqgemm.serving.forms import Parser, Parts
from woqgemm.serving.reader import Reader, prepare
from woqgemm.serving.sampling import Sampler
from woqgemm.serving.text import AnswerText


class Logprob(NamedTuple):
    token: int
    value: float
    likeliest: list[tuple[int, float]]


@dataclass
class Delta:
    """What one token adds. The last has a `finish_reason` or an `error`."""

    parts: Parts = field(default_factory=Parts)
    logprob: Logprob | None = None
    finish_reason: str | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Request:
    """What is left out comes from the model's generation config."""

    prompt: list[int]
    emit: Callable[[Delta], None] = lambda delta: None
    max_tokens: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of `generate`
    processors: list[Any] = field(default_factory=list)
    seed: int | None = None
    stops: list[str] = field(default_factory=list)
    ignores_end: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to list
    parser: Parser | None = None
    history: int | None = None  # of a chat: the prompt's tokens before the assistant's turn
    is_cancelled: bool = False
    cached_tokens: int = 0  # of the prompt, which were not read again
    answer_tokens: int = 0


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, int | str) else list(value or ())


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    ends = [*_listed(model.generation_config.eos_token_id), *_listed(tokenizer.eos_token_id)]
    size = model.config.get_text_config(decoder=True).vocab_size
    return [token for token in dict.fromkeys(ends) if 0 <= token < size]


class Answer:
    def __init__(
        self, request: Request, model: Any, tokenizer: Any, special: dict[int, str], context: float
    ) -> None:
        own, prompt = model.generation_config, request.prompt
        start = 1 if model.config.is_encoder_decoder else len(prompt)
        own_most = own.max_new_tokens or max((own.max_length or 0) - start, 0)
        most = int(min(request.max_tokens or own_most or math.inf, context - start, 2**31))
        ends = end_tokens(model, tokenizer)
        settings = {"eos_token_id": ends or None, "logits_processor": request.processors}
        prepared = prepare(model, prompt, most, **settings | request.settings)

        self.request, self.reader = request, Reader(model, prepared)
        self.prompt_length = len(prepared.tokens)
        self.final_length = self.prompt_length + most
        self.is_finished = False
        self._ends = [] if request.ignores_end else ends
        self._deadline = time.monotonic() + (own.max_time or math.inf)
        self._sampler = Sampler(prepared.processors, prepared.config, request.seed)
        stops = [*request.stops, *_listed(own.stop_strings)]
        continues = request.history is None and not model.config.is_encoder_decoder
        self._text = AnswerText(tokenizer, prompt if continues else [], stops)
        needed = [*stops, request.parser.markers] if request.parser else stops
        self._hidden = {t for t, text in special.items() if not any(text in n for n in needed)}

    @property
    def unread(self) -> int:
        """Tokens of the prompt."""
        return max(self.prompt_length - self.reader.length, 0)

    def add(self, logits: Tensor) -> int:
        """Chooses the next token, and emits what it adds."""
        request, parser = self.request, self.request.parser
        token = self._sampler.choose(self.reader.ids(), logits)
        self.reader.tokens.append(token)
        request.answer_tokens += 1
        delta, is_end = Delta(), token in self._ends
        text = "" if is_end or token in self._hidden else self._text.add(token)
        if is_end or self._text.stopped:
            delta.finish_reason = "stop"
        elif len(self.reader.tokens) >= self.final_length or time.monotonic() > self._deadline:
            delta.finish_reason = "length"
        if delta.finish_reason:
            text += self._text.finish()
        delta.parts = parser.feed(text, bool(delta.finish_reason)) if parser else Parts(text)
        if parser and (parser.is_full or (parser.calls and delta.finish_reason == "stop")):
            delta.finish_reason = "tool_calls"
        if request.logprobs is not None and not is_end:
            delta.logprob = _logprob(logits, token, request.logprobs)
        self.is_finished = delta.finish_reason is not None
        request.emit(delta)
        return token


def _logprob(logits: Tensor, token: int, count: int) -> Logprob:
    """The model's own, before any penalty, filter or temperature."""
    values = logits.float().log_softmax(0).clamp(min=-9999)  # JSON has no infinity
    top = values.topk(min(count, len(values)))
    likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return Logprob(token, float(values[token]), likeliest)
