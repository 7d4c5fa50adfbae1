"""Quantized weights: a view of plain tensors, the packed form, and quantization."""

from typing import Any, Literal

import torch
from torch import Tensor

from woqgemm import ops
from woqgemm.blocks import split_blocks
from woqgemm.codegen.formats import format_named
from woqgemm.core.errors import require_type
from woqgemm.core.names import DEFAULT_GROUP_SIZES
from woqgemm.core.nibbles import join_nibbles

GroupSize = int | Literal["auto"] | None

# GGUF's types whose codes and scales an integer format holds as they are, in groups of 32.
AS_INTEGERS = {"q8_0": "int8", "q4_0": "int4", "q4_1": "int4"}


def require_weight(weight: object) -> None:
    if not isinstance(weight, (QuantizedWeight, PackedWeight)):
        raise TypeError(
            f"weight has type {type(weight).__name__}; it must be QuantizedWeight or PackedWeight, "
            "such as woqgemm.quantize(weight, 'int8')"
        )


def _as_tensor(name: str, value: Any, codes: Tensor) -> Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float32, device=codes.device)
    require_type(name, value, Tensor)
    tensor: Tensor = value
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor


def _are_of_tiles(scales: Tensor, tile: int, n: int, k: int) -> bool:
    return scales.shape == (-(-n // tile), -(-k // tile)) and scales.numel() > 1


class QuantizedWeight:
    """An [N, K] weight as a view of the given tensors, which are never copied.

    `W[n, k] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g] + offsets[n, g]`, where `g` is
    `k // group_size`, or `g_idx[k]`. `group_size=None` is one group a row, or the format's own
    size. `in_features` gives a K that does not fill the last byte or block of `codes`.

    For GGUF's types, `codes` is the bytes of the blocks, and `scales` is None. The one thing that
    is copied is fp8's scales for tiles of 128 x 128, which are repeated for each row.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor | float | None,
        format: str = "int8",
        *,
        group_size: int | None = None,
        zeros: Tensor | float | None = None,
        offsets: Tensor | float | None = None,
        g_idx: Tensor | None = None,
        in_features: int | None = None,
    ) -> None:
        require_type("codes", codes, Tensor)
        require_type("format", format, str)
        require_type("group_size", group_size, int, optional=True)
        require_type("g_idx", g_idx, Tensor, optional=True)
        row = format_named(format)
        if in_features is None:
            in_features = row.features_in(codes.shape[-1]) if codes.dim() else 0
        elif not isinstance(in_features, torch.SymInt):
            require_type("in_features", in_features, int)
        if row.code.map == "e4m3" and codes.dtype == torch.float8_e4m3fn:
            codes = codes.view(torch.uint8)
        if scales is None and not row.takes_scales:
            scales = codes.new_empty((*codes.shape[:1], 0), dtype=torch.float32)
        self.codes = codes
        self.scales = _as_tensor("scales", scales, codes)
        tile = row.scale_tile if group_size in (None, row.scale_tile) and codes.dim() == 2 else 0
        if tile and _are_of_tiles(self.scales, tile, codes.shape[0], in_features):
            self.scales = self.scales.repeat_interleave(tile, dim=0)[: codes.shape[0]]
            group_size = tile
        self.zeros = None if zeros is None else _as_tensor("zeros", zeros, codes)
        self.offsets = None if offsets is None else _as_tensor("offsets", offsets, codes)
        self.g_idx = g_idx
        self.format = format
        self.group_size = group_size or row.group_size or None
        self.in_features = in_features
        # A trace has no data to hand to C++, and every operator validates again.
        if not torch.compiler.is_compiling():
            ops.typed.validate(*self._arguments())

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.in_features))

    def pack(self) -> "PackedWeight":
        """Returns a copy in the layout that the kernels read fastest."""
        data = ops.typed.pack(*self._arguments())
        return PackedWeight._of(
            data, self.format, self.group_size, self.in_features, self.out_features
        )

    def dequantize(
        self, *, rows: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Returns W as [N, K], or the given rows of it as [*rows.shape, K]."""
        return _dequantize(ops.typed.dequantize, self._arguments(), rows, dtype)

    def _arguments(self) -> tuple[Any, ...]:
        tensors = (self.codes, self.scales, self.zeros, self.offsets, self.g_idx)
        return (*tensors, self.format, self.group_size or 0, self.in_features)

    def __repr__(self) -> str:
        return _describe(self)


class PackedWeight:
    """A weight in the packed layout, which is the same on every CPU.

    `QuantizedWeight.pack()` makes one. `PackedWeight(p.data)` takes the bytes of another without a
    copy, and refuses a damaged or foreign buffer.
    """

    data: Tensor
    format: str
    group_size: int | None
    in_features: int
    out_features: int

    def __init__(self, data: Tensor) -> None:
        require_type("data", data, Tensor)
        self.data = data
        self.format, group_size, self.in_features, self.out_features = ops.typed.read_tag(data)
        self.group_size = group_size or None

    @staticmethod
    def _of(
        data: Tensor, format: str, group_size: int | None, in_features: int, out_features: int
    ) -> "PackedWeight":
        """Builds one without reading the tag, which tracing cannot do."""
        weight = object.__new__(PackedWeight)
        weight.data, weight.format, weight.group_size = data, format, group_size
        weight.in_features, weight.out_features = in_features, out_features
        return weight

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.in_features))

    def unpack(self) -> QuantizedWeight:
        """Returns the same values as plain tensors."""
        codes, scales, zeros, offsets, g_idx = ops.typed.unpack(self.data)
        return QuantizedWeight(
            codes,
            scales,
            self.format,
            group_size=self.group_size,
            zeros=zeros,
            offsets=offsets,
            g_idx=g_idx,
            in_features=self.in_features,
        )

    def dequantize(
        self, *, rows: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Returns W as [N, K], or the given rows of it as [*rows.shape, K]."""
        return _dequantize(ops.typed.dequantize_packed, self._arguments(), rows, dtype)

    def _arguments(self) -> tuple[Any, ...]:
        return self.data, self.format, self.group_size or 0, self.in_features, self.out_features

    def __repr__(self) -> str:
        return _describe(self)


def as_integers(weight: QuantizedWeight) -> QuantizedWeight:
    """The same values in int8 or int4, if its format is in `AS_INTEGERS`. Any other is returned."""
    if weight.format not in AS_INTEGERS:
        return weight
    parts = split_blocks(weight.format, weight.codes, weight.in_features)
    format = AS_INTEGERS[weight.format]
    return QuantizedWeight(
        parts.codes if format == "int8" else join_nibbles(parts.codes),
        parts.scales,
        format,
        group_size=weight.group_size,
        zeros=None if parts.offsets is None else 0,
        offsets=parts.offsets,
        in_features=weight.in_features,
    )


def _dequantize(
    op: Any, weight: tuple[Any, ...], rows: Tensor | None, dtype: torch.dtype
) -> Tensor:
    require_type("rows", rows, Tensor, optional=True)
    require_type("dtype", dtype, torch.dtype)
    result: Tensor = op(*weight, rows, dtype)
    return result


def _describe(weight: QuantizedWeight | PackedWeight) -> str:
    return (
        f"{type(weight).__name__}(shape={list(weight.shape)}, format={weight.format!r}, "
        f"group_size={weight.group_size})"
    )


def quantize(
    weight: Tensor, format: str = "int8", *, group_size: GroupSize = "auto", symmetric: bool = True
) -> QuantizedWeight:
    """Quantizes a float [N, K] tensor to any format, by rounding to nearest.

    `group_size="auto"` is the format's own size if it has one, one group a row for int8 and fp8,
    128 for int4 and int3, and 64 for nf4 and int2. None is one group a row. `symmetric=False`
    gives int2, int3, int4 and int8 integer zero points.
    """
    require_type("weight", weight, Tensor)
    require_type("format", format, str)
    require_type("symmetric", symmetric, bool)
    size = DEFAULT_GROUP_SIZES.get(format) if group_size == "auto" else group_size
    require_type("group_size", size, int, optional=True)
    codes, scales, *zeros = ops.typed.quantize(weight.detach(), format, size or 0, symmetric)
    return QuantizedWeight(
        codes,
        scales,
        format,
        group_size=size,
        zeros=zeros[0] if zeros else None,
        in_features=weight.shape[1],
    )
