"""Reads torchao's quantized tensors as they are, without importing torchao or rounding again."""

from typing import Any

import torch
from torch import Tensor

from woqgemm.core import aten_int4
from woqgemm.core.nibbles import join_nibbles
from woqgemm.weights import QuantizedWeight

# Attributes that make torchao quantize or rescale x too. Such a layer is not weight-only.
_ACTIVATION_STEPS = (
    "act_quant_kwargs",
    "act_pre_scale",
    "act_mapping_type",
    "activation_quantization",
)


def adopt(tensor: Any) -> QuantizedWeight | None:
    """Returns the same values as a QuantizedWeight, or None where it cannot express them."""
    kind = type(tensor)
    if not kind.__module__.startswith("torchao.") or kind.__name__ not in _READERS:
        return None
    if any(getattr(tensor, step, None) is not None for step in _ACTIVATION_STEPS):
        return None
    group = int(tensor.block_size[1])
    if group != tensor.shape[1] and group % 16:
        return None
    return _READERS[kind.__name__](tensor, None if group == tensor.shape[1] else group)


def _read_integers(tensor: Any, group_size: int | None) -> QuantizedWeight:
    n, k = tensor.shape
    tile_rows = tensor.block_size[0]

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(n // tile_rows, -1).repeat_interleave(tile_rows, dim=0)

    codes, scales, zeros = tensor.qdata, by_row(tensor.scale), tensor.zero_point
    zeros = by_row(zeros) if zeros is not None and zeros.any() else None
    if getattr(tensor, "target_dtype", None) not in [
        getattr(torch, f"int{b}") for b in (1, 2, 3, 4)
    ]:
        return QuantizedWeight(codes, scales, "int8", group_size=group_size, zeros=zeros)
    if zeros is not None:
        zeros = zeros.float() + 8 if zeros.is_floating_point() else zeros.to(torch.int16) + 8
    return QuantizedWeight(
        join_nibbles((codes + 8).to(torch.uint8)),
        scales,
        "int4",
        group_size=group_size,
        zeros=zeros,
        in_features=k,
    )


def _read_aten_int4(tensor: Any, group_size: int | None) -> QuantizedWeight | None:
    if (order := aten_int4.order_here()) is None:
        return None
    codes = aten_int4.to_codes(tensor.qdata, order)
    scales, offsets = tensor.scale_and_zero.transpose(0, 1).unbind(-1)
    return QuantizedWeight(codes, scales, "int4", group_size=group_size, offsets=offsets)


_READERS = {
    "Int8Tensor": _read_integers,
    "IntxUnpackedToInt8Tensor": _read_integers,
    "Int4OpaqueTensor": _read_aten_int4,
}
