"""Every contender for one weight: made once, then bound to each x and checked."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from woqgemm.bench import peers
from woqgemm.bench.contender import Call, Contender
from woqgemm.bench.ours import Ours, variant_name
from woqgemm.bench.results import Case, Result, class_of
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import Layer, Reference, random_layer
from woqgemm.measuring.timing import Timer, Unavailable

# From here on every kernel is bound by arithmetic, and a weight's size no longer counts.
_MANY_ROWS = 64
_PEER_WAIT_SECONDS = 0.1  # a call that a hopeless peer is not given
# One row's error is then known to 3%, which is enough to put a peer in its class.
_CHECKED_COLUMNS = 512


@dataclass(frozen=True)
class Entry:
    name: str
    role: str
    x: Tensor
    call: Call
    reference: Reference
    precision: str | None = None


class Field:
    def __init__(self, layer: Layer, settings: Settings, makers: peers.Makers, cold: int) -> None:
        self.layer = layer
        self._reference = Reference(layer, _CHECKED_COLUMNS)
        self._settings, self._cold = settings, cold
        self._ours = {layout: Ours(layer, layout, cold) for layout in settings.layouts}
        self._peers: dict[str, Contender] = {}
        self._absent: dict[str, str] = {}
        self._slow: dict[tuple[str, int], tuple[int, float]] = {}
        for name, make in makers.items():
            try:
                self._peers[name] = make(layer, cold)
            except Unavailable as reason:
                self._absent[name] = str(reason)

    @cached_property
    def _plain_int8(self) -> tuple[Ours, Reference]:
        layer = random_layer("int8", None, self.layer.n, self.layer.k)
        return Ours(layer, "packed", self._cold), Reference(layer)

    def _variant(self, source: str, x: Tensor, layout: str, precision: str) -> Iterator[Entry]:
        """One of our variants, and then the yardsticks that it should keep up with."""
        name, ours = variant_name(precision, layout, source), self._ours[layout]
        yield Entry(name, "ours", x, ours.bind(x, precision), self._reference, precision)
        changes = {}
        if layout == "packed" and len(x) >= _MANY_ROWS and not self.layer.is_per_row_int8:
            changes["per-row int8"] = (*self._plain_int8, x, precision)
        if precision == "auto" and source != "random":
            changes["exact"] = (ours, self._reference, x, "exact")
        if precision == "bf16" and self._settings.dtype != "bf16":
            changes["bf16 x"] = (ours, self._reference, x.bfloat16(), "auto")
        for change, (weights, reference, its_x, its_precision) in changes.items():
            call = weights.bind(its_x, its_precision)
            yield Entry(f"{name}: {change}", "yardstick", its_x, call, reference, its_precision)

    def bind(self, case: Case, xs: dict[str, Tensor]) -> list[Entry]:
        variants = itertools.product(xs.items(), self._ours, self._settings.precisions)
        entries = [e for x, layout, p in variants for e in self._variant(*x, layout, p)]
        case.absent.update(self._absent)
        x = next(iter(xs.values()))
        for name, peer in self._peers.items():
            try:
                self._refuse_if_hopeless(name, case)
                call = peer.bind(x, case.threads)
            except Unavailable as reason:
                case.absent[name] = str(reason)
                continue
            role = "ceiling" if call.is_ceiling else "peer"
            entries.append(Entry(name, role, x, call, self._reference))
        return entries

    def check(self, case: Case, entries: list[Entry]) -> list[tuple[Result, Timer]]:
        """Takes each entry's first sample, and adds those with a right result to the case."""
        timed = []
        for entry in entries:
            call = entry.call
            timer = Timer(call.run, call.pool, is_peer=entry.role == "peer")
            timer.sample()
            error = entry.reference.error(entry.x, call.result())
            timer.error_class = class_of(error)
            if not error <= call.tolerance:
                case.wrong[entry.name] = f"error {error:.1e} is over {call.tolerance:.0e}"
            elif error < call.least_error:
                case.absent[entry.name] = f"error {error:.1e} shows that it left its fast path"
            else:
                result = Result(entry.name, entry.role, call.kernel, error, timer.samples)
                result.precision = entry.precision
                case.results.append(result)
                timed.append((result, timer))
        return timed

    def _refuse_if_hopeless(self, name: str, case: Case) -> None:
        if (name, case.threads) in self._slow:
            m, seconds = self._slow[name, case.threads]
            if seconds * case.m / m > _PEER_WAIT_SECONDS:
                raise Unavailable(f"it was far behind a peer of its error class at M={m}")

    def note_slow_peers(self, case: Case) -> None:
        """With many rows, yet more rows keep the peers' order."""
        for result in case.results if case.m >= _MANY_ROWS else ():
            if result.stopped_early:
                self._slow[result.name, case.threads] = (case.m, result.seconds)
