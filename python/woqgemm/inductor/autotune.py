"""Under max-autotune, has the tuner find our best plan, and times it against ATen and oneDNN.

The weights are stand-ins of the same shapes: a graph's own are not there at compile time.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils._python_dispatch import _disable_current_modes

from woqgemm import ops
from woqgemm.codegen import templates_digest
from woqgemm.core.names import DTYPES
from woqgemm.graph import job as jobs
from woqgemm.graph.dequantization import Operand
from woqgemm.graph.match import Linear
from woqgemm.graph.nodes import value
from woqgemm.measuring.layer import Layer, random_x
from woqgemm.measuring.limits import copy_count, last_cache_bytes
from woqgemm.measuring.timing import Timer, interleave, repeating
from woqgemm.tuning import native
from woqgemm.tuning.problem import Problem
from woqgemm.tuning.search import search
from woqgemm.tuning.trial import ColdWeights, Trial

OURS, ATEN, ONEDNN = "woqgemm", "ATen", "oneDNN"

_ROUNDS = 9
# A peer must be this much faster: less may be noise.
_MARGIN = 1.05


@dataclass(frozen=True)
class _Question:
    """All that the timings depend on, so that layers of one shape are timed once."""

    problem: Problem
    freezing: bool
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    winner: str = OURS
    plan: jobs.TunedPlan | None = None
    reason: str = ""


def choose(siblings: Sequence[Linear], *, freezing: bool) -> Verdict:
    first = siblings[0]
    rows = value(first.x).numel() // first.job.k
    m = rows if isinstance(rows, int) else rows.node.hint
    if not m or "g_idx" in first.operands:
        return Verdict()
    layers = tuple(jobs.Layer("", 0, s.n, tuple(s.operands)) for s in siblings)
    problem = dataclasses.replace(first.job, layers=layers).problem(value(first.x).dtype)
    problem = dataclasses.replace(problem, m=int(m))
    codes = first.operands.get("codes")
    if codes is not None and not freezing:
        storage = "columns" if isinstance(codes, Operand) and codes.is_transposed() else "rows"
        problem = dataclasses.replace(problem, storage=storage, aten_order=first.job.aten_order)
    # A peer replaces the kernel for every M, so it competes only where M is fixed.
    question = _Question(problem, freezing, _peers(siblings) if isinstance(rows, int) else ())
    return _verdict(question, _remembered_timings(question))


def _peers(siblings: Sequence[Linear]) -> tuple[str, ...]:
    job, x = siblings[0].job, value(siblings[0].x)
    if job.precision != "auto" or job.batch_invariant or getattr(torch, job.out_dtype) != x.dtype:
        return ()
    if job.aten_order:
        return (ATEN,)
    # ATen's int8 kernel has no K tail.
    plain = job.format == "int8" and job.group_size == 0 and job.k % 16 == 0
    plain &= all(s.operands.keys() - {"bias"} == {"codes", "scales"} for s in siblings)
    return (ATEN, ONEDNN) if plain else (ONEDNN,)


def _verdict(question: _Question, seconds: dict[str, float]) -> Verdict:
    [number] = filter(str.isdigit, seconds)
    times = {OURS if name == number else name: time for name, time in seconds.items()}
    figures = ", ".join(f"{name} {1e3 * time:.3g} ms" for name, time in times.items())
    winner = min(times, key=lambda name: times[name] * (1 if name == OURS else _MARGIN))
    m, threads = question.problem.m, question.problem.threads
    if winner != OURS:
        return Verdict(winner, reason=f"{winner} is faster at M = {m} ({figures})")
    reason = f"plan {number} is the fastest at M = {m} ({figures})"
    return Verdict(OURS, jobs.TunedPlan(m, threads, int(number), reason))


def _remembered_timings(question: _Question) -> dict[str, float]:
    """Timing again would give another graph now and then, and so a compilation on a warm start."""
    with _disable_current_modes():
        machine = ops.describe_machine()
    key = repr((question, machine, torch.__version__, templates_digest()))
    path = Path(cache_dir(), "woqgemm", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        seconds = {name: float(time) for name, time in json.loads(path.read_text()).items()}
        if [name.isdigit() for name in seconds if name not in question.peers] == [True]:
            return seconds
    with _disable_current_modes(), torch.no_grad(), torch.device("cpu"):
        seconds = _measure(question)
    with contextlib.suppress(OSError):
        write_atomic(str(path), json.dumps(seconds), make_dirs=True)
    return seconds


def _rotating(operands: Sequence[Tensor], call: Callable[..., object]) -> Timer:
    count = copy_count(sum(operand.nbytes for operand in operands), 2 * last_cache_bytes())
    copies = itertools.cycle([[operand.clone() for operand in operands] for _ in range(count)])
    return Timer(repeating(lambda: call(*next(copies))), is_peer=True)


def _peer_timers(question: _Question, layer: Layer) -> dict[str, Timer]:
    problem, timers = question.problem, {}
    x = random_x(problem.m, problem.k, getattr(torch, DTYPES[problem.dtype]))
    scales = layer.scales.to(x.dtype)
    if ATEN in question.peers and layer.integer_bits == 4:
        timers[ATEN] = _rotating(
            (layer.codes, torch.stack([scales.t()] * 2, dim=-1)),
            lambda codes, both: torch._weight_int4pack_mm_for_cpu(
                x, codes, layer.group_size or layer.k, both
            ),
        )
    elif ATEN in question.peers:
        int8 = functools.partial(torch._weight_int8pack_mm, x)
        timers[ATEN] = _rotating((layer.codes, scales.flatten()), int8)
    if ONEDNN in question.peers and _onednn_takes(x.dtype):

        def dense(codes: Tensor) -> Tensor:
            return dataclasses.replace(layer, codes=codes).weight().dequantize(dtype=x.dtype)

        def onednn(weight: Tensor) -> object:
            matrix = weight if question.freezing else dense(weight)
            return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")

        timers[ONEDNN] = _rotating(
            [dense(layer.codes) if question.freezing else layer.codes], onednn
        )
    return timers


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def _measure(question: _Question) -> dict[str, float]:
    """The median seconds a call, under the number of our best plan and each peer's name."""
    weights = ColdWeights(question.problem, 2 * last_cache_bytes())
    trial, found = (
        Trial(question.problem, weights),
        native.candidates(question.problem, with_table=True),
    )
    verdict = search(trial, found["plans"], _ROUNDS)
    best = found["plans"].index(verdict.challenger) if verdict.wins else 0
    ours = trial.timer(found["plans"][best])
    ours.is_peer = True  # so that a hopeless one is dropped early
    timers = {str(found["numbers"][best]): ours, **_peer_timers(question, weights.layer)}
    interleave(list(timers.values()), 0, _ROUNDS, keep_slow=False)
    return {name: statistics.median(timer.samples) for name, timer in timers.items()}
