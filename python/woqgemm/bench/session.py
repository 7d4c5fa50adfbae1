"""One run: sets each weight up once, then times every M and thread count on it."""

import itertools
import os
import time
from collections.abc import Iterator

import torch
from torch import Tensor

import woqgemm
from woqgemm import ops
from woqgemm.bench import activations, costs, peers
from woqgemm.bench.contender import torch_dtype
from woqgemm.bench.field import Entry, Field
from woqgemm.bench.results import Case, Report
from woqgemm.bench.settings import Settings, Shape
from woqgemm.codegen.formats import FORMATS
from woqgemm.measuring.layer import random_layer, random_x
from woqgemm.measuring.limits import Probes, last_cache_bytes
from woqgemm.measuring.timing import Timer, Unavailable, interleave

_CASE_SECONDS = 0.5  # without a budget


def _require_memory(settings: Settings, cold_bytes: int) -> None:
    """Refuses a shape at once, where the kernel would kill the process minutes later."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    # The layer, a yardstick, each layout and three for a peer; dense ones take 6 bytes a weight.
    holders = 2 + len(settings.layouts) + 3 * len(set(settings.peers) - {"dense"})
    weight_bytes = holders * max(FORMATS[name].bits for name in settings.formats) / 8
    weight_bytes += 6 * ("dense" in settings.peers)
    for shape in settings.shapes:
        rows = max(shape.ms) * (shape.n + shape.k) * 4
        needed = shape.n * shape.k * weight_bytes + holders * (cold_bytes + rows)
        if needed > installed:
            raise ValueError(
                f"{shape.n}x{shape.k} needs about {needed / 2**30:.0f} GiB of memory, out of "
                f"{installed / 2**30:.0f}; choose fewer --peers or a smaller shape"
            )


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start = time.perf_counter()
        self._dtype = torch_dtype(settings.dtype)
        self._cold = 2 * last_cache_bytes() if settings.cold_bytes is None else settings.cold_bytes
        _require_memory(settings, self._cold)
        versions = {"woqgemm": woqgemm.__version__, "torch": str(torch.__version__)}
        self.report = Report(str(ops.describe_machine()), versions)
        self._makers = peers.find(settings, self.report)
        self._probes: Probes | None = None
        try:
            self._probes = Probes(self._cold)
        except Unavailable as reason:
            self.report.missing["the machine's limits"] = str(reason)
        self._captured = None
        if "captured" in settings.x_sources:
            self._captured = activations.capture_down_proj(settings.capture_model)
        repeats = len(settings.formats) * len(settings.threads)
        self.case_count = repeats * sum(len(shape.ms) for shape in settings.shapes)
        self._granted = 0.0
        self._start_up = time.perf_counter() - self._start

    def run(self) -> Iterator[Case]:
        """Yields each case once it is in `report`."""
        settings, threads_before = self._settings, torch.get_num_threads()
        try:
            with torch.no_grad():
                for format, shape in itertools.product(settings.formats, settings.shapes):
                    torch.set_num_threads(max(settings.threads))
                    yield from self._run_shape(format, shape)
                format, group_size = next(iter(settings.formats.items()))
                self.report.call_overhead = costs.measure_call_overhead(
                    format, group_size, self._dtype, min(0.2, self._case_seconds())
                )
        finally:
            torch.set_num_threads(threads_before)

    def _run_shape(self, format: str, shape: Shape) -> Iterator[Case]:
        settings = self._settings
        layer = random_layer(
            format, settings.formats[format], shape.n, shape.k, zeros=settings.zeros
        )
        field = Field(layer, settings, self._makers, self._cold)
        for threads in settings.threads:
            torch.set_num_threads(threads)
            if "packed" in settings.layouts:
                self.report.packing.append(costs.measure_packing(layer, threads, rounds=3))
            # A peer is bound to one M at a time. Without any, all M share their rounds, and so
            # can be compared with each other.
            for ms in [(m,) for m in shape.ms] if self._makers else [shape.ms]:
                for case in self._run_cases(field, ms, threads):
                    self.report.cases.append(case)
                    yield case

    def _case_seconds(self) -> float:
        """An equal part of what is left, less what set-up and long calls have added so far."""
        if self._settings.budget is None:
            return _CASE_SECONDS
        done, spent = len(self.report.cases), time.perf_counter() - self._start
        part = (self._settings.budget - spent) / max(1, self.case_count - done)
        overrun = (spent - self._start_up - self._granted) / (done + 1)
        # Short calls gain the most from more rounds, so they keep some time whatever happens.
        return max(part - overrun, part / 4, 0.0)

    def _make_x(self, source: str, m: int, k: int) -> Tensor:
        if source == "captured" and self._captured is not None:
            return activations.tile(self._captured, m, k, self._dtype)
        return (activations.heavy_tailed if source == "heavy" else random_x)(m, k, self._dtype)

    def _bind(self, field: Field, m: int, threads: int) -> tuple[Case, list[Entry]]:
        layer = field.layer
        zeros = layer.zeros is not None
        kind = (layer.format, layer.group_size, self._settings.dtype)
        case = Case(
            *kind, layer.n, layer.k, m, threads, layer.nbytes, zeros, swept=not self._makers
        )
        xs = {source: self._make_x(source, m, layer.k) for source in self._settings.x_sources}
        return case, field.bind(case, xs)

    def _run_cases(self, field: Field, ms: tuple[int, ...], threads: int) -> list[Case]:
        bound = [self._bind(field, m, threads) for m in ms]
        seconds, start = len(ms) * self._case_seconds(), time.perf_counter()
        self._granted += seconds
        timed = [pair for case, entries in bound for pair in field.check(case, entries)]
        read, peaks = self._limit_timers([r.kernel for r, _ in timed if r.ours], threads)
        # The probes run next to our calls, which come first.
        timers = [*read, *peaks.values(), *(timer for _, timer in timed)]
        seconds -= time.perf_counter() - start
        interleave(timers, seconds, self._settings.min_rounds, keep_slow=self._settings.keep_slow)
        for result, timer in timed:
            result.stopped_early = timer.stopped
        for case, _ in bound:
            case.bandwidth = [1 / sample for timer in read for sample in timer.samples]
            case.peaks = {engine: [1 / s for s in timer.samples] for engine, timer in peaks.items()}
            field.note_slow_peers(case)
        return [case for case, _ in bound]

    def _limit_timers(
        self, engines: list[str], threads: int
    ) -> tuple[list[Timer], dict[str, Timer]]:
        if self._probes is None:
            return [], {}
        peaks = {engine: self._probes.peak(engine, threads) for engine in engines}
        return [self._probes.read(threads)], {e: timer for e, timer in peaks.items() if timer}
