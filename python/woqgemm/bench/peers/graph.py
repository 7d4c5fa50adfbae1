"""Copies of a weight as the nodes of one graph, for runtimes that run nothing but graphs.

The copies share a thread pool and the cost of starting a run, as a model's layers do. Each node has
an input of its own. One that is given no rows returns at once, which is how a run leaves nodes out.
Each copy has its rows in another order: a runtime may keep only one of several equal weights, and
read it from the cache.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from woqgemm.measuring.layer import ceil_div
from woqgemm.measuring.limits import copy_count

# From each node's x and y, makes what runs the graph once.
Prepare = Callable[[list[tuple[Tensor, Tensor]]], Callable[[], object]]


class Nodes:
    def __init__(self, n: int, nbytes: int, cold_bytes: int) -> None:
        rng = np.random.default_rng(0)
        self.orders = [rng.permutation(n) for _ in range(copy_count(nbytes, cold_bytes))]
        self._runs: list[Callable[[], object]] = []
        self._part = self._turn = 0

    def bind(self, x: Tensor, prepare: Prepare) -> None:
        """A run is the whole graph, or a part so long that the idle nodes cost nothing."""
        copies, n = len(self.orders), len(self.orders[0])
        self._part = min(copies, ceil_div(max(10**9, copies * 10**7), 2 * x.numel() * n))
        # A run's first node writes the first y, and its others the second.
        self._x, self._ys = x, torch.zeros(2, len(x), n, dtype=x.dtype)
        self._runs = [
            prepare(list(map(partial(self._operands, first), range(copies))))
            for first in range(0, copies, self._part)
        ]

    def _operands(self, first: int, node: int) -> tuple[Tensor, Tensor]:
        rows = len(self._x) if (node - first) % len(self.orders) < self._part else 0
        return self._x[:rows], self._ys[int(node != first), :rows]

    def run(self, count: int) -> int:
        runs = ceil_div(count, self._part)
        for _ in range(runs):
            self._turn = (self._turn + 1) % len(self._runs)
            self._runs[self._turn]()
        return runs * self._part

    def result(self) -> Tensor:
        return self._ys[0][:, self.orders[self._turn * self._part].argsort()]
