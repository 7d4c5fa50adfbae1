"""Races whole models: ours, llama.cpp, torchao under stock Inductor, and the float model."""

import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from woqgemm.bench import table
from woqgemm.bench.model import worker
from woqgemm.bench.model.request import TURNS, Request
from woqgemm.bench.results import ratios, spread
from woqgemm.measuring.timing import Unavailable

PEERS = ("ggml", "inductor", "dense")
_SPIN_SECONDS = 0.02  # OpenMP's threads spin for a few milliseconds after their last work
_T = TypeVar("_T")


@dataclass
class Entrant:
    """A contender's process, and its samples in seconds."""

    name: str
    process: ProcessPoolExecutor
    note: str = ""
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        result = self.process.submit(function, *arguments).result()
        time.sleep(_SPIN_SECONDS)
        return result


def _others(
    request: Request, peers: Collection[str], config: dict[str, Any], folder: Path
) -> Iterator[tuple[Any, ...]]:
    """The name of each contender after the first, its class, and that one's arguments."""
    yield "woqgemm, eager", "torch_models.Ours", request, False
    if "ggml" in peers:
        if request.format == "int4" and request.group_size != 32:
            yield "woqgemm, Q4_0's size", "torch_models.Ours", replace(request, group_size=32), True
        # Which attention is faster depends on the CPU and on the phase.
        for name, flash in {"llama.cpp": True, "llama.cpp, no flash": False}.items():
            yield name, "llama_cpp.LlamaCpp", request, config, folder, flash
    if "inductor" in peers:
        yield "torchao, Inductor", "torch_models.Torchao", request
    if "dense" in peers:
        for dtype in dict.fromkeys((request.dtype, "float32")):
            yield f"{dtype}, eager", "torch_models.Float", request, dtype


@contextmanager
def prepared(request: Request, peers: Collection[str]) -> Iterator[list[Entrant]]:
    """Loads and compiles the contenders, ours first, and names those that are missing."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="woqgemm-")))
        entrants: list[Entrant] = []

        def enter(name: str, *arguments: Any) -> dict[str, Any]:
            print(f"Preparing {name}", file=sys.stderr, flush=True)
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            entrant = Entrant(name, stack.enter_context(process))
            config, entrant.note = entrant.call(worker.load, *arguments)
            entrants.append(entrant)
            return config

        config = enter("woqgemm", "torch_models.Ours", request, True)
        for name, *arguments in _others(request, peers, config, folder):
            try:
                enter(name, *arguments)
            except (Unavailable, ImportError, OSError, BrokenExecutor) as error:
                print(f"MISSING {name}: {error}", flush=True)
        yield entrants


def race(entrants: Sequence[Entrant], rounds: int) -> None:
    """In a round each reads the prompt; then they take turns to decode a few tokens after it."""

    def in_turn(turn: int) -> Sequence[Entrant]:
        return entrants[::-1] if turn % 2 else entrants  # so that a trend favours nobody

    for done in range(rounds):
        for entrant in in_turn(done):
            entrant.prefill.append(entrant.call(worker.prefill))
        for turn in range(TURNS - 1):
            for entrant in in_turn(turn):
                entrant.decode.append(entrant.call(worker.decode))
        for entrant in entrants:
            if entrant.name.startswith("woqgemm"):
                entrant.shares.append(entrant.call(worker.decode_with_share))


def describe(request: Request, entrants: Sequence[Entrant]) -> str:
    def speed(tokens: int, theirs: list[float], ours: list[float]) -> tuple[str, str]:
        rate = f"{tokens / statistics.median(theirs):.1f} ±{spread(theirs):.0%}"
        return rate, "" if theirs is ours else f"{statistics.median(ratios(theirs, ours)):.2f}x"

    first = entrants[0]
    rows: list[Sequence[str]] = [
        ("", "decode/s", "lead", "prefill/s", "lead", "first token", "in GEMM", "peak", "")
    ]
    rows += [
        (
            entrant.name,
            *speed(1, entrant.decode, first.decode),
            *speed(request.prompt_tokens, entrant.prefill, first.prefill),
            table.duration(statistics.median(entrant.prefill)),
            f"{statistics.median(entrant.shares):.0%}" if entrant.shares else "",
            f"{entrant.call(worker.peak_bytes) / 1e6:.0f} MB",
            entrant.note,
        )
        for entrant in entrants
    ]
    seeded = f" (seeded, {request.shape['num_hidden_layers']} layers)" if request.shape else ""
    title = (
        f"{request.model}{seeded}, {request.format}, {request.dtype}, {request.precision}, "
        f"{request.threads} threads, a prompt of {request.prompt_tokens} tokens, "
        f"{len(first.prefill)} rounds"
    )
    return "\n".join([title, *table.grid(rows)])


def run(request: Request, peers: Collection[str], rounds: int) -> None:
    with prepared(request, peers) as entrants:
        race(entrants, rounds)
        print(describe(request, entrants))
