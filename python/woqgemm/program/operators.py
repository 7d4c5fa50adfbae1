"""Each of torch's operators that the executor has, as instructions and steps.

A result is rounded to its dtype where torch rounds it. What torch computes inside one operator,
such as a softmax, is in fp32 here too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from woqgemm.core.schemas import bind
from woqgemm.program import native
from woqgemm.program.graph import APPEND, Node, View, dense_strides
from woqgemm.program.steps import Instruction, Operand, Step

_READABLE = (*native.FLOATS, torch.bool, torch.int32, torch.int64)
_COPYABLE = (*_READABLE, torch.float64, torch.int8, torch.uint8, torch.int16)
# A product of floats reads its matrix once for each row, so beyond this torch's GEMM is faster.
_MOST_MULTIPLIES = 1 << 22
_LEAST_MATRICES, _LEAST_ROWS, _MOST_MATRIX_VALUES = 4, 4, 1 << 16
# The sum of one long row is taken in parts of this many values, which threads can share.
_PARTIAL_SUM = 512
_SAME_NAME = {"exp", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "silu", "tanh"}
_FILLS = {"zeros": 0, "zero": 0, "ones": 1}


class Unsupported(Exception):
    """Its text says what about a node the executor lacks."""


def _require(condition: object, lack: str) -> None:
    if not condition:
        raise Unsupported(lack)


class Translator:
    """`sizes` has the bytes of each buffer, and gains those that it adds.

    A method is named after an operator, and gets its result and then its arguments in order.
    """

    def __init__(self, sizes: dict[int, int], first_free_buffer: int) -> None:
        self._sizes, self._next_buffer = sizes, first_free_buffer
        self._items: list[Instruction | Step] = []

    def translate(self, node: Node) -> list[Instruction | Step]:
        self._items = []
        _require(not node.is_deferred, "its shapes change with the cache's length")
        if not any(view.numel for view in node.writes):
            return []
        if node.op is APPEND:
            added, whole = node.args
            return self._add(Step("append", (self._dense_rows(added), whole), (whole,)))
        name = node.op.overloadpacket.__name__.strip("_")
        arguments = bind(node.op, node.args, dict(node.kwargs))
        out: Any = node.writes[0] if len(node.writes) == 1 else node.writes
        made_like = name.removeprefix("new_").removesuffix("_like")
        if name in _SAME_NAME:
            self.map(name, out, arguments["self"])
        elif made_like in ("full", "fill", *_FILLS):
            value = arguments.get("fill_value", arguments.get("value", _FILLS.get(made_like)))
            self.copy(out, value)
        elif made_like not in ("empty", "empty_strided"):
            method = getattr(self, f"_on_{name}", None)
            _require(method, "the executor lacks it")
            try:
                method(out, *arguments.values())  # type: ignore[misc]
            except TypeError as error:
                raise Unsupported("the executor lacks this overload") from error
        return self._items

    def _add(self, item: Instruction | Step) -> list[Instruction | Step]:
        self._items.append(item)
        return self._items

    def temporary(self, sizes: Sequence[int], dtype: torch.dtype = torch.float32) -> View:
        buffer, self._next_buffer = self._next_buffer, self._next_buffer + 1
        self._sizes[buffer] = math.prod(sizes) * dtype.itemsize
        return View(buffer, 0, dtype, tuple(sizes), dense_strides(sizes))

    def _emit(self, operation: str, out: View, operands: Sequence[Operand]) -> None:
        views = [o.expanded(out.sizes) if isinstance(o, View) else o for o in operands]
        instruction = Instruction(operation, out, tuple(views))
        merged = instruction.merged()
        _require(len(merged.out.sizes) < native.MAX_RANK, "its strides have too many dimensions")
        reduced = sum(not stride for stride in merged.out.strides)
        _require(reduced <= instruction.may_reduce, "it reduces scattered dimensions")
        if out.numel:
            self._add(instruction)

    def map(self, operation: str, out: Any, *operands: Any) -> View:
        """An `out` of None is a new buffer of fp32."""
        views = [operand for operand in operands if isinstance(operand, View)]
        out = out or self.temporary(torch.broadcast_shapes(*[view.sizes for view in views]))
        compares = operation in ("less", "less_equal", "equal")
        _require(
            out.dtype in native.FLOATS or (compares and out.dtype == torch.bool),
            "its result is not a float",
        )
        _require(all(view.dtype in _READABLE for view in views), "of an operand's dtype")
        self._emit(operation, out, [o if isinstance(o, View) else float(o) for o in operands])
        return out  # type: ignore[no-any-return]

    def copy(self, out: View, source: Any) -> View:
        if isinstance(source, View) and source.dtype == out.dtype and out.dtype in _COPYABLE:
            self._emit("copy", out, [source])
            return out
        return self.map("copy", out, source)

    def reduce(self, operation: str, out: Any, dims: Any, *operands: View) -> View:
        """`out` may have the reduced dimensions or not. None is new fp32 that has them."""
        sizes = tuple(torch.broadcast_shapes(*[view.sizes for view in operands]))
        _require(sizes and min(sizes) > 0, "it reduces nothing")
        dims = sorted(d % len(sizes) for d in dims or range(len(sizes)))
        out = result = out or self.temporary([1 if d in dims else n for d, n in enumerate(sizes)])
        _require(all(v.dtype in native.FLOATS for v in (out, *operands)), "it is not on floats")
        for d in dims if len(out.sizes) < len(sizes) else ():
            out = out.unsqueezed(d)
        length = math.prod(sizes)
        if length == out.numel:
            self.map("copy" if len(operands) == 1 else "multiply", out, *operands)
            return result
        if out.numel == 1 and length == sizes[-1] >= 8 * _PARTIAL_SUM and not length % _PARTIAL_SUM:
            shape = (length // _PARTIAL_SUM, _PARTIAL_SUM)
            steps = [view.expanded(sizes).strides[-1] for view in operands]
            parts = [
                v.shaped(shape, (_PARTIAL_SUM * s, s)) for v, s in zip(operands, steps, strict=True)
            ]
            operands = (self.reduce(operation, None, [1], *parts),)
            out, sizes = out.shaped((), ()), operands[0].sizes
        self._emit(operation, out.expanded(sizes), operands)
        return result

    def _as_matrix(self, view: View) -> View:
        return view.as_rows() or self._as_matrix(
            self.copy(self.temporary(view.sizes, view.dtype), view)
        )

    def _dense_rows(self, view: View) -> View:
        dense = view.strides[-1] == 1 or view.sizes[-1] == 1
        return view if dense else self.copy(self.temporary(view.sizes, view.dtype), view)

    # Ours.

    def _on_linear_packed(self, out: View, x: View, packed: View, bias: Any, *rest: Any) -> None:
        precision, _, invariant = rest[-3:]
        _require(x.numel, "x is empty")
        y, row = self._as_matrix(out), packed.unsqueezed(0)
        words = (precision, invariant, self._as_matrix(x), 1, row, bias and bias.unsqueezed(0), y)
        self._add(Step("product", words, (y,), by_row=(2, 6)))

    def _on_experts(self, out: View, x: View, index: View, weights: View, *rest: Any) -> None:
        packed, extents, *biases, gate, alpha, limit, precision, _, invariant = rest
        _require(index.numel, "no token has an expert")
        x, index, weights, y = map(self._as_matrix, (x, index, weights, out))
        settings = (precision, invariant, gate, alpha, limit)
        words = (*settings, x, index, weights, packed.unsqueezed(0), extents, *biases, y)
        self._add(Step("experts", words, (y,), by_row=(5, 6, 7, 13)))

    def _on_attend(self, out: View, *arguments: Any) -> None:
        self._add(Step("attention", (*arguments[6:9], *arguments[:6]), (out,)))

    # Copies.

    def _on_to_copy(self, out: View, x: View, *_: Any) -> None:
        self.copy(out, x)

    _on_clone = _on_to_copy

    def _on_copy(self, out: View, _: View, source: View, __: bool) -> None:
        self.copy(out, source)

    def _on_cat(self, out: View, parts: Sequence[View], dim: int) -> None:
        start, dim = 0, dim % len(out.sizes)
        for part in parts:
            if part.numel:
                self.copy(out.narrowed(dim, start, part.sizes[dim]), part)
                start += part.sizes[dim]

    def _on_stack(self, out: View, parts: Sequence[View], dim: int) -> None:
        self._on_cat(out, [part.unsqueezed(dim % len(out.sizes)) for part in parts], dim)

    def _on_constant_pad_nd(self, out: View, x: View, pads: Sequence[int], value: Any) -> None:
        _require(min(pads, default=0) >= 0, "it cuts")
        for i, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
            dim = len(out.sizes) - 1 - i
            self.copy(out.narrowed(dim, 0, before), value)
            self.copy(out.narrowed(dim, before + x.sizes[dim], after), value)
            out = out.narrowed(dim, before, x.sizes[dim])
        self.copy(out, x)

    def _on_roll(self, out: View, x: View, shifts: Sequence[int], dims: Sequence[int]) -> None:
        _require(len(dims) == 1, "it rolls several dimensions")
        dim = dims[0] % len(x.sizes)
        size = x.sizes[dim]
        kept = size - shifts[0] % size
        self._on_cat(out, [x.narrowed(dim, kept, size - kept), x.narrowed(dim, 0, kept)], dim)

    # Arithmetic.

    def _scaled(self, value: Any, factor: Any) -> Any:
        if factor == 1 or not isinstance(value, View):
            return value if factor == 1 else value * factor
        return self.map("multiply", None, value, factor)

    def _on_add(self, out: View, a: View, b: Any, alpha: Any) -> None:
        counts = alpha == 1 and (type(b) is int or getattr(b, "dtype", None) == torch.int64)
        if counts and out.dtype == a.dtype == torch.int64:
            self._emit("add_integers", out, [a, b])
        else:
            self.map("add", out, a, self._scaled(b, alpha))

    def _on_sub(self, out: View, a: Any, b: Any, alpha: Any) -> None:
        self.map("subtract", out, a, self._scaled(b, alpha))

    def _on_rsub(self, out: View, a: View, b: Any, alpha: Any) -> None:
        self._on_sub(out, _rounded(b, out.dtype), a, alpha)

    def _on_mul(self, out: View, a: View, b: Any) -> None:
        self.map("multiply", out, a, b)

    def _on_div(self, out: View, a: View, b: Any) -> None:
        self.map("divide", out, a, b)

    def _on_addcmul(self, out: View, c: View, a: View, b: View, value: Any) -> None:
        self.map("multiply_add", out, self._scaled(a, value), b, c)

    def _on_neg(self, out: View, x: View) -> None:
        self.map("multiply", out, x, -1)

    def _on_abs(self, out: View, x: View) -> None:
        self.map("maximum", out, self.map("subtract", None, 0, x), x)

    def _on_reciprocal(self, out: View, x: View) -> None:
        self.map("divide", out, 1, x)

    def _on_pow(self, out: View, x: Any, exponent: Any) -> None:
        powers: dict[Any, Callable[[], Any]] = {
            1: lambda: self.map("copy", out, x),
            2: lambda: self.map("multiply", out, x, x),
            3: lambda: self.map("multiply", out, self.map("multiply", None, x, x), x),
            -1: lambda: self.map("divide", out, 1, x),
            0.5: lambda: self.map("sqrt", out, x),
            -0.5: lambda: self.map("rsqrt", out, x),
        }
        _require(exponent in powers, "of its exponent")
        powers[exponent]()

    def _on_gelu(self, out: View, x: View, approximate: str) -> None:
        self.map("gelu_tanh" if approximate == "tanh" else "gelu", out, x)

    def _on_softplus(self, out: View, x: View, beta: Any, threshold: Any) -> None:
        scaled = self._scaled(x, beta)
        curved = self._scaled(self.map("log1p", None, self.map("exp", None, scaled)), 1 / beta)
        self.map("where", out, self.map("less", None, threshold, scaled), x, curved)

    # Choices.

    def _on_clamp(self, out: View, x: View, low: Any, high: Any) -> None:
        if low is not None:
            x = self.map("maximum", out if high is None else None, x, low)
        if high is not None:
            self.map("minimum", out, x, high)

    def _on_maximum(self, out: View, x: View, low: Any) -> None:
        self._on_clamp(out, x, low, None)

    def _on_minimum(self, out: View, x: View, high: Any) -> None:
        self._on_clamp(out, x, None, high)

    _on_clamp_min, _on_clamp_max = _on_maximum, _on_minimum

    def _on_relu(self, out: View, x: View) -> None:
        self._on_clamp(out, x, 0, None)

    def _on_where(self, out: View, condition: View, a: View, b: View) -> None:
        self.map("where", out, condition, a, b)

    def _on_masked_fill(self, out: View, x: View, mask: View, value: Any) -> None:
        self.map("where", out, mask, value, x)

    def _compare(self, operation: str, out: View, a: Any, b: Any) -> None:
        dtypes = {operand.dtype for operand in (a, b) if isinstance(operand, View)}
        _require(len(dtypes) == 1 and dtypes <= {*native.FLOATS}, "it is not on floats of one type")
        self.map(operation, out, _rounded(a, *dtypes), _rounded(b, *dtypes))

    def _on_lt(self, out: View, a: View, b: Any) -> None:
        self._compare("less", out, a, b)

    def _on_le(self, out: View, a: View, b: Any) -> None:
        self._compare("less_equal", out, a, b)

    def _on_gt(self, out: View, a: View, b: Any) -> None:
        self._compare("less", out, b, a)

    def _on_ge(self, out: View, a: View, b: Any) -> None:
        self._compare("less_equal", out, b, a)

    def _on_eq(self, out: View, a: View, b: Any) -> None:
        self._compare("equal", out, a, b)

    def _on_topk(self, out: Any, x: View, _: int, dim: int, largest: bool, ordered: bool) -> None:
        _require(x.dtype in native.FLOATS and x.sizes, "it is not on rows of floats")
        _require(largest and dim % len(x.sizes) == len(x.sizes) - 1, "it is not of a row's largest")
        results = tuple(view.as_rows() for view in out)
        _require(all(results), "of its results' strides")
        self._add(Step("top", (ordered, self._as_matrix(x), *results), results, by_row=(1, 2, 3)))

    # Reductions.

    def _on_sum(self, out: View, x: View, dims: Any, _: bool, dtype: Any) -> None:
        _require(dtype in (None, x.dtype, torch.float32), "it rounds its operand first")
        self.reduce("sum", out, dims, x)

    def _on_mean(self, out: Any, x: View, dims: Any, _: bool = True, dtype: Any = None) -> View:
        _require(dtype in (None, x.dtype, torch.float32), "it rounds its operand first")
        total = self.reduce("sum", out and self.temporary(out.sizes), dims, x)
        return self.map("divide", out, total, x.numel // total.numel)

    def _on_amax(self, out: View, x: View, dims: Any, _: bool) -> None:
        self.reduce("largest", out, dims, x)

    def _on_linalg_vector_norm(self, out: View, x: View, order: Any, dims: Any, *rest: Any) -> None:
        _require(order == 2 and rest[-1] in (None, x.dtype), "it is not the Euclidean norm")
        self.map("sqrt", out, self.reduce("sum", self.temporary(out.sizes), dims, x, x))

    def _on_softmax(self, out: View, x: View, dim: int, _: bool) -> None:
        shifted = self.map("subtract", None, x, self.reduce("largest", None, [dim], x))
        powers = self.map("exp", None, shifted)
        self.map("divide", out, powers, self.reduce("sum", None, [dim], powers))

    def _on_native_layer_norm(
        self, out: Any, x: View, shape: Sequence[int], weight: Any, bias: Any, epsilon: float
    ) -> None:
        dims = range(-len(shape), 0)
        mean = self._on_mean(None, x, dims)
        centered = self.map("subtract", None, x, mean)
        squares = self.reduce("sum", None, dims, centered, centered)
        scale = self.map(
            "rsqrt", None, self.map("multiply_add", None, squares, 1 / math.prod(shape), epsilon)
        )
        normed = self.map("multiply", None, centered, scale)
        self.map("multiply_add", out[0], normed, weight or 1, bias or 0)
        self.copy(out[1], mean)
        self.copy(out[2], scale)

    # Products of floats.

    def _dot(self, out: View, a: View, b: View, bias: View | None) -> None:
        """Sums a * b over their last dimension."""
        _require(a.dtype == b.dtype, "its operands differ in dtype")
        total = self.reduce("sum", self.temporary(out.sizes) if bias else out, [-1], a, b)
        if bias:
            self.map("add", out, total, bias)

    def _on_mm(self, out: View, a: View, b: View, bias: View | None = None) -> None:
        if not bias and out.sizes[-2] >= _LEAST_ROWS and _are_small_matrices(out, a, b):
            self._add(Instruction("matrix_product", out, (a, self._dense_rows(b))))
            return
        few = a.sizes[-2] == 1 or out.numel * a.sizes[-1] <= _MOST_MULTIPLIES
        _require(few, "torch's GEMM is faster for this many rows")
        rank = len(out.sizes)
        columns = b.permuted((*range(rank - 2), rank - 1, rank - 2))
        self._dot(out, a.unsqueezed(rank - 1), columns.unsqueezed(rank - 2), bias)

    _on_bmm = _on_mm

    def _on_linalg_solve_triangular(
        self, out: View, a: View, b: View, upper: bool, left: bool, unit: bool
    ) -> None:
        _require(left and unit and not upper, "its matrix is not lower, with a diagonal of 1")
        a, b = (m.expanded(out.sizes[:-2] + m.sizes[-2:]) for m in (a, b))
        solved = self.temporary(out.sizes)  # torch's result has dense columns
        _require(_are_small_matrices(solved, a, b), "torch is faster for matrices of this shape")
        instruction = Instruction("solve_lower", solved, (a, self._dense_rows(b)))
        _require(instruction.merged().free_rank <= 2, "its strides have too many dimensions")
        self._add(instruction)
        self.copy(out, solved)

    def _on_addmm(self, out: View, bias: View, a: View, b: View, beta: Any, alpha: Any) -> None:
        _require(beta == alpha == 1, "it scales its terms")
        self._on_mm(out, a, b, bias)

    def _on_convolution(self, out: View, x: View, weight: View, bias: Any, *rest: Any) -> None:
        strides, padding, dilation, transposed, _, groups = rest
        by_channel = len(x.sizes) == 3 and groups == x.sizes[1] == out.sizes[1] and not transposed
        _require(by_channel, "it is not over time, for each channel alone")
        if padding[0]:
            padded = self.temporary((*x.sizes[:2], x.sizes[2] + 2 * padding[0]), x.dtype)
            self._on_constant_pad_nd(padded, x, (padding[0], padding[0]), 0)
            x = padded
        steps = (strides[0] * x.strides[2], dilation[0] * x.strides[2])
        windows = x.shaped((*out.sizes, weight.sizes[2]), (*x.strides[:2], *steps))
        self._dot(out, windows, weight, bias and bias.unsqueezed(1))


def _are_small_matrices(out: View, a: View, b: View) -> bool:
    """Whether a loop should take them: there are some for each thread, and b stays in its cache."""
    return (
        out.dtype == a.dtype == b.dtype == torch.float32
        and a.numel > 0
        and out.strides[-1] == 1
        and out.sizes[-1] % native.MATRIX_COLUMNS == 0
        and math.prod(out.sizes[:-2]) >= _LEAST_MATRICES
        and math.prod(b.sizes[-2:]) <= _MOST_MATRIX_VALUES
    )


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    """A number as torch takes it beside a tensor of `dtype`."""
    return value if isinstance(value, View) else torch.tensor(float(value)).to(dtype).item()
