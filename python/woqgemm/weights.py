"""Quantized weights: a view of plain tensors, the packed form, and quantization."""

from typing import Any, Literal

import torch
from torch import Tensor

from woqgemm import ops
from woqgemm.errors import require_type
from woqgemm.names import DEFAULT_GROUP_SIZES

GroupSize = int | Literal["auto"] | None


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


class QuantizedWeight:
    """An [N, K] weight as a view of the given tensors, which are never copied.

    `W[n, k] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g] + offsets[n, g]`, where `g` is
    `k // group_size`, or `g_idx[k]`. `group_size=None` is one group a row (32 for mxfp4).
    `in_features` gives an odd K for 4-bit codes.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor | float,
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
        if in_features is None:
            in_features = codes.shape[-1] * (1 if format == "int8" else 2) if codes.dim() else 0
        elif not isinstance(in_features, torch.SymInt):
            require_type("in_features", in_features, int)
        self.codes = codes
        self.scales = _as_tensor("scales", scales, codes)
        self.zeros = None if zeros is None else _as_tensor("zeros", zeros, codes)
        self.offsets = None if offsets is None else _as_tensor("offsets", offsets, codes)
        self.g_idx = g_idx
        self.format = format
        self.group_size = group_size or (32 if format == "mxfp4" else None)
        self.in_features = in_features
        # A trace has no data to hand to C++, and every operator validates again.
        if not torch.compiler.is_compiling():
            ops.validate(*self._arguments())

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.in_features))

    def pack(self) -> "PackedWeight":
        """Returns a copy in the layout that the kernels read fastest."""
        data = ops.pack(*self._arguments())
        return PackedWeight._of(
            data, self.format, self.group_size, self.in_features, self.out_features
        )

    def dequantize(
        self, *, rows: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Returns W as [N, K], or the given rows of it as [*rows.shape, K]."""
        return _dequantize(ops.dequantize, self._arguments(), rows, dtype)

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
        self.format, group_size, self.in_features, self.out_features = ops.read_tag(data)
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
        codes, scales, zeros, offsets, g_idx = ops.unpack(self.data)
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
        return _dequantize(ops.dequantize_packed, self._arguments(), rows, dtype)

    def _arguments(self) -> tuple[Any, ...]:
        return self.data, self.format, self.group_size or 0, self.in_features, self.out_features

    def __repr__(self) -> str:
        return _describe(self)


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
    """Quantizes a float [N, K] tensor to int8, int4, mxfp4 or nf4.

    `group_size="auto"` is one group a row for int8, 128 for int4, 32 for mxfp4 and 64 for nf4;
    None is one group a row. `symmetric=False` gives int8 and int4 integer zero points.
    """
    require_type("weight", weight, Tensor)
    require_type("format", format, str)
    require_type("symmetric", symmetric, bool)
    size = DEFAULT_GROUP_SIZES.get(format) if group_size == "auto" else group_size
    require_type("group_size", size, int, optional=True)
    codes, scales, *zeros = ops.quantize(weight.detach(), format, size or 0, symmetric)
    return QuantizedWeight(
        codes,
        scales,
        format,
        group_size=size,
        zeros=zeros[0] if zeros else None,
        in_features=weight.shape[1],
    )
