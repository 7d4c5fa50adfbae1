"""`y = x @ W.T + bias` for a quantized W."""

from typing import Any, cast

import torch
from torch import Tensor

from woqgemm import ops
from woqgemm.core import refusals
from woqgemm.core.errors import require_type
from woqgemm.weights import PackedWeight, QuantizedWeight, require_weight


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
    rounded: "exact", "auto", "bf16", "int16" or "int8". `out_dtype` defaults to x's dtype, and to
    fp32 for an MXFP4 x. With `batch_invariant`, a row's bits do not depend on the number of rows.
    """
    w = weight
    # The autograd kernel is Python, and costs more than a small product: go below it where no
    # gradient is wanted, and look at the arguments' types only once the dispatcher objects.
    if (
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and not (
            torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False))
        )
    ):
        try:
            plain_call = out_dtype is None and batch_invariant is False and x.is_cpu
            if plain_call and type(w) is PackedWeight and _is_unobserved():
                return ops.direct_linear(x, w.data, bias, precision)  # type: ignore[no-any-return]
            op, _, operands = _operators_for(w, bias)
            with torch._C._AutoDispatchBelowAutograd():
                return cast(Tensor, op._op(x, *operands, precision, out_dtype, batch_invariant))
        except RuntimeError as error:
            check_options(bias, precision, out_dtype, batch_invariant)
            refusals.raise_typed(error)
            raise

    op, mxfp4_op, operands = _operators_for(w, bias)
    check_options(bias, precision, out_dtype, batch_invariant)
    if isinstance(x, QuantizedWeight):
        if x.format != "mxfp4" or x.offsets is not None or x.g_idx is not None:
            raise ValueError(f"x is {x}; a quantized x must come from quantize(x, 'mxfp4')")
        op, operands = mxfp4_op, (x.codes, x.scales, x.in_features, *operands)
    else:
        require_type("x", x, Tensor)
        operands = (x, *operands)
    try:
        return cast(Tensor, op(*operands, precision, out_dtype, batch_invariant))
    except RuntimeError as error:
        refusals.raise_typed(error)
        raise


def _operators_for(
    w: QuantizedWeight | PackedWeight, bias: Tensor | None
) -> tuple[Any, Any, tuple[Any, ...]]:
    """The operators for a float x and for an MXFP4 one, and the operands that follow x."""
    if isinstance(w, PackedWeight):
        operands = w.data, bias, w.format, w.group_size or 0, w.in_features, w.out_features
        return ops.linear_packed, ops.mxfp4_linear_packed, operands
    require_weight(w)
    tensors = (w.codes, w.scales, w.zeros, w.offsets, w.g_idx)
    layout = (w.format, w.group_size or 0, w.in_features)
    return ops.linear, ops.mxfp4_linear, (*tensors, bias, *layout)


def _is_unobserved() -> bool:
    """Whether no tracer, mode or transform needs to see the public operator."""
    state = torch._C
    return not (
        state._len_torch_dispatch_stack()
        or state._len_torch_function_stack()
        or state._is_any_autocast_enabled()
        or state._is_tracing()
        or state._are_functorch_transforms_active()
    )


def check_options(bias: object, precision: object, out_dtype: object, invariant: object) -> None:
    require_type("bias", bias, Tensor, optional=True)
    require_type("precision", precision, str)
    require_type("out_dtype", out_dtype, torch.dtype, optional=True)
    require_type("batch_invariant", invariant, bool)
