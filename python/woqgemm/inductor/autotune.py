"""Under max-autotune, times our plans against ATen and oneDNN on weights that no cache holds.

The weights are stand-ins of the same shapes: a graph's own are not there at compile time.
"""

import contextlib
import dataclasses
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
from woqgemm.codegen import FORMATS, templates_digest
from woqgemm.measuring.limits import last_cache_bytes
from woqgemm.measuring.timing import Timer, interleave, repeating

from .dequantization import Operand
from .job import WEIGHT_OPERANDS, Job, Layer, TunedPlan
from .match import Linear
from .nodes import value
from .runtime import BoundJob

OURS, ATEN, ONEDNN = "woqgemm", "ATen", "oneDNN"

_SECONDS = 0.5  # for one shape, unless the fewest rounds take longer
_MIN_ROUNDS = 3
_MAX_COPIES = 512
# A rival must be this much faster than the planner's choice: less may be noise.
_MARGIN = 1.05


@dataclass(frozen=True)
class _Question:
    """All that the timings depend on, so that layers of one shape are timed once."""

    job: Job
    x_dtype: str
    m: int
    threads: int
    packed: bool
    transposed: bool
    freezing: bool
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    winner: str = OURS
    plan: TunedPlan | None = None
    reason: str = ""


def choose(siblings: Sequence[Linear], *, freezing: bool) -> Verdict:
    first = siblings[0]
    rows = value(first.x).numel() // first.job.k
    m = rows if isinstance(rows, int) else rows.node.hint
    if not m or "g_idx" in first.operands:
        return Verdict()
    layers = tuple(Layer("", 0, s.n, tuple(sorted(s.operands.keys() - {"bias"}))) for s in siblings)
    codes = first.operands.get("codes")
    question = _Question(
        dataclasses.replace(first.job, layers=layers),
        str(value(first.x).dtype).removeprefix("torch."),
        int(m),
        torch.get_num_threads(),
        packed=freezing or codes is None,
        transposed=isinstance(codes, Operand) and codes.is_transposed(),
        freezing=freezing,
        # A peer replaces the kernel for every M, so it competes only where M is fixed.
        peers=_peers(siblings) if isinstance(rows, int) else (),
    )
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
    plans = {name: time for name, time in seconds.items() if name.isdigit()}
    best = min(plans, key=lambda name: plans[name] * (1 if name == "0" else _MARGIN))
    peers = {name: time for name, time in seconds.items() if name not in plans}
    times = {OURS: plans[best], **peers}
    figures = ", ".join(f"{name} {1e3 * time:.3g} ms" for name, time in times.items())
    winner = min(times, key=lambda name: times[name] * (1 if name == OURS else _MARGIN))
    if winner != OURS:
        return Verdict(winner, reason=f"{winner} is faster at M = {question.m} ({figures})")
    reason = f"fastest of {len(plans)} plans at M = {question.m} ({figures})"
    return Verdict(OURS, TunedPlan(question.m, question.threads, int(best), reason))


def _remembered_timings(question: _Question) -> dict[str, float]:
    """Timing again would give another graph now and then, and so a compilation on a warm start."""
    with _disable_current_modes():
        machine = ops.describe_machine()
    key = repr((question, machine, torch.__version__, templates_digest()))
    path = Path(cache_dir(), "woqgemm", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        seconds = {name: float(time) for name, time in json.loads(path.read_text()).items()}
        if "0" in seconds and all(name.isdigit() or name in question.peers for name in seconds):
            return seconds
    with _disable_current_modes(), torch.no_grad(), torch.device("cpu"):
        seconds = _measure(question)
    with contextlib.suppress(OSError):
        write_atomic(str(path), json.dumps(seconds), make_dirs=True)
    return seconds


def _stand_in(job: Job, layer: Layer, generator: torch.Generator) -> dict[str, Tensor]:
    format = FORMATS[job.format]
    group_size = job.group_size or format.group_size or job.k
    shape = (layer.n, -(-job.k // group_size))
    size = (layer.n, format.code_bytes(job.k))
    codes = torch.randint(256, size, dtype=torch.uint8, generator=generator)
    if format.block:
        # Bytes of this form make halves and E4M3s that are normal.
        scales = torch.ones(layer.n, int(format.takes_scales))
        return {"codes": codes & 0x1F | 0x20, "scales": scales}
    weight = {"codes": codes.view(torch.int8) if format.signed_codes else codes}
    weight["scales"] = torch.full(shape, 0.01, dtype=torch.bfloat16)
    if format.e8m0_scales:
        weight["scales"] = torch.full(shape, 120, dtype=torch.uint8)
    if "zeros" in layer.operands:
        weight["zeros"] = torch.ones(shape, dtype=torch.int8)
    if "offsets" in layer.operands:
        weight["offsets"] = weight["scales"].clone()
    return weight


def _copies(weights: Sequence[dict[str, Tensor]]) -> list[list[dict[str, Tensor]]]:
    """Enough to push each one out of the last cache before its turn comes again."""
    size = sum(tensor.nbytes for weight in weights for tensor in weight.values())
    count = min(2 * last_cache_bytes() // size + 1, _MAX_COPIES)
    return [[{k: t.clone() for k, t in w.items()} for w in weights] for _ in range(count)]


def _contenders(question: _Question) -> dict[str, Callable[[], object]]:
    job, generator = question.job, torch.Generator().manual_seed(0)
    x = torch.randn(question.m, job.k, generator=generator).to(getattr(torch, question.x_dtype))
    plain = [_stand_in(job, layer, generator) for layer in job.layers]
    layout = (job.format, job.group_size, job.k)

    def pack(weight: dict[str, Tensor]) -> dict[str, Tensor]:
        if question.packed:
            return {"packed": ops.pack(*map(weight.get, WEIGHT_OPERANDS), *layout)}
        codes = weight["codes"]
        return {**weight, "codes": codes.t().contiguous().t() if question.transposed else codes}

    def dense(weight: dict[str, Tensor]) -> Tensor:
        result: Tensor = ops.dequantize(*map(weight.get, WEIGHT_OPERANDS), *layout, None, x.dtype)
        return result

    def aten(weight: dict[str, Tensor]) -> object:
        if job.aten_order:
            return torch._weight_int4pack_mm_for_cpu(
                x, weight["codes"], job.group_size, weight["p"]
            )
        return torch._weight_int8pack_mm(x, weight["codes"], weight["p"])

    def aten_operands(weight: dict[str, Tensor]) -> dict[str, Tensor]:
        scales = weight["scales"].to(x.dtype)
        parameters = torch.stack([scales.t()] * 2, dim=-1) if job.aten_order else scales.flatten()
        return {"codes": weight["codes"], "p": parameters}

    def onednn(weight: dict[str, Tensor]) -> object:
        matrix = weight["dense"] if question.freezing else dense(weight)
        return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")

    def peer(
        call: Callable[[dict[str, Tensor]], object], weights: Sequence[dict[str, Tensor]]
    ) -> Callable[[], object]:
        turns = itertools.cycle(_copies(weights))
        return lambda: [call(weight) for weight in next(turns)]

    bound = [BoundJob(job, x, copy) for copy in _copies([pack(weight) for weight in plain])]
    turns = itertools.cycle(bound)

    def ours(candidate: int) -> Callable[[], object]:
        return lambda: next(turns).run(candidate)

    contenders = {str(index): ours(index) for index in range(bound[0].count_candidates())}
    if ATEN in question.peers:
        contenders[ATEN] = peer(aten, [aten_operands(weight) for weight in plain])
    if ONEDNN in question.peers and _onednn_takes(x.dtype):
        frozen = [{"dense": dense(weight)} for weight in plain] if question.freezing else plain
        contenders[ONEDNN] = peer(onednn, frozen)
    return contenders


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def _measure(question: _Question) -> dict[str, float]:
    """The median seconds a call, for each candidate's number and each peer's name."""
    # As a peer, each is dropped early if it is hopeless.
    timers = {
        name: Timer(repeating(call), is_peer=True) for name, call in _contenders(question).items()
    }
    interleave(list(timers.values()), _SECONDS, _MIN_ROUNDS, keep_slow=False)
    return {name: statistics.median(timer.samples) for name, timer in timers.items()}
