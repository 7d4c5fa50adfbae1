"""What runs in a contender's process. Each has its own, for its own peak memory and settings."""

import importlib
import random
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from woqgemm.bench.model.request import TOKENS_A_TURN, Contender, Request

_contender: Contender
_tokens: list[int]


def load(maker: str, request: Request, *arguments: Any) -> tuple[dict[str, Any], str]:
    """Makes the contender `module.Class` and warms it up. Returns its config and its note."""
    global _contender, _tokens
    module, name = maker.split(".")
    _contender = getattr(importlib.import_module(f"{__package__}.{module}"), name)(
        request, *arguments
    )
    vocabulary = range(_contender.config["vocab_size"])
    _tokens = random.Random(0).choices(vocabulary, k=request.prompt_tokens)
    # Any prompt brings the weights into memory, but a compiler must see the real one.
    _checked(_contender.start(_tokens if _contender.compiles else _tokens[:16]))
    decode()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # the peak is that of running, from here on
    return _contender.config, _contender.note


def _checked(logits: Any) -> None:
    if not np.isfinite(logits).all():
        raise ValueError("its logits are not finite")


def prefill() -> float:
    """The seconds from the prompt to the first token."""
    start = time.perf_counter()
    logits = _contender.start(_tokens)
    logits.argmax()
    seconds = time.perf_counter() - start
    _checked(logits)
    return seconds


def _steps() -> float:
    start = time.perf_counter()
    for i in range(TOKENS_A_TURN):
        logits = _contender.step(_tokens[i % len(_tokens)])
        logits.argmax()
    seconds = time.perf_counter() - start
    _checked(logits)
    return seconds


def decode() -> float:
    """The seconds for a token, after one that wakes the threads and refills the caches."""
    _contender.step(_tokens[0])
    return _steps() / TOKENS_A_TURN


def decode_with_share() -> float:
    """The share of a token's time that our products take."""
    ours: Any = _contender
    with ours.timing_products() as products:
        ours.step(_tokens[0])
        products.clear()
        seconds = _steps()
    return float(sum(products)) / seconds


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
