"""How a model is to be quantized, whether it is in memory or being loaded."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from woqgemm.core.errors import require_type
from woqgemm.core.memory import fitting
from woqgemm.models.linear import WoqLinear
from woqgemm.models.options import LAYER_DEFAULTS, ModelOptions, with_defaults
from woqgemm.quantization import RECIPE, input_mean_squares, quantize_4bit
from woqgemm.weights import PackedWeight, QuantizedWeight, quantize

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Request:
    """`quantize_model`'s options, checked before any work is done."""

    def __init__(self, format: str | None, **options: "Unpack[ModelOptions]") -> None:
        given = with_defaults(options)
        self.format, self.group_size, self.symmetric = (
            format,
            given["group_size"],
            given["symmetric"],
        )
        self.calibration = calibration = given["calibration"]
        require_type("format", format, str, optional=True)
        if not isinstance(calibration, Tensor):
            require_type("calibration", calibration, str, optional=True)
        if isinstance(calibration, str) and "\0" in calibration:
            raise ValueError("the calibration text has NUL characters, as UTF-16 read as UTF-8 has")
        if format == RECIPE and (self.group_size != "auto" or self.symmetric is not True):
            raise ValueError(f"{RECIPE} chooses groups and offsets itself; give neither")
        if format != RECIPE and calibration is not None:
            raise ValueError(f"format is {format!r}; calibration is only for {RECIPE!r}")
        skip = given["skip"]
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        for pattern in self.skip:
            require_type("an item of skip", pattern, str)
        self._given = {name: given[name] for name in LAYER_DEFAULTS if given[name] is not None}
        self.options = self.options_over({})
        self._mean_squares: dict[str, Tensor] = {}
        with torch.device("cpu"):
            WoqLinear(self.quantize(torch.zeros(1, 32), ""), **self.options)

    def options_over(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A layer's options: those that were given, or else those that it was saved with."""
        return {**LAYER_DEFAULTS, **saved, **self._given}

    def calibrate(self, model: Any) -> None:
        """Runs the float model on the calibration text, which must be token ids by now."""
        ids = self.calibration
        if isinstance(ids, str) or not hasattr(model, "main_input_name"):
            raise ValueError(f"calibration needs a transformers model, not {type(model).__name__}")
        if ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"calibration has dtype {ids.dtype}; token ids are int64 or int32")
        size = getattr(model.config.get_text_config(), "vocab_size", None)
        if size and (outside := ids[(ids < 0) | (ids >= size)]).numel():
            raise ValueError(f"calibration has the token id {outside[0]}; the model has {size}")
        with fitting("the calibration run", "leave out calibration (--calibration)"):
            self._mean_squares = input_mean_squares(model, ids)

    def quantize(self, weight: Tensor, name: str, *, is_head: bool = False) -> QuantizedWeight:
        """`name` is the layer's. With no format, what has to be quantized becomes int8."""
        if self.format == RECIPE:
            squares = self._mean_squares.get(name)
            name = name.removesuffix(".base_layer")  # PEFT's name for a layer under an adapter
            return quantize_4bit(weight, name, is_head=is_head, mean_squares=squares)
        format = self.format or "int8"
        return quantize(weight, format=format, group_size=self.group_size, symmetric=self.symmetric)

    def accepts(self, weight: QuantizedWeight | PackedWeight, name: str, *, is_head: bool) -> bool:
        """Whether a stored weight has the format that it would be given."""
        if self.format != RECIPE:
            return weight.format == self.format
        no_rows = torch.empty(0, weight.in_features, device="cpu")
        return weight.format == self.quantize(no_rows, name, is_head=is_head).format
