"""Calls the runtime through templates/inductor/abi.h, to ask it for engines and to time plans."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from woqgemm import ops
from woqgemm.codegen import ENGINES, FORMATS
from woqgemm.codegen.engines import Engine
from woqgemm.names import PRECISIONS

from .job import DTYPES, WEIGHT_OPERANDS, Job

_ABI_VERSION = 1
_ERROR_BYTES = 512


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_Matrix = _struct(
    "WoqMatrix",
    data=c_void_p,
    dtype=c_int32,
    **dict.fromkeys(("rows", "cols", "row_stride", "col_stride"), c_int64),
)
_Weight = _struct("WoqWeight", **dict.fromkeys(("packed", *WEIGHT_OPERANDS), _Matrix))
_Layer = _struct(
    "WoqLayer",
    n=c_int64,
    weight_count=c_int32,
    weights=_Weight * 2,
    biases=_Matrix * 2,
    y=c_void_p,
    store=c_void_p,
    context=c_void_p,
)
_Job = _struct(
    "WoqJob",
    x=_Matrix,
    layout=_struct("WoqLayout", format=c_int32, group_size=c_int64, k=c_int64, aten_order=c_int32),
    out_dtype=c_int32,
    precision=c_int32,
    batch_invariant=c_int32,
    layer_count=c_int32,
    layers=POINTER(_Layer),
    stage_count=c_int32,
    stages=c_void_p,
    plan=_struct("WoqPlan", m=c_int64, threads=c_int32, candidate=c_int32),
)
_Runtime = _struct(
    "WoqRuntime",
    run=ctypes.CFUNCTYPE(c_int32, POINTER(_Job), c_char_p),
    dequantize=c_void_p,
    publish_stages=c_void_p,
    find_stages=c_void_p,
    engines=ctypes.CFUNCTYPE(c_int64, POINTER(_Job), c_char_p, c_char_p),
    count_candidates=ctypes.CFUNCTYPE(c_int32, POINTER(_Job), c_char_p),
)


@functools.cache
def _runtime() -> Any:
    entry = ctypes.CDLL(str(ops.LIBRARY_PATH)).woq_runtime
    entry.restype = POINTER(_Runtime)
    table = entry(_ABI_VERSION)
    if not table:
        raise RuntimeError(f"{ops.LIBRARY_PATH} is from another release of woqgemm; build it again")
    return table.contents


def _call(function: Callable[..., int], *args: Any) -> int:
    error = ctypes.create_string_buffer(_ERROR_BYTES)
    result = function(*args, error)
    if result < 0:
        raise ValueError(error.value.decode(errors="replace"))
    return result


def _describe(job: Job, x_dtype: torch.dtype) -> Any:
    """The structure for a job, without its operands."""
    layers = [_Layer(n=layer.n, weight_count=1) for layer in job.layers]
    return _Job(
        x=_Matrix(dtype=DTYPES.index(x_dtype)),
        layout=(FORMATS[job.format].id, job.group_size, job.k, job.aten_order),
        out_dtype=DTYPES.index(getattr(torch, job.out_dtype)),
        precision=PRECISIONS.index(job.precision),
        batch_invariant=job.batch_invariant,
        layer_count=len(layers),
        layers=(_Layer * len(layers))(*layers),
    )


def engines(job: Job, x_dtype: torch.dtype, isa: str | None) -> list[Engine]:
    """Those that the planner picks at some M, on this machine or on one with `isa`."""
    bits = _call(_runtime().engines, _describe(job, x_dtype), isa.encode() if isa else None)
    return [engine for row, engine in enumerate(ENGINES) if bits >> row & 1]


def _matrix(tensor: Tensor) -> Any:
    matrix = tensor if tensor.dim() == 2 else tensor.view(1, -1)
    return _Matrix(matrix.data_ptr(), DTYPES.index(matrix.dtype), *matrix.shape, *matrix.stride())


class BoundJob:
    """A job with real operands, which can run under each of its candidate plans."""

    def __init__(self, job: Job, x: Tensor, weights: Sequence[Mapping[str, Tensor]]) -> None:
        self._operands = (x, weights)  # the structure holds only their addresses
        self._job = _describe(job, x.dtype)
        self._job.x = _matrix(x)
        self._job.plan = (x.shape[0], torch.get_num_threads(), 0)
        self._dtype = getattr(torch, job.out_dtype)
        for index, operands in enumerate(weights):
            matrices = {name: _matrix(tensor) for name, tensor in operands.items()}
            self._job.layers[index].weights[0] = _Weight(**matrices)

    def run(self, candidate: int) -> list[Tensor]:
        self._job.plan.candidate = candidate
        results = self._new_results()
        _call(_runtime().run, self._job)
        return results

    def count_candidates(self) -> int:
        results = self._new_results()
        count = _call(_runtime().count_candidates, self._job)
        del results
        return count

    def _new_results(self) -> list[Tensor]:
        results = []
        for layer in self._job.layers[: self._job.layer_count]:
            results.append(torch.empty(self._job.x.rows, layer.n, dtype=self._dtype, device="cpu"))
            layer.y = results[-1].data_ptr()
        return results
