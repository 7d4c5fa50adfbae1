"""What every reader returns: a config, and tensors that are read only when asked for."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from woqgemm.weights import PackedWeight, QuantizedWeight

_ACTIVATION_SCALE = re.compile(
    r"\.(?:input|input_global|output|activation|q|k|v|kv|prob)_(?:scale|scale_ub|zero_point)$"
    r"|_proj_activation_scale$"
)


@dataclass(frozen=True)
class Entry:
    """One tensor, or one quantized [N, K] weight, which has no dtype.

    What `read` returns may be a view of a mapped file. The mapping, and the memory that it takes,
    go with the last reference, so whatever is kept must be copied.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    read: Callable[[], Tensor | QuantizedWeight | PackedWeight]
    options: Mapping[str, Any] = field(default_factory=dict)  # that its layer was saved with
    # Of a stack that is stored quantized: one matrix, by its index and whether to transpose it.
    read_matrix: Callable[[int, bool], QuantizedWeight] | None = None

    @property
    def quantized(self) -> bool:
        return self.dtype is None

    def read_tensor(self) -> Tensor:
        value = self.read()
        return value if isinstance(value, Tensor) else value.dequantize()


@dataclass(frozen=True)
class Checkpoint:
    """Entries go by the names that a float checkpoint of the same model would have."""

    config: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def quantized(self) -> bool:
        return any(entry.quantized for entry in self.entries.values())


def take(entries: dict[str, Entry], name: str, dtype: torch.dtype | None, *shape: int) -> Entry:
    """Removes and returns a part of a quantized weight. None is any float, and -1 any size."""
    entry = entries.pop(name, None)
    if entry is None:
        raise ValueError(f"{name} is missing from the checkpoint")
    if not (entry.dtype == dtype if dtype else is_plain_float(entry.dtype)):
        raise ValueError(f"{name} has dtype {entry.dtype}; it must be {dtype or 'a float'}")
    if len(shape) != len(entry.shape) or any(
        wanted not in (-1, size) for wanted, size in zip(shape, entry.shape, strict=True)
    ):
        needed = ", ".join("any" if size == -1 else str(size) for size in shape)
        raise ValueError(
            f"{name} has shape {list(entry.shape)}; the quantization config and the layer's other "
            f"tensors need [{needed}]"
        )
    return entry


def is_plain_float(dtype: torch.dtype | None) -> bool:
    """False for 8-bit floats too, which mean nothing without their scales."""
    return dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def layers_with(entries: dict[str, Entry], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in entries if name.endswith(suffix)]


def warn_of_activations() -> None:
    warnings.warn(
        "this checkpoint quantizes activations too; only its weights' quantization is used",
        stacklevel=2,
    )


def drop_activation_scales(entries: dict[str, Entry]) -> None:
    """Activations and the KV cache stay in floating point here, so their scales have no use."""
    for name in [name for name in entries if _ACTIVATION_SCALE.search(name)]:
        del entries[name]
