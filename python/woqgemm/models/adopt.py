"""Reads torchao's quantized tensors as they are, without importing torchao or rounding again."""

from typing import Any

import torch
from torch import Tensor

from woqgemm.models.slices import join_nibbles, split_nibbles
from woqgemm.weights import QuantizedWeight

# Attributes that make torchao quantize or rescale x too. Such a layer is not weight-only.
_ACTIVATION_STEPS = (
    "act_quant_kwargs",
    "act_pre_scale",
    "act_mapping_type",
    "activation_quantization",
)

# ATen lays out int4 weights in blocks of rows whose height depends on the ISA and divides this.
_ATEN_BLOCK_ROWS = 64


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
    block_rows = tensor.block_size[0]

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(n // block_rows, -1).repeat_interleave(block_rows, dim=0)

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


def _aten_nibble_order(rows: int, k: int) -> Tensor:
    """Where ATen, on this CPU, puts each weight of a block: found by packing their indices."""
    indices = torch.arange(rows * k, dtype=torch.int32).reshape(rows, k)
    held = torch.zeros(rows * k, dtype=torch.int64)
    for shift in range(0, (rows * k).bit_length(), 4):
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(indices >> shift & 15, 1)
        held |= split_nibbles(packed).flatten().long() << shift
    return held.argsort()


def _read_aten_int4(tensor: Any, group_size: int | None) -> QuantizedWeight:
    k = tensor.shape[1]
    blocks = tensor.qdata.split(_ATEN_BLOCK_ROWS)
    orders = {rows: _aten_nibble_order(rows, k) for rows in {len(block) for block in blocks}}
    codes = torch.cat(
        [join_nibbles(split_nibbles(b).flatten()[orders[len(b)]].view(-1, k)) for b in blocks]
    )
    scales, offsets = tensor.scale_and_zero.transpose(0, 1).unbind(-1)
    return QuantizedWeight(codes, scales, "int4", group_size=group_size, offsets=offsets)


_READERS = {
    "Int8Tensor": _read_integers,
    "IntxUnpackedToInt8Tensor": _read_integers,
    "Int4OpaqueTensor": _read_aten_int4,
}
