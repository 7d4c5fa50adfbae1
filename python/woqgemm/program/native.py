"""The executor's operators. csrc/program/parse.cpp gives the text of a program."""

import contextlib
import json
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from woqgemm import ops

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
HEAD_SIZES = range(16, 513, 16)
MAX_RANK = 5
MATRIX_COLUMNS = 16  # stages.h's kMatrixCols
STEP_KINDS = ("product", "experts", "attention", "append", "top", "loop")


def _define(schema: str) -> Any:
    op = ops.define(schema)
    ops.library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    return op


# All are [batch, heads, positions, size]. csrc/program/attention.h says what it computes.
attend = _define(
    "_attend(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor(a!) out, "
    "float scale, float softcap, bool causal, Tensor? ranges=None) -> ()"
)
_load = _define("_load_program(str text) -> int")
_drop = _define("_drop_program(int program) -> ()")
_run = _define("_run_programs(Tensor calls, bool timed) -> float[]")
_model = _define("_model_programs(Tensor calls, str machine) -> float[]")

_timers: list[Counter[str]] = []


class Program:
    """Steps that the executor runs with no return to Python."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.number: int = _load(text)
        weakref.finalize(self, _drop, self.number).atexit = False


def run(calls: list[int]) -> None:
    """In one parallel region. A call is a program's number, a count, and that many arguments.

    The caller keeps the programs alive, and the memory whose addresses the arguments are.
    """
    seconds = _run._op(torch.frombuffer(array("q", calls), dtype=torch.int64), bool(_timers))
    for timer in _timers:
        timer.update(dict(zip(STEP_KINDS, seconds, strict=True)), regions=1)


def model_steps(calls: list[int], machine: dict[str, Any]) -> list[tuple[str, int, float]]:
    """The kind, the threads and the modelled cycles of each step, on a described machine."""
    found = iter(_model(torch.tensor(calls), json.dumps(machine)))
    return [
        (STEP_KINDS[int(k)], int(n), cycles)
        for k, n, cycles in zip(found, found, found, strict=True)
    ]


@contextlib.contextmanager
def timing() -> Iterator[Counter[str]]:
    """Counts the executor's `regions`, and adds up its seconds for each kind of step."""
    _timers.append(Counter())
    try:
        yield _timers[-1]
    finally:
        _timers.pop()
