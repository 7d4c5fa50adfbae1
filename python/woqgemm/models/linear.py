"""A linear layer that holds one copy of its weight, packed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.errors import require_type
from woqgemm.linear import woq_linear
from woqgemm.weights import PackedWeight, QuantizedWeight, require_weight

_STATE_KEYS = ("codes", "scales", "zeros", "offsets", "g_idx")


@dataclass(frozen=True)
class WeightInfo:
    """What `layer.weight` gives: the facts that model code asks of a weight, and no values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]


class WoqLinear(nn.Module):
    """`woq_linear` as a module. Its `state_dict` holds plain codes and scales, not packed bytes.

    `dtype` is what `weight.dtype` reports, and follows `.to()`; by default it is the bias's, or
    torch's default. The result always has x's dtype.
    """

    packed: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        weight: QuantizedWeight | PackedWeight,
        bias: Tensor | None = None,
        *,
        precision: str = "auto",
        batch_invariant: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_weight(weight)
        require_type("bias", bias, Tensor, optional=True)
        packed = weight if isinstance(weight, PackedWeight) else weight.pack()
        self.format = packed.format
        self.group_size = packed.group_size
        self.in_features = packed.in_features
        self.out_features = packed.out_features
        self.precision = precision
        self.batch_invariant = batch_invariant
        self.dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        self.register_buffer("packed", packed.data, persistent=False)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        # A call with no rows refuses a bad bias or option now, and not at the first token.
        if not packed.data.is_meta and (bias is None or not bias.is_meta):
            self.forward(torch.empty(0, self.in_features, dtype=torch.float32, device="cpu"))

    @property
    def packed_weight(self) -> PackedWeight:
        """The layer's weight. It shares the layer's bytes."""
        return PackedWeight._of(
            self.packed, self.format, self.group_size, self.in_features, self.out_features
        )

    @property
    def weight(self) -> WeightInfo:
        shape = torch.Size((self.out_features, self.in_features))
        return WeightInfo(shape, self.dtype, self.packed.device)

    def forward(self, x: Tensor) -> Tensor:
        return woq_linear(
            x,
            self.packed_weight,
            self.bias,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}, group_size={self.group_size}, "
            f"precision={self.precision!r}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "WoqLinear":
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.packed.device)).dtype
        # Module.type() casts integer buffers too, but these are bytes and not numbers.
        keeps_bytes = fn(self.packed.new_empty(0)).dtype == torch.uint8
        apply: Callable[..., Any] = super()._apply
        apply(lambda t: fn(t) if keeps_bytes or t is not self.packed else t, recurse)
        return self

    def _plain_tensors(self) -> dict[str, Tensor]:
        weight = self.packed_weight.unpack()
        return {key: t for key in _STATE_KEYS if (t := getattr(weight, key)) is not None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: t for key, t in self._plain_tensors().items()})
        # int4 and nf4 tensors look alike, so note which these are where the container allows it.
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]].update(self._layout())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _layout(self) -> dict[str, Any]:
        one_group = (self.group_size or self.in_features) >= self.in_features
        return {"format": self.format, "group_size": None if one_group else self.group_size}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [key for key in _STATE_KEYS if prefix + key in state_dict]
        given = {key: state_dict.pop(prefix + key) for key in keys}
        current = {} if self.packed.is_meta else self._plain_tensors()
        missing_keys += [prefix + key for key in current or _STATE_KEYS[:2] if key not in given]
        if given:
            try:
                self._load_weight(current | given, local_metadata)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"while loading {prefix}codes: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, tensors: dict[str, Any], metadata: dict[str, Any]) -> None:
        for name, ours in self._layout().items():
            if metadata.get(name, ours) != ours:
                raise ValueError(f"the state has {name}={metadata[name]}; the layer has {ours}")
        weight = QuantizedWeight(
            **tensors, format=self.format, group_size=self.group_size, in_features=self.in_features
        )
        if weight.out_features != self.out_features:
            raise ValueError(
                f"the state has {weight.out_features} rows; the layer has {self.out_features}"
            )
        data = weight.pack().data
        # In place where it can be, so that layers which share the bytes go on sharing them.
        writable = not self.packed.is_meta and not self.packed.is_inference()
        if writable and data.shape == self.packed.shape:
            self.packed.copy_(data)
        else:
            self.packed = data
