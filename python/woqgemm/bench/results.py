"""A run's samples, the figures that follow from them, and their JSON file. Imports no torch."""

import json
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from woqgemm import migrations
from woqgemm.core.json_files import read_object

SCHEMA = 2
# Relative L2 errors: about one rounding to bf16, and x rounded to 8 bits by blocks.
ERROR_CLASSES = (3e-3, 3e-2)
ROLES = ("ours", "yardstick", "peer", "ceiling")
_MAX_BYTES = 1 << 30


def spread(samples: Sequence[float]) -> float:
    """Half the distance between the quartiles, as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / 2 / median


def ratios(a: Sequence[float], b: Sequence[float]) -> list[float]:
    """a / b in each round that both took part in, so that the machine's drift cancels."""
    return [x / y for x, y in zip(a, b, strict=False)]


def class_of(error: float) -> float:
    return next((bound for bound in ERROR_CLASSES if error < bound), math.inf)


@dataclass
class Result:
    """A yardstick is woqgemm with one thing changed, and is named "<our variant>: <that thing>"."""

    name: str
    role: str
    kernel: str  # for woqgemm, the engine
    error: float
    samples: list[float]  # seconds a call, one a round
    stopped_early: bool = False
    precision: str | None = None  # for woqgemm

    @property
    def ours(self) -> bool:
        return self.role == "ours"

    @property
    def rivals_under(self) -> float:
        """The error of the peers that it is ranked against."""
        return ERROR_CLASSES[self.precision == "int8"]

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def speed_against(self, other: "Result") -> float:
        return statistics.median(ratios(other.samples, self.samples))


@dataclass
class Case:
    format: str
    group_size: int | None
    dtype: str
    n: int
    k: int
    m: int
    threads: int
    weight_bytes: int  # codes, scales and zeros
    zeros: bool = False
    swept: bool = False  # whether all M of this shape shared their rounds
    results: list[Result] = field(default_factory=list)
    bandwidth: list[float] = field(default_factory=list)  # bytes a second, one a round
    peaks: dict[str, list[float]] = field(default_factory=dict)  # FLOP/s by engine, one a round
    absent: dict[str, str] = field(default_factory=dict)  # contender -> why it was not timed
    wrong: dict[str, str] = field(default_factory=dict)  # contender -> how its result was wrong

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def kind(self) -> str:
        return f"{weight_kind(self.format, self.group_size, self.zeros)}, {self.dtype} x"

    @property
    def where(self) -> str:
        return f"{self.n}x{self.k} M={self.m}"

    @property
    def label(self) -> str:
        return f"{self.kind}, {self.where}, {thread_text(self.threads)}"

    def best_peer(self, ours: Result, *, any_class: bool = False) -> Result | None:
        """The peer of its error class against which one of our results does worst."""
        bound = math.inf if any_class else ours.rivals_under
        peers = [r for r in self.results if r.role == "peer" and r.error < bound]
        # One that was stopped early has few samples, and is far behind another.
        return min(peers, key=lambda p: (p.stopped_early, ours.speed_against(p)), default=None)

    def yardsticks(self, ours: Result) -> dict[str, Result]:
        named = ((r.name.partition(": "), r) for r in self.results if r.role == "yardstick")
        return {change: r for (variant, _, change), r in named if variant == ours.name}

    def read_shares(self, result: Result) -> list[float]:
        """The share of the read limit that it reached in each round."""
        return ratios([self.weight_bytes / rate for rate in self.bandwidth], result.samples)

    def limit(self, result: Result) -> tuple[str, list[float]] | None:
        """What bounds one of our results, and the share of that bound reached in each round."""
        if not self.bandwidth or result.kernel not in self.peaks:
            return None
        floors = {
            "memory": [self.weight_bytes / rate for rate in self.bandwidth],
            "peak": [self.flops / rate for rate in self.peaks[result.kernel]],
        }
        bound = max(floors, key=lambda name: statistics.median(floors[name]))
        return bound, ratios(floors[bound], result.samples)


@dataclass
class Packing:
    format: str
    group_size: int | None
    n: int
    k: int
    threads: int
    weight_bytes: int
    packed_bytes: int
    pack: list[float]  # seconds, one a round
    memcpy: list[float]
    zeros: bool = False


@dataclass
class Report:
    machine: str
    versions: dict[str, str]
    missing: dict[str, str] = field(default_factory=dict)  # peer or probes -> why
    cases: list[Case] = field(default_factory=list)
    packing: list[Packing] = field(default_factory=list)
    call_overhead: dict[str, float] = field(default_factory=dict)  # seconds at M=1, N=K=64


def weight_kind(format: str, group_size: int | None, zeros: bool) -> str:
    groups = f"group {group_size}" if group_size else "per channel"
    return f"{format} {groups}{' with zeros' * zeros}"


def thread_text(threads: int) -> str:
    return f"{threads} thread{'s' * (threads != 1)}"


def save(report: Report, path: Path) -> None:
    """Replaces the file in one step, so that an interrupted run leaves its last whole report."""
    text = json.dumps({"schema": SCHEMA, **asdict(report)}, allow_nan=False) + "\n"
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _require_positive(name: str, values: Sequence[Any]) -> None:
    if not values or not all(math.isfinite(value) and value > 0 for value in values):
        raise ValueError(f"{name} must be positive numbers")


def _read_case(fields: dict[str, Any]) -> Case:
    case = Case(**{**fields, "results": [Result(**result) for result in fields["results"]]})
    _require_positive("sizes", [case.n, case.k, case.m, case.threads, case.weight_bytes])
    for result in case.results:
        _require_positive("samples", result.samples)
        if result.role not in ROLES or not result.error >= 0:
            raise ValueError(f"{result.name} has role {result.role!r} and error {result.error!r}")
    for rates in (case.bandwidth or [1], *case.peaks.values()):
        _require_positive("limits", rates)
    return case


def load(path: Path) -> Report:
    try:
        fields = read_object(path, most_bytes=_MAX_BYTES)
        if (schema := fields.pop("schema")) not in (1, SCHEMA):
            raise ValueError(f"its schema is {schema!r}, and this version reads 1 and {SCHEMA}")
        for case in fields["cases"] if schema == 1 else ():
            migrations.upgrade_bench_case(case)
        fields["cases"] = [_read_case(case) for case in fields["cases"]]
        fields["packing"] = [Packing(**packing) for packing in fields["packing"]]
        for packing in fields["packing"]:
            _require_positive("packing times", packing.pack)
            _require_positive("memcpy times", packing.memcpy)
        return Report(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a report from `woqgemm bench --json`: {cause}") from None


def merge(reports: Sequence[Report]) -> Report:
    """Joins runs on one machine. Where a case is in several, the last counts."""
    merged = Report(reports[0].machine, {})
    for report in reports:
        merged.versions |= report.versions
        merged.missing |= report.missing
        merged.call_overhead |= report.call_overhead
        merged.packing += report.packing
    merged.cases = list({case.label: case for r in reports for case in r.cases}.values())
    return merged
