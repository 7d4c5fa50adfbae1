"""GGUF's tensor types, as float tensors and quantized weights."""

from typing import Any

import gguf
import torch
from torch import Tensor

from woqgemm.codegen.formats import FORMATS
from woqgemm.core.nibbles import join_nibbles
from woqgemm.weights import QuantizedWeight, quantize

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WIDENED_BYTES = 1 + 4 / 32  # of a weight whose type becomes int8, with its share of a scale
_AS_PLAIN_CODES = ("Q8_0", "Q4_0", "Q4_1", "MXFP4")  # int8, int4 and mxfp4 hold these
_AS_BLOCKS = {row.block.gguf_type: name for name, row in FORMATS.items() if row.block}
_BLOCK = 32
_SLAB_WEIGHTS = 1 << 20  # converted at a time, so that temporaries stay a few MB


def is_held_as_stored(kind: Any) -> bool:
    return kind.name in (*FLOATS, *_AS_PLAIN_CODES, *_AS_BLOCKS)


def takes_scale(kind: Any) -> bool:
    return kind.name in (*FLOATS, "NVFP4")


def decode(data: Tensor, kind: Any, scale: float | None = None) -> Tensor | QuantizedWeight:
    """`data` is the bytes of a vector, or of a matrix's rows."""
    if kind.name in FLOATS or data.dim() != 2:
        values = dequantize(data, kind)
        return values if scale is None else values.float() * scale
    if kind.name in _AS_PLAIN_CODES:
        return _to_plain_codes(data, kind)
    if kind.name not in _AS_BLOCKS:
        return _to_int8(data, kind)
    if scale is None and takes_scale(kind):
        scale = 1.0
    return QuantizedWeight(data, scale, _AS_BLOCKS[kind.name])


def _to_plain_codes(data: Tensor, kind: Any) -> QuantizedWeight:
    # A block is its scale, for Q4_1 its offset, then 32 codes.
    blocks = data.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1]))
    if kind.name == "MXFP4":
        return QuantizedWeight(_in_order(blocks[..., 1:]), blocks[..., 0], "mxfp4")
    halves = blocks.view(torch.float16)
    if kind.name == "Q8_0":
        codes = blocks[..., 2:].flatten(1).view(torch.int8)
        return QuantizedWeight(codes, halves[..., 0], "int8", group_size=_BLOCK)
    codes = _in_order(blocks[..., -_BLOCK // 2 :])
    if kind.name == "Q4_0":
        return QuantizedWeight(codes, halves[..., 0], "int4", group_size=_BLOCK)
    return QuantizedWeight(
        codes, halves[..., 0], "int4", group_size=_BLOCK, zeros=0, offsets=halves[..., 1]
    )


def _in_order(nibbles: Tensor) -> Tensor:
    """GGUF keeps a block's first 16 codes in the low nibbles, and its last 16 in the high."""
    return torch.cat((join_nibbles(nibbles & 15), join_nibbles(nibbles >> 4)), dim=-1).flatten(1)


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
