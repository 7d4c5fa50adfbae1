"""What the harness needs from anything that it times."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from woqgemm.core.names import DTYPES
from woqgemm.measuring.layer import FLOAT_TOLERANCE, Layer

Weight = TypeVar("Weight")


@dataclass(frozen=True)
class Call:
    """A contender made ready for one x and one thread count."""

    # Makes at least that many calls, each on the next copy of the weight; returns how many.
    run: Callable[[int], int]
    result: Callable[[], Tensor]
    kernel: str
    tolerance: float = FLOAT_TOLERANCE
    least_error: float = 0.0  # a smaller error gives away a fallback to other arithmetic
    pool: str = "OpenMP"  # whose threads it runs on
    is_ceiling: bool = False  # too coarse to be ranked against: it shows what the CPU can do


class Contender(Protocol):
    """Holds the copies of one weight. A call is valid until the next `bind`."""

    def bind(self, x: Tensor, threads: int) -> Call: ...


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name])
    return dtype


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
