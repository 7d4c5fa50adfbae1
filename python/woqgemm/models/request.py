"""How a model is to be quantized, whether it is in memory or being loaded."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from woqgemm.errors import require_type
from woqgemm.models.linear import WoqLinear
from woqgemm.weights import GroupSize, QuantizedWeight, quantize


class Request:
    """`quantize_model`'s options, checked before any work is done."""

    def __init__(
        self,
        format: str | None,
        *,
        group_size: GroupSize = "auto",
        symmetric: bool = True,
        skip: str | Iterable[str] = (),
        precision: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        require_type("format", format, str, optional=True)
        self.format, self.group_size, self.symmetric = format, group_size, symmetric
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        for pattern in self.skip:
            require_type("an item of skip", pattern, str)
        self.options: dict[str, Any] = {"precision": precision, "batch_invariant": batch_invariant}
        with torch.device("cpu"):
            WoqLinear(self.quantize(torch.zeros(1, 32), ""), **self.options)

    def quantize(self, weight: Tensor, name: str, *, is_head: bool = False) -> QuantizedWeight:
        """`name` is the layer's. With no format, what has to be quantized becomes int8."""
        format = self.format or "int8"
        return quantize(weight, format=format, group_size=self.group_size, symmetric=self.symmetric)
