"""`woqgemm.explain`: how a weight is multiplied, or what runs natively in a model."""

import torch
from torch import nn

from woqgemm import ops
from woqgemm.core.errors import require_type
from woqgemm.linear import check_options
from woqgemm.weights import PackedWeight, QuantizedWeight, require_weight


def explain(
    weight: QuantizedWeight | PackedWeight | nn.Module,
    m: int = 1,
    *,
    dtype: torch.dtype = torch.bfloat16,
    precision: str = "auto",
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> str:
    """For a weight, returns the plan for an x of `m` rows of `dtype`, and why it was chosen.

    For a quantized transformers model, it returns what runs natively in a step of `m` rows, what
    stays torch's, and why. The model has its own dtype and precision.
    """
    require_type("m", m, int)
    if isinstance(weight, nn.Module):
        from woqgemm.hf.explain import explain_model

        return explain_model(weight, m)
    require_weight(weight)
    require_type("dtype", dtype, torch.dtype)
    check_options(None, precision, out_dtype, batch_invariant)
    op = ops.typed.explain_packed if isinstance(weight, PackedWeight) else ops.typed.explain
    return str(op(*weight._arguments(), m, dtype, precision, out_dtype, batch_invariant))
