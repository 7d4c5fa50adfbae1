"""A linear layer that holds one copy of its weight, packed."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.codegen.formats import FORMATS
from woqgemm.core.errors import require_type
from woqgemm.linear import woq_linear
from woqgemm.models.weight_view import WeightView
from woqgemm.weights import PackedWeight, QuantizedWeight, quantize, require_weight

_STATE_KEYS = ("codes", "scales", "zeros", "offsets", "g_idx")


class StateWithViews(OrderedDict[str, Tensor]):
    """A `destination` for `state_dict`, in which each quantized weight is one `WeightView`."""


class WoqLinear(nn.Linear):
    """`woq_linear` as a module. Its `state_dict` holds plain codes and scales, not packed bytes.

    `dtype` is what `weight.dtype` reports, and follows `.to()`; by default it is the bias's, or
    torch's default. The result always has x's dtype.
    """

    packed: Tensor

    def __init__(
        self,
        weight: QuantizedWeight | PackedWeight,
        bias: Tensor | None = None,
        *,
        precision: str = "auto",
        batch_invariant: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        require_weight(weight)
        require_type("bias", bias, Tensor, optional=True)
        packed = weight if isinstance(weight, PackedWeight) else weight.pack()
        self._describe(packed)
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
    def weight(self) -> Tensor:  # type: ignore[override]
        """Decodes its values when they are read. Values written to it are quantized to int8."""
        if torch.compiler.is_compiling():  # a graph that asks only for the dtype drops this
            return self.packed_weight.dequantize(dtype=self.dtype)
        return WeightView.of(self)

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

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign(value)
        else:
            super().__setattr__(name, value)

    def _assign(self, values: Tensor) -> None:
        require_type("weight", values, Tensor)
        if isinstance(values, WeightView) and values.is_whole():
            weight = values.layer.packed_weight
        else:
            floats = values.clone() if isinstance(values, WeightView) else values.detach()
            weight = _requantized(floats, self.packed_weight).pack()
            if self.format != weight.format:
                warnings.warn(
                    f"a {self.format} layer whose weight is written to becomes int8, which keeps "
                    "small changes",
                    stacklevel=1,
                )
        self._describe(weight)
        self.packed = weight.data

    def _describe(self, weight: PackedWeight) -> None:
        self.format = weight.format
        self.group_size = weight.group_size
        self.in_features = weight.in_features
        self.out_features = weight.out_features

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
        as_view = isinstance(destination, StateWithViews)
        tensors = {"weight": self.weight} if as_view else self._plain_tensors()
        destination.update({prefix + key: t for key, t in tensors.items()})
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
        floats = state_dict.get(prefix + "weight")
        if not given and getattr(floats, "shape", None) == self.packed_weight.shape:
            self.weight = state_dict.pop(prefix + "weight")  # type: ignore[misc]
        else:
            missing_keys += [prefix + key for key in current or _STATE_KEYS[:2] if key not in given]
        if given:
            try:
                self._load_weight(current | given, local_metadata)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"while loading {prefix}codes: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _is_widened(self, tensors: dict[str, Any]) -> bool:
        """0.1.0 held GGUF's K-quants as int8 in groups of 32, and its states have them so."""
        is_int8 = getattr(tensors.get("codes"), "dtype", None) == torch.int8
        return is_int8 and FORMATS[self.format].block is not None

    def _load_weight(self, tensors: dict[str, Any], metadata: dict[str, Any]) -> None:
        layout = self._layout()
        format, group_size = self.format, self.group_size
        if self._is_widened(tensors):
            format, group_size = "int8", 32
            layout = {"format": format}
        for name, ours in layout.items():
            if metadata.get(name, ours) != ours:
                raise ValueError(f"the state has {name}={metadata[name]}; the layer has {ours}")
        weight = QuantizedWeight(
            **tensors, format=format, group_size=group_size, in_features=self.in_features
        )
        if weight.out_features != self.out_features:
            raise ValueError(
                f"the state has {weight.out_features} rows; the layer has {self.out_features}"
            )
        packed = weight.pack()
        data = packed.data
        self._describe(packed)
        # In place where it can be, so that layers which share the bytes go on sharing them.
        writable = not self.packed.is_meta and not self.packed.is_inference()
        if writable and data.shape == self.packed.shape:
            self.packed.copy_(data)
        else:
            self.packed = data


def _requantized(values: Tensor, old: PackedWeight) -> QuantizedWeight:
    """On the grid that `old` has, a small change such as a LoRA's would round to nothing.

    So a coarser format becomes int8, and int8 is rounded at random, which keeps the change's mean.
    """
    if old.format != "int8":
        return quantize(values, "int8", group_size=32)
    new = quantize(values, "int8", group_size=old.group_size)
    if new.shape == old.shape and (values - old.dequantize()).norm() < values.norm() / 10:
        k = new.in_features
        steps = new.scales.float().view(len(values), -1).repeat_interleave(new.group_size or k, 1)
        seed = int(new.codes.abs().sum())  # repeatable, but another for each layer and change
        noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed))
        new.codes.copy_((values / steps[:, :k] + noise).nan_to_num_().floor_().clamp_(-127, 127))
    return new
