"""Finds where woqgemm got slower than in an earlier report."""

import math
import statistics
from dataclasses import dataclass

from woqgemm.bench.results import Case, Report, Result, ratios, spread

# Two runs of one build differ by this much even when each is steady: pages and heaps fall anew.
_NOISE_FLOOR = 0.05


@dataclass(frozen=True)
class Change:
    label: str
    slowdown: float  # new time / old time
    noise: float
    against: str

    @property
    def is_regression(self) -> bool:
        return self.slowdown > 1 + self.noise


def _change(old_case: Case, old: Result, new_case: Case, new: Result) -> Change:
    """Measures both runs against one and the same probe, since the machine's speed drifts."""
    against, before, after = "the clock", old.samples, new.samples
    if limit := old_case.limit(old):
        rates = [
            case.bandwidth if limit[0] == "memory" else case.peaks.get(old.kernel, [])
            for case in (old_case, new_case)
        ]
        if all(rates):
            against = f"the {limit[0]} limit"
            before = ratios(before, [1 / rate for rate in rates[0]])
            after = ratios(after, [1 / rate for rate in rates[1]])
    noise = _NOISE_FLOOR + 2 * math.hypot(spread(before), spread(after))
    slowdown = statistics.median(after) / statistics.median(before)
    return Change(f"{new.name}, {new_case.label}", slowdown, noise, against)


def changes(old: Report, new: Report) -> list[Change]:
    earlier = {(c.label, r.name): (c, r) for c in old.cases for r in c.results if r.ours}
    found = [
        _change(*earlier[case.label, result.name], case, result)
        for case in new.cases
        for result in case.results
        if result.ours and (case.label, result.name) in earlier
    ]
    if not found:
        raise ValueError("the two reports have no shape, format and thread count in common")
    return found


def describe(found: list[Change]) -> str:
    lines = [
        f"SLOWER {c.label}: {c.slowdown - 1:+.0%} against {c.against} (noise {c.noise:.0%})"
        for c in found
        if c.is_regression
    ]
    mean = statistics.geometric_mean(c.slowdown for c in found)
    total = f"{len(lines)} of {len(found)} got slower beyond the noise"
    return "\n".join([*lines, f"{total}; time changed by {mean - 1:+.1%} in geometric mean"])
