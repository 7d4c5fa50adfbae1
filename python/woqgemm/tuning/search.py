"""Finds the fastest candidate plan, and tells a real gain from noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from woqgemm.measuring.limits import Probes
from woqgemm.measuring.timing import Unavailable, interleave
from woqgemm.tuning.native import Plan
from woqgemm.tuning.trial import Trial

_FINALISTS = 3
_LEAST_GAIN = 1.02
_SIGNIFICANCE = 0.02


@dataclass(frozen=True)
class Verdict:
    challenger: Plan | None  # the fastest of the others
    seconds: float  # of the default plan
    speedup: float  # of the challenger
    wins: bool


def beats_noise(speedups: Sequence[float]) -> bool:
    """A sign test on paired rounds, which assumes nothing about the shape of the noise."""
    rounds, wins = len(speedups), sum(speedup > 1 for speedup in speedups)
    by_luck = sum(math.comb(rounds, more) for more in range(wins, rounds + 1)) / (1 << rounds)
    return by_luck <= _SIGNIFICANCE and statistics.median(speedups) >= _LEAST_GAIN


def search(trial: Trial, plans: Sequence[Plan], rounds: int) -> Verdict:
    """Lets the fastest plan challenge the first for `rounds` rounds."""
    default, *others = plans
    field = [(trial.timer(plan), plan) for plan in others]
    # Noise only ever adds time, so of a few samples the least says most.
    for samples, keep in ((max(rounds // 4, 1), _FINALISTS), (rounds // 2, 1)):
        if len(field) > keep:
            interleave([timer for timer, _ in field], 0, samples)
            field = sorted(field, key=lambda entry: min(entry[0].samples))[:keep]

    # The final has new samples: those that picked the challenger were lucky ones.
    timers = [trial.timer(plan) for plan in (default, *(plan for _, plan in field))]
    interleave(timers, 0, rounds)
    speedups = [a / b for a, b in zip(timers[0].samples, timers[-1].samples, strict=True)]
    seconds = statistics.median(timers[0].samples)
    challenger = field[0][1] if field else None
    return Verdict(challenger, seconds, statistics.median(speedups), beats_noise(speedups))


def is_ranked(host: dict[str, Any]) -> bool:
    """Whether the built-in ranking of the engines was measured on such a CPU."""
    return bool(host["measured"])


def measure_peaks(engines: Sequence[str]) -> dict[str, int]:
    """MFLOP/s of one core in registers, for the engines that have a probe."""
    try:
        probes = Probes(0)
    except Unavailable:
        return {}
    timers = {engine: timer for engine in engines if (timer := probes.peak(engine, 1))}
    interleave(list(timers.values()), 0, 9)
    return {engine: round(1e-6 / min(timer.samples)) for engine, timer in timers.items()}
