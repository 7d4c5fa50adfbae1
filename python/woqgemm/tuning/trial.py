"""Runs one layer under given plans, with weights that come from memory and not from a cache."""

import functools
import itertools

import torch
from torch import Tensor

from woqgemm.core.names import DTYPES
from woqgemm.measuring.layer import (
    FLOAT_TOLERANCE,
    INT8_TOLERANCE,
    Reference,
    random_layer,
    random_x,
)
from woqgemm.measuring.limits import copy_count
from woqgemm.measuring.timing import Timer
from woqgemm.tuning import native
from woqgemm.tuning.native import Plan
from woqgemm.tuning.problem import Problem
from woqgemm.weights import QuantizedWeight


class WrongResult(Exception):
    """A plan gave a wrong result, which is a fault of woqgemm or of the machine."""


class ColdWeights:
    """Copies of a random weight for a problem of any M, which together pass the last cache."""

    def __init__(self, problem: Problem, cold_bytes: int) -> None:
        sizes = (problem.group_size or None, problem.n, problem.k)
        self.layer = random_layer(problem.format, *sizes, zeros=problem.zeros)
        self.nbytes = self.layer.nbytes
        source = self.layer.weight()
        if problem.offsets:
            source = QuantizedWeight(
                source.codes,
                source.scales,
                source.format,
                group_size=source.group_size,
                zeros=source.zeros,
                offsets=torch.zeros(source.scales.shape, dtype=torch.bfloat16),
                in_features=problem.k,
            )

        def copy() -> list[Tensor]:
            if problem.storage == "packed":
                return [source.pack().data]
            codes = (
                source.codes.t().contiguous().t() if problem.storage == "columns" else source.codes
            )
            operands = (codes, source.scales, source.zeros, source.offsets)
            return [operand.clone() for operand in operands if operand is not None]

        self._copies = itertools.cycle([copy() for _ in range(copy_count(self.nbytes, cold_bytes))])

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.layer)

    def take(self, count: int) -> list[Tensor]:
        return [operand for copy in itertools.islice(self._copies, count) for operand in copy]


class Trial:
    def __init__(self, problem: Problem, weights: ColdWeights) -> None:
        self._problem = problem
        self._weights = weights
        self._x = random_x(problem.m, problem.k, getattr(torch, DTYPES[problem.dtype]))
        self._y = self._x.new_empty(
            problem.m, problem.n, dtype=getattr(torch, DTYPES[problem.out_dtype or problem.dtype])
        )
        self._results: dict[str, Tensor] = {}  # each engine's first

    def _run(self, plan: Plan, calls: int, split_every_tile: bool) -> float:
        weights = self._weights.take(calls)
        native.run(
            self._problem, plan, weights, self._x, self._y, split_every_tile=split_every_tile
        )
        return calls

    def timer(self, plan: Plan, *, split_every_tile: bool = False) -> Timer:
        """`split_every_tile` forces split-K on, for benchmarks: no table can hold it."""
        return Timer(lambda calls: self._run(plan, calls, split_every_tile))

    def check(self, plan: Plan, *, split_every_tile: bool = False) -> None:
        """Raises WrongResult unless all of y has the bits of the engine's first plan.

        That one is held to float64 on a sample, and in every row and column to the first engine.
        """
        y = self._y.fill_(torch.nan)
        self._run(plan, 1, split_every_tile)
        if plan["engine"] in self._results:
            right = torch.equal(y, self._results[plan["engine"]])
        else:
            limit = INT8_TOLERANCE if self._problem.precision == "int8" else FLOAT_TOLERANCE
            self._results[plan["engine"]] = y.clone()
            first = next(iter(self._results.values())).float()
            squares, scale = (y.float() - first).square(), first.square().mean()
            worst = torch.maximum(squares.mean(0).max(), squares.mean(1).max())
            # One value's rounding can be several times the typical, and a row may be one value.
            close = bool(worst <= (8 * limit) ** 2 * scale)
            right = close and self._weights.reference.error(self._x, y) <= limit
        if not right:
            raise WrongResult(f"{self._problem} came out wrong under the plan {plan}")
