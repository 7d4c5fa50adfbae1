"""A linear layer that holds one copy of its weight, packed."""

import json
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm import migrations
from woqgemm.codegen.formats import FORMATS
from woqgemm.core.errors import require_type
from woqgemm.linear import woq_linear
from woqgemm.models import undo
from woqgemm.models.replacement import is_conv1d, original_of
from woqgemm.models.requantize import requantize
from woqgemm.models.weight_view import WeightView
from woqgemm.weights import AS_INTEGERS, PackedWeight, QuantizedWeight, as_integers, require_weight

_STATE_KEYS = ("codes", "scales", "zeros", "offsets", "g_idx")
_WIDENED = {"format": "int8", "group_size": 32}  # what blocks become when all is written to


class StateWithViews(OrderedDict[str, Tensor]):
    """A `destination` for `state_dict`, in which each quantized weight is one `WeightView`."""


class WoqLinear(nn.Linear):
    """`woq_linear` as a module. Its `state_dict` holds plain codes and scales, not packed bytes.

    `dtype` is what `weight.dtype` reports, and follows `.to()`; by default it is the bias's, or
    torch's default. The result always has x's dtype.
    """

    packed: Tensor
    _history: undo.History = ()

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
        """Decodes its values when they are read, and quantizes those that are written."""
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
            self._write(value, undoable=False)
        else:
            super().__setattr__(name, value)

    @torch.no_grad()
    def _write(self, values: Tensor, *, undoable: bool) -> None:
        """An `undoable` write, as of an adapter, keeps the bytes that it replaces."""
        require_type("weight", values, Tensor)
        if isinstance(values, WeightView) and values.is_whole():
            if values.layer is not self:
                self._hold(values.layer.packed_weight)
            return
        floats = values.clone() if isinstance(values, WeightView) else values.detach()
        if not floats.is_floating_point() or not floats.is_cpu:
            raise ValueError(f"weight is {floats.dtype} on {floats.device}; it must be CPU floats")
        old = self.packed_weight
        history: undo.History = ()
        if undoable and floats.shape == old.shape and floats.numel():
            record = undo.record(floats, old, self.dtype)
            if earlier := undo.undone(self._history, record, floats, self.dtype):
                self._hold(*earlier)
                return
            history = undo.extended(self._history, record)
        weight = requantize(floats, old, self.dtype)
        if self.format != weight.format:
            warnings.warn(
                f"a {self.format} layer whose weight is written to becomes int8, which keeps "
                "small changes",
                stacklevel=1,
            )
        if weight is not old:
            self._hold(weight, history)

    def _hold(self, weight: PackedWeight, history: undo.History = ()) -> None:
        self._describe(weight)
        self.packed, self._history = weight.data, history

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
        return _tensors_of(self.packed_weight.unpack())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if isinstance(destination, StateWithViews):
            tensors = {"weight": self.weight}
        else:
            # The codes of several formats look alike, and safetensors keeps nothing but tensors.
            tensors = self._plain_tensors()
            text = json.dumps(self._layout() | {"tensors": list(tensors)})
            tensors["format"] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        destination.update({prefix + key: t for key, t in tensors.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _layout(self) -> dict[str, Any]:
        return {"format": self.format, "group_size": self._stated(self.group_size)}

    def _stated(self, group_size: int | None) -> int | None:
        """One group a row has one name, however long the group is."""
        return None if (group_size or self.in_features) >= self.in_features else group_size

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
        keys = [key for key in (*_STATE_KEYS, "format") if prefix + key in state_dict]
        given = {key: state_dict.pop(prefix + key) for key in keys}
        # A float model's state has a Conv1D's weight as [K, N].
        step = -1 if is_conv1d(original_of(self)) else 1
        shape = getattr(state_dict.get(prefix + "weight"), "shape", None)
        try:
            if not given and shape == self.packed_weight.shape[::step]:
                floats = state_dict.pop(prefix + "weight")
                self._write(floats.T if step < 0 else floats, undoable=False)
            else:
                missing_keys += [prefix + key for key in self._load_weight(given, local_metadata)]
        except (ValueError, TypeError) as error:
            error_msgs.append(f"while loading {prefix}{'codes' if given else 'weight'}: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, given: dict[str, Any], metadata: dict[str, Any]) -> list[str]:
        """Returns the keys that are missing, whose tensors stay: a state may come in shards."""
        current = {} if self.packed.is_meta else self._plain_tensors()
        ours, has_blocks = self._layout(), FORMATS[self.format].block is not None
        if "format" in given:
            theirs, keys = _read_format(given.pop("format"))
        else:
            theirs = migrations.layout_of_untagged_state(
                metadata, given, ours, has_blocks, self.in_features
            )
            keys = []
        group_size = self.group_size
        if theirs == ours | {"format": AS_INTEGERS.get(self.format)}:
            current = current and _tensors_of(as_integers(self.packed_weight.unpack()))
        elif has_blocks and theirs in (_WIDENED, _WIDENED | {"group_size": self._stated(32)}):
            group_size = 32
        elif theirs != ours:
            name = next(name for name in ours if theirs[name] != ours[name])
            raise ValueError(f"the state has {name}={theirs[name]}; the layer has {ours[name]}")
        keys = keys or list(current or _STATE_KEYS[:2])
        if given:
            tensors: dict[str, Any] = {key: current[key] for key in keys if key in current} | given
            layout = {"format": theirs["format"], "group_size": group_size}
            self._load(QuantizedWeight(**tensors, **layout, in_features=self.in_features))
        return [key for key in keys if key not in given]

    def _load(self, weight: QuantizedWeight) -> None:
        if weight.out_features != self.out_features:
            raise ValueError(
                f"the state has {weight.out_features} rows; the layer has {self.out_features}"
            )
        packed = weight.pack()
        # In place where it can be, so that layers which share the bytes go on sharing them.
        writable = not self.packed.is_meta and not self.packed.is_inference()
        if writable and packed.format == self.format and packed.data.shape == self.packed.shape:
            packed.data = self.packed.copy_(packed.data)
        self._hold(packed)


def _tensors_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {key: t for key in _STATE_KEYS if (t := getattr(weight, key)) is not None}


def _read_format(tensor: Tensor) -> tuple[dict[str, Any], list[str]]:
    """The layout that a state's `format` tensor gives, and the keys of its other tensors."""
    try:
        values = json.loads(bytes(tensor.tolist()))
        layout = {name: values[name] for name in ("format", "group_size")}
        return layout, [key for key in _STATE_KEYS if key in values["tensors"]]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError("its format tensor is damaged, or was cast from uint8") from error
