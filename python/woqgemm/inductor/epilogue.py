"""Turns the pointwise nodes that Inductor fused into a kernel into loops over one fp32 tile.

The scheduler fuses a node when its loops, flattened, visit the linear's output in memory order.
So element (m, n) of the output is iteration m * N + n of every fused node, whatever its shape.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp import CppKernelProxy, KernelGroup, ParallelDepth
from torch._inductor.codegen.cpp_utils import LocalBufferContext
from torch._inductor.loop_body import LoopBody
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import sympy_index_symbol, sympy_index_symbol_with_prefix
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing
from torch.utils._sympy.symbol import SymT

# These name variables of the store in templates/inductor/layer.cpp.jinja. Inductor tells kinds of
# symbol apart by their first letters, and gives these none.
_TILES = ("tile0", "tile1")
_M_START, _N_START, _M_SIZE, _N_SIZE, _LDC = map(
    sympy_index_symbol, ("m_start", "n_start", "m_size", "n_size", "ldc")
)


class _ReadFromTiles(WrapperHandler):
    def __init__(self, tiles: Mapping[str, str], index: sympy.Expr) -> None:
        super().__init__(V.get_ops_handler())
        self._tiles, self._index = tiles, index

    def load(self, name: str, index: sympy.Expr) -> Any:
        if name in self._tiles:
            return self._inner.load(self._tiles[name], self._index)
        return self._inner.load(name, index)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        def redirected() -> Any:  # the body is traced under a handler of its own
            with V.set_ops_handler(_ReadFromTiles(self._tiles, self._index)):
                return body()

        return self._inner.masked(mask, redirected, other)


def _loop_indices(
    sizes: Sequence[sympy.Expr], row: sympy.Expr, column: sympy.Expr, n: int
) -> list[sympy.Expr]:
    """Splits row * n + column over loops of these sizes, keeping the column apart where it can.

    Inductor vectorizes only if it can see that an index is linear in the column.
    """
    indices: list[sympy.Expr] = []
    index: sympy.Expr
    stride = sympy.Integer(1)
    for dim, size in reversed(list(enumerate(sizes))):
        span = stride * size
        whole_rows = V.graph.sizevars.statically_known_multiple_of(span, n)
        # With one row, the outermost loop still counts rows: the text is then as for any other M.
        if dim > 0 and span.is_Integer and n % int(span) == 0:
            index = FloorDiv(column, stride) if span == n else ModularIndexing(column, stride, size)
        elif V.graph.sizevars.statically_known_multiple_of(stride, n):
            rows = FloorDiv(stride, n)
            index = FloorDiv(row, rows) if dim == 0 else ModularIndexing(row, rows, size)
        elif stride.is_Integer and n % int(stride) == 0 and (dim == 0 or whole_rows):
            inner_row = row if dim == 0 else ModularIndexing(row, 1, FloorDiv(span, n))
            index = inner_row * (n // int(stride)) + FloorDiv(column, stride)
        else:
            index = ModularIndexing(row * n + column, stride, size)
        indices.append(index)
        stride = span
    return indices[::-1]


def generate_store(
    kernel: Any, outputs: Sequence[ir.Buffer], kept: Sequence[ir.Buffer], nodes: Sequence[Any]
) -> str:
    """C++ that runs the scheduler's `nodes` on the tiles of `outputs`, and writes out `kept`."""
    n = int(outputs[0].get_size()[-1])
    tiles = {output.get_name(): tile for output, tile in zip(outputs, _TILES, strict=False)}
    i, j = (sympy_index_symbol_with_prefix(SymT.INDEX, dim) for dim in range(2))

    def copy(name: str, variables: Sequence[sympy.Expr], _: object) -> None:
        i, j = variables
        result = V.get_ops_handler().load(tiles[name], i * _LDC + j)
        V.get_ops_handler().store(name, (_M_START + i) * n + _N_START + j, result)

    def run(node: Any, variables: Sequence[sympy.Expr], _: object) -> None:
        i, j = variables
        sizes = [V.graph.sizevars.simplify(size) for size in node.get_ranges()[0]]
        with V.set_ops_handler(_ReadFromTiles(tiles, i * _LDC + j)):
            node._body(_loop_indices(sizes, _M_START + i, _N_START + j, n), [])

    for node in nodes:
        if not V.graph.sizevars.statically_known_equals(
            sympy.prod(node.get_ranges()[0]), outputs[0].get_numel()
        ):
            raise NotImplementedError(f"Inductor fused {node.get_name()}, which has another size")

    steps = [functools.partial(copy, output.get_name()) for output in kept]
    steps += [functools.partial(run, node) for node in nodes]
    ranges = {i: _M_SIZE, j: _N_SIZE}
    with ExitStack() as stack:
        scope = stack.enter_context(LocalBufferContext(kernel.args))
        layout = ir.FixedLayout(torch.device("cpu"), torch.float32, [_M_SIZE, _N_SIZE], [_LDC, 1])
        for tile in tiles.values():
            scope.add_local_buffer(ir.Buffer(name=tile, layout=layout))
        group = KernelGroup()
        group.args = kernel.args
        loops = CppKernelProxy(group)
        bodies = [LoopBody(step, ([i, j], ()), ranges, [i, j], ()) for step in steps]
        loops.codegen_loop_bodies(bodies, [((_M_SIZE, _N_SIZE), ())] * len(bodies))
        # The runtime's threads call the store: it must not start a parallel region of its own.
        serial = ParallelDepth(parallel_depth=0, start_depth=0)
        stack.enter_context(patch.object(loops.loop_nest, "max_parallel_depth", lambda: serial))
        group.finalize_kernel(loops, [])
        return str(group.loops_code.getvalue())
