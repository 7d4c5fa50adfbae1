"""Times several things in turn, round after round, so that a drifting machine treats all alike."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

_SAMPLE_SECONDS = 0.005  # long against the clock, short against the drift
# Within a model, a layer finds threads awake; on a VM, waking them can take a millisecond.
_WARM_UP_BELOW_SECONDS = 0.03
_LONG_CALL_SECONDS = 0.1  # such a call warms itself up, so the first one counts
_MAX_ROUNDS = 200
SLOW_FACTOR = 3.0


class Unavailable(Exception):
    """What was to be timed is not installed, or has no fast path here. The message says which."""


@dataclass(eq=False)
class Timer:
    """Collects one sample a round: the seconds for a unit of work (a call, a byte, a FLOP)."""

    run: Callable[[int], float]  # repeats that many times, and returns the units done
    pool: str = "OpenMP"  # whose threads it runs on
    is_peer: bool = False
    error_class: float = 0.0  # a peer is slow only against one that is as accurate
    samples: list[float] = field(default_factory=list)
    stopped: bool = False
    _count: int = 1
    _seconds: float = 0.0  # of the last sample
    _last_pool: ClassVar[str] = "OpenMP"

    def _time(self, count: int) -> tuple[float, float]:
        start = time.perf_counter()
        units = self.run(count)
        return time.perf_counter() - start, units

    def sample(self) -> None:
        if self.pool != Timer._last_pool:
            _wait_for_idle_threads()
        Timer._last_pool = self.pool
        if not self.samples:
            seconds, units = self._time(1)
            if seconds >= _LONG_CALL_SECONDS:
                self._seconds = seconds
                self.samples.append(seconds / units)
                return
        elif self._seconds < _WARM_UP_BELOW_SECONDS:
            self.run(math.ceil(self._count / 2))
        self._seconds, units = self._time(self._count)
        while self._seconds < _SAMPLE_SECONDS / 2:
            self._count = math.ceil(self._count * _SAMPLE_SECONDS / self._seconds)
            self._seconds, units = self._time(self._count)
        self.samples.append(self._seconds / units)


def repeating(call: Callable[[], object]) -> Callable[[int], int]:
    """The `run` of a timer whose unit is one call."""

    def run(count: int) -> int:
        for _ in range(count):
            call()
        return count

    return run


def _wait_for_idle_threads() -> None:
    """Lets one thread pool's spinning threads fall asleep before another needs their cores."""
    me = str(threading.get_native_id())
    others = [task / "stat" for task in Path("/proc/self/task").glob("*") if task.name != me]
    deadline = time.perf_counter() + 0.3
    for stat in others:
        with suppress(OSError):  # the thread has ended
            # Polling keeps this core as warm as it is for the other contenders.
            while b") R " in stat.read_bytes() and time.perf_counter() < deadline:
                pass


def _stop_slow_peers(timers: Sequence[Timer]) -> None:
    peers = {timer: statistics.median(timer.samples) for timer in timers if timer.is_peer}
    for timer in peers:
        best = min(s for other, s in peers.items() if other.error_class <= timer.error_class)
        fastest = min(timer.samples)
        enough = len(timer.samples) >= 3 or fastest >= _LONG_CALL_SECONDS
        timer.stopped |= enough and fastest > SLOW_FACTOR * best


def interleave(
    timers: Sequence[Timer], seconds: float, min_rounds: int, *, keep_slow: bool = True
) -> None:
    """Adds rounds until each timer has `min_rounds` samples and the time is up."""
    end = time.perf_counter() + seconds
    for done in range(_MAX_ROUNDS + min_rounds):
        start = time.perf_counter()
        # Forwards and backwards in turn, so that a trend favours nobody.
        for timer in timers if done % 2 else reversed(timers):
            if not timer.stopped and len(timer.samples) <= done:
                timer.sample()
        if not keep_slow:
            _stop_slow_peers(timers)
        now = time.perf_counter()
        if done + 1 >= min_rounds and now + (now - start) / 2 > end:
            return
