"""What runs in a contender's process. Each has its own, for its own peak memory and settings."""

import importlib
import random
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from woqgemm.bench.model.request import Contender, Request

_contender: Contender
_request: Request
_random = random.Random(0)


def load(maker: str, request: Request, *arguments: Any) -> tuple[str, int]:
    """Makes the contender `module.Class` and warms it up. Returns its note and token_bytes."""
    global _contender, _request
    module, name = maker.split(".")
    kind = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    _contender, _request = kind(request, *arguments), request
    # Any prompt brings the weights into memory, but a compiler must see the real length.
    whole = _contender.compiles or not request.decodes
    _contender.prefill(_draw(request.prompt_tokens if whole else min(request.prompt_tokens, 16)))
    if request.decodes:
        decode()
    _random.seed(1)
    with suppress(OSError):
        (_process() / "clear_refs").write_text("5")  # the peak is that of running, from here on
    return _contender.note, _contender.token_bytes


def _draw(length: int) -> list[list[int]]:
    vocabulary = range(_request.config["vocab_size"] - 1)
    return [_random.choices(vocabulary, k=length) for _ in range(_request.batch)]


def prefill() -> float:
    return _contender.prefill(_draw(_request.prompt_tokens))


def decode() -> float:
    return _contender.decode([token for (token,) in _draw(1)])


def _server() -> Any:
    return getattr(globals().get("_contender"), "server", None)


def _process() -> Path:
    return Path("/proc", "self" if _server() is None else str(_server().pid))


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (_process() / "status").read_text())[0])


def close() -> None:
    if (server := _server()) is not None:
        server.terminate()
        server.wait()
