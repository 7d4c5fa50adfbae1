"""A job is the linears that one kernel runs. Graphs hold it as one operator with a JSON spec."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from woqgemm import ops
from woqgemm.codegen import FORMATS
from woqgemm.core import aten_int4, names
from woqgemm.tuning.problem import Problem

T = TypeVar("T")

WEIGHT_OPERANDS = ("codes", "scales", "zeros", "offsets", "g_idx")
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# In the order of woq::DType.
DTYPES = (
    *FLOAT_DTYPES,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
)


@dataclass(frozen=True)
class Layer:
    name: str  # the user's; it is for reports, and never reaches C++
    position: int  # among the linears of its graph
    n: int
    operands: tuple[str, ...]  # of WEIGHT_OPERANDS, "packed" and "bias"


@dataclass(frozen=True)
class TunedPlan:
    """The plan that was timed fastest for `m` rows on `threads` threads."""

    m: int
    threads: int
    candidate: int
    reason: str


@dataclass(frozen=True)
class Job:
    format: str
    k: int
    group_size: int  # 0 is one group a row
    precision: str
    batch_invariant: bool
    out_dtype: str  # an attribute of torch
    aten_order: int = 0  # see aten_int4.py
    layers: tuple[Layer, ...] = ()
    plan: TunedPlan | None = None
    graph: str = ""  # tells the report which entries belong together

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    def problem(self, x_dtype: torch.dtype) -> Problem:
        """What the planner sees of one row, if the weights are packed."""
        short = {name: short for short, name in names.DTYPES.items()}
        operands = {name for layer in self.layers for name in layer.operands}
        return Problem(
            self.format,
            self.group_size or FORMATS[self.format].group_size,
            1,
            max(sum(layer.n for layer in self.layers), 1),
            max(self.k, 1),
            short[dtype_name(x_dtype)],
            self.precision,
            self.batch_invariant,
            torch.get_num_threads(),
            out_dtype=short[self.out_dtype],
            zeros="zeros" in operands,
            offsets="offsets" in operands,
        )

    def split(self, operands: Sequence[T]) -> Iterator[tuple[Layer, dict[str, T]]]:
        """Deals the operator's flat list of operands out to the layers."""
        remaining = iter(operands)
        for layer in self.layers:
            yield layer, {name: next(remaining) for name in layer.operands}

    def tensors(self, operands: Sequence[Tensor]) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
        """As split(), with the codes in the order that the public operators take."""
        for layer, tensors in self.split(operands):
            if self.aten_order and "codes" in tensors:
                tensors["codes"] = aten_int4.to_codes(tensors["codes"], self.aten_order)
            yield layer, tensors

    def prebuilt_call(self, x: T, n: int, operands: Mapping[str, T]) -> tuple[Any, tuple[Any, ...]]:
        """The public operator that computes one layer, and its arguments."""
        layout = (operands.get("bias"), self.format, self.group_size, self.k)
        options = (self.precision, getattr(torch, self.out_dtype), self.batch_invariant)
        if "packed" in operands:
            return ops.linear_packed, (x, operands["packed"], *layout, n, *options)
        return ops.linear, (x, *map(operands.get, WEIGHT_OPERANDS), *layout, *options)


@functools.lru_cache(maxsize=1024)
def decode(spec: str) -> Job:
    fields = json.loads(spec)
    layers = [Layer(**{**row, "operands": tuple(row["operands"])}) for row in fields["layers"]]
    plan = TunedPlan(**fields["plan"]) if fields["plan"] else None
    return Job(**{**fields, "layers": tuple(layers), "plan": plan})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _run(x: Tensor, operands: Sequence[Tensor], spec: str) -> list[Tensor]:
    """Freezing runs this when x is a constant too."""
    job = decode(spec)
    calls = [job.prebuilt_call(x, layer.n, tensors) for layer, tensors in job.tensors(operands)]
    return [op(*arguments) for op, arguments in calls]


def _run_fake(x: Tensor, operands: Sequence[Tensor], spec: str) -> list[Tensor]:
    job = decode(spec)
    dtype = getattr(torch, job.out_dtype)
    return [x.new_empty((*x.shape[:-1], layer.n), dtype=dtype) for layer in job.layers]


def _look_up(operands: Sequence[Tensor], rows: Tensor | None, spec: str) -> Tensor:
    job = decode(spec)
    [(layer, weight)] = job.split(operands)
    layout, dtype = (job.format, job.group_size, job.k), getattr(torch, job.out_dtype)
    if "packed" in weight:
        result = ops.dequantize_packed(weight["packed"], *layout, layer.n, rows, dtype)
    else:
        result = ops.dequantize(*map(weight.get, WEIGHT_OPERANDS), *layout, rows, dtype)
    return cast(Tensor, result)


def _look_up_fake(operands: Sequence[Tensor], rows: Tensor | None, spec: str) -> Tensor:
    job = decode(spec)
    leading = (job.layers[0].n,) if rows is None else rows.shape
    result: Tensor = operands[0].new_empty((*leading, job.k), dtype=getattr(torch, job.out_dtype))
    return result


_library = torch.library.Library("woqgemm_inductor", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """These operators exist only between our passes and the lowering: no saved program has them."""
    name = _library.define(schema)
    _library.impl(name, run, "CPU")
    torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
    return getattr(torch.ops.woqgemm_inductor, name).default


linears = define("linears(Tensor x, Tensor[] operands, str spec) -> Tensor[]", _run, _run_fake)
# Rows of the one layer's weight. With it a package that has a tied embedding needs no operator.
look_up = define(
    "look_up(Tensor[] operands, Tensor? rows, str spec) -> Tensor", _look_up, _look_up_fake
)
