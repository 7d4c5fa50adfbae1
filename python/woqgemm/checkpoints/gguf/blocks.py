"""GGUF's tensor types, as float tensors and quantized weights."""

from typing import Any

import gguf
import torch
from torch import Tensor

from woqgemm.blocks import split_blocks
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.nibbles import join_nibbles
from woqgemm.weights import QuantizedWeight, quantize

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WIDENED_BYTES = 1 + 4 / 32  # of a weight whose type becomes int8, with its share of a scale
_AS_BLOCKS = {row.block.gguf_type: name for name, row in FORMATS.items() if row.block}
_BLOCK = 32
_SLAB_WEIGHTS = 1 << 20  # converted at a time, so that temporaries stay a few MB


def is_held_as_stored(kind: Any) -> bool:
    return kind.name in (*FLOATS, "MXFP4", *_AS_BLOCKS)


def takes_scale(kind: Any) -> bool:
    return kind.name in (*FLOATS, "NVFP4")


def decode(data: Tensor, kind: Any, scale: float | None = None) -> Tensor | QuantizedWeight:
    """`data` is the bytes of a vector, or of a matrix's rows."""
    if kind.name in FLOATS or data.dim() != 2:
        values = dequantize(data, kind)
        return values if scale is None else values.float() * scale
    if kind.name == "MXFP4":
        return _to_mxfp4(data, kind)
    if kind.name not in _AS_BLOCKS:
        return _to_int8(data, kind)
    if scale is None and takes_scale(kind):
        scale = 1.0
    return QuantizedWeight(data, scale, _AS_BLOCKS[kind.name])


def decode_in_order(
    data: Tensor, kind: Any, scale: float | None, runs: Tensor
) -> Tensor | QuantizedWeight:
    """A matrix whose rows are cut into `len(runs)` equal runs of columns, taken in that order."""

    def in_order(values: Tensor) -> Tensor:
        return values.reshape(len(values), len(runs), -1)[:, runs].flatten(1)

    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    k = data.shape[1] // block_bytes * size
    if k // len(runs) % size == 0:
        return decode(in_order(data), kind, scale)
    if k // len(runs) % _BLOCK or takes_scale(kind):
        raise ValueError(f"its heads of {k // len(runs)} columns cut through {kind.name}'s groups")
    # A block spans several runs, so each of its groups gets a scale of its own.
    weight = _ungrouped(data, kind, k) if kind.name in _AS_BLOCKS else _to_int8(data, kind)
    return QuantizedWeight(
        in_order(weight.codes),
        in_order(weight.scales),
        weight.format,
        group_size=weight.group_size,
        zeros=weight.zeros,
        offsets=None if weight.offsets is None else in_order(weight.offsets),
    )


def _ungrouped(data: Tensor, kind: Any, k: int) -> QuantizedWeight:
    """The values of a K-quant or of IQ4_XS, as int4 or int8. fp32 holds each product of scales."""
    row = FORMATS[_AS_BLOCKS[kind.name]]
    parts = split_blocks(row.name, data, k)

    def of_groups(of_blocks: Any, factors: Any) -> Tensor:
        product: Tensor = of_blocks.float()[..., None] * factors.view(*of_blocks.shape, -1)
        return product.flatten(1)

    scales = of_groups(parts.scales, parts.sub_scales)
    offsets = None if parts.offsets is None else -of_groups(parts.offsets, parts.sub_offsets)
    options: dict[str, Any] = {"group_size": row.group_size, "offsets": offsets}
    if kind.name == "IQ4_XS":
        values = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.int8)[parts.codes.int()]
        return QuantizedWeight(values, scales, "int8", **options)
    zero = row.default_zero
    if row.bits <= 4:
        return QuantizedWeight(join_nibbles(parts.codes), scales, "int4", zeros=zero, **options)
    return QuantizedWeight(parts.codes.to(torch.int8) - zero, scales, "int8", **options)


def _to_mxfp4(data: Tensor, kind: Any) -> QuantizedWeight:
    """A block is its scale, then 16 codes in the low nibbles and 16 more in the high."""
    blocks = data.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1]))
    nibbles = blocks[..., 1:]
    codes = torch.cat((join_nibbles(nibbles & 15), join_nibbles(nibbles >> 4)), dim=-1)
    return QuantizedWeight(codes.flatten(1), blocks[..., 0], "mxfp4")


def dequantize(data: Tensor, kind: Any) -> Tensor:
    if kind.name in FLOATS:
        return data.view(FLOATS[kind.name])
    try:
        return torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    except NotImplementedError as error:
        raise ValueError(f"the `gguf` package cannot dequantize its type {kind.name}") from error


def _to_int8(data: Tensor, kind: Any) -> QuantizedWeight:
    rows = max(1, _SLAB_WEIGHTS // data.shape[1])
    slabs = [quantize(dequantize(s, kind), "int8", group_size=_BLOCK) for s in data.split(rows)]
    codes, scales = torch.cat([s.codes for s in slabs]), torch.cat([s.scales for s in slabs])
    return QuantizedWeight(codes, scales, "int8", group_size=_BLOCK)
