"""`y = x @ W.T + bias` for a quantized W, and the plan behind it."""

from typing import Any

import torch
from torch import Tensor

from woqgemm import ops
from woqgemm.weights import PackedWeight, QuantizedWeight, require_type, require_weight


def woq_linear(
    x: Tensor | QuantizedWeight,
    weight: QuantizedWeight | PackedWeight,
    bias: Tensor | None = None,
    *,
    precision: str = "auto",
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Returns `x @ W.T + bias`, with the shapes of `torch.nn.functional.linear`.

    x is bf16, fp16 or fp32, or the result of `quantize(x, "mxfp4")`. `precision` says what may be
    rounded: "exact", "auto", "int16" or "int8". `out_dtype` defaults to x's dtype, and to fp32 for
    an MXFP4 x. With `batch_invariant`, a row's bits do not depend on the number of rows.
    """
    layout = _layout(weight, bias)
    packed = isinstance(weight, PackedWeight)
    options = (precision, out_dtype, batch_invariant)
    _check_options(*options)
    require_type("bias", bias, Tensor, optional=True)
    result: Tensor
    if isinstance(x, QuantizedWeight):
        if x.format != "mxfp4" or x.offsets is not None or x.g_idx is not None:
            raise ValueError(f"x is {x}; a quantized x must come from quantize(x, 'mxfp4')")
        op = ops.mxfp4_linear_packed if packed else ops.mxfp4_linear
        result = op(x.codes, x.scales, x.in_features, *layout, *options)
        return result
    require_type("x", x, Tensor)
    result = (ops.linear_packed if packed else ops.linear)(x, *layout, *options)
    return result


def _layout(w: QuantizedWeight | PackedWeight, bias: Tensor | None) -> tuple[Any, ...]:
    if isinstance(w, PackedWeight):
        return w.data, bias, w.format, w.group_size or 0, w.in_features, w.out_features
    require_weight(w)
    tensors = (w.codes, w.scales, w.zeros, w.offsets, w.g_idx)
    return (*tensors, bias, w.format, w.group_size or 0, w.in_features)


def _check_options(precision: object, out_dtype: object, batch_invariant: object) -> None:
    require_type("precision", precision, str)
    require_type("out_dtype", out_dtype, torch.dtype, optional=True)
    require_type("batch_invariant", batch_invariant, bool)


def explain(
    weight: QuantizedWeight | PackedWeight,
    m: int = 1,
    *,
    dtype: torch.dtype = torch.bfloat16,
    precision: str = "auto",
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> str:
    """Returns the plan for an x of `m` rows of `dtype`, and why it was chosen."""
    require_weight(weight)
    require_type("m", m, int)
    require_type("dtype", dtype, torch.dtype)
    _check_options(precision, out_dtype, batch_invariant)
    op = ops.explain_packed if isinstance(weight, PackedWeight) else ops.explain
    return str(op(*weight._arguments(), m, dtype, precision, out_dtype, batch_invariant))
