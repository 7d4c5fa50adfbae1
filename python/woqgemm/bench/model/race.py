"""Races whole models, in turns, and gives the table."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from woqgemm.bench import table
from woqgemm.bench.model import worker
from woqgemm.bench.model.request import TURNS, Request
from woqgemm.bench.results import ratios, spread
from woqgemm.measuring.timing import Unavailable

_SPIN_SECONDS = 0.02  # OpenMP's threads spin for a few milliseconds after their last work
_T = TypeVar("_T")


@dataclass
class Entrant:
    """A contender, its processes, and its samples in seconds a token."""

    name: str
    maker: str  # see worker.load
    request: Request
    arguments: tuple[Any, ...] = ()
    ranks: int = 1  # with several, each gets their count and its rank as well
    processes: list[ProcessPoolExecutor] = field(default_factory=list)
    note: str = ""
    token_bytes: int = 0
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("woqgemm")

    def call(self, function: Callable[[], _T]) -> list[_T]:
        futures = [process.submit(function) for process in self.processes]
        results = [future.result() for future in futures]
        time.sleep(_SPIN_SECONDS)
        return results

    def start(self, stack: ExitStack) -> None:
        futures = []
        for rank in range(self.ranks):
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.processes.append(stack.enter_context(process))
            place = (self.ranks, rank) if self.ranks > 1 else ()
            arguments = (*self.arguments, *place)
            futures.append(process.submit(worker.load, self.maker, self.request, *arguments))
        stack.callback(self._close)
        self.note, self.token_bytes = [future.result() for future in futures][-1]

    def _close(self) -> None:
        with suppress(BrokenExecutor):
            self.call(worker.close)


@contextmanager
def prepared(entrants: Sequence[Entrant]) -> Iterator[list[Entrant]]:
    """Loads and compiles the contenders, and names the peers that are missing."""
    with ExitStack() as stack:
        ready = []
        for entrant in entrants:
            print(f"Preparing {entrant.name}", file=sys.stderr, flush=True)
            try:
                entrant.start(stack)
                ready.append(entrant)
            except (Unavailable, ImportError, OSError, BrokenExecutor) as error:
                if entrant.is_ours:
                    raise
                print(f"MISSING {entrant.name}: {error}", flush=True)
        yield ready


def race(entrants: Sequence[Entrant], rounds: int) -> None:
    """In a round each reads a prompt; then they take turns to decode a few tokens after it."""

    def in_turn(turn: int) -> Sequence[Entrant]:
        return entrants[::-1] if turn % 2 else entrants  # so that a trend favours nobody

    request = entrants[0].request
    for done in range(rounds if request.decodes else rounds * TURNS):
        for entrant in in_turn(done):
            tokens = entrant.request.batch * request.prompt_tokens
            entrant.prefill.append(max(entrant.call(worker.prefill)) / tokens)
        for turn in range(TURNS * request.decodes):
            for entrant in in_turn(turn):
                entrant.decode.append(max(entrant.call(worker.decode)) / entrant.request.batch)


def describe(entrants: Sequence[Entrant], bytes_a_second: float | None) -> list[str]:
    def speed(entrant: Entrant, phase: str) -> tuple[str, str]:
        if not (own := getattr(entrant, phase)):
            return "", ""
        rate = f"{1 / statistics.median(own):.1f} ±{spread(own):.0%}"
        peers = [getattr(other, phase) for other in entrants if not other.is_ours]
        best = min(peers, key=statistics.median, default=None)
        return rate, "" if best is None else f"{statistics.median(ratios(best, own)):.2f}x"

    def of_limit(entrant: Entrant) -> str:
        if not entrant.token_bytes or not bytes_a_second:
            return ""
        return f"{entrant.token_bytes / statistics.median(entrant.decode) / bytes_a_second:.0%}"

    rows: list[Sequence[str]] = [
        ("", "prefill/s", "lead", "decode/s", "lead", "of read limit", "peak", "")
    ]
    rows += [
        (
            entrant.name,
            *speed(entrant, "prefill"),
            *speed(entrant, "decode"),
            of_limit(entrant),
            f"{sum(entrant.call(worker.peak_bytes)) / 1e6:.0f} MB",
            entrant.note,
        )
        for entrant in entrants
    ]
    return table.grid(rows)
