"""What the harness needs from anything that it times."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from woqgemm.bench.layer import Layer, ceil_div
from woqgemm.bench.settings import DTYPES

Weight = TypeVar("Weight")

# Results past these relative errors are wrong, not rounded.
FLOAT_TOLERANCE = 1e-2
INT8_TOLERANCE = 1e-1


class Unavailable(Exception):
    """A contender is not installed, or has no fast path for the problem. The message says which."""


@dataclass(frozen=True)
class Call:
    """A contender made ready for one x and one thread count."""

    # Makes at least that many calls, each on the next copy of the weight; returns how many.
    run: Callable[[int], int]
    result: Callable[[], Tensor]
    kernel: str
    tolerance: float = FLOAT_TOLERANCE
    least_error: float = 0.0  # a smaller error gives away a fallback to other arithmetic
    uses_openmp: bool = True


class Contender(Protocol):
    """Holds the copies of one weight. A call is valid until the next `bind`."""

    def bind(self, x: Tensor, threads: int) -> Call: ...


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name])
    return dtype


def copy_count(nbytes: int, cold_bytes: int) -> int:
    """Enough copies to pass the last cache, but for weights so tiny that it would take ages."""
    return max(1, min(ceil_div(cold_bytes, nbytes), 2048))


def fit(x: Tensor, layer: Layer, dtype: torch.dtype) -> Tensor:
    """Gives a peer x in the type and the width that suit it best, outside its time."""
    return pad(x.to(dtype), (0, layer.k - x.shape[1]))


class Rotation(Generic[Weight]):
    """Copies of a weight, used in turn; the turn carries over from one call to the next."""

    def __init__(self, copies: Iterable[Weight]) -> None:
        self._turn: Iterator[Weight] = itertools.cycle(list(copies))

    def call(
        self, function: Callable[[Weight], Tensor], kernel: str, tolerance: float = FLOAT_TOLERANCE
    ) -> Call:
        last: list[Tensor] = []

        def run(count: int) -> int:
            last.clear()
            for weight in itertools.islice(self._turn, count - 1):
                function(weight)
            last.append(function(next(self._turn)))
            return count

        return Call(run, last.pop, kernel, tolerance)
