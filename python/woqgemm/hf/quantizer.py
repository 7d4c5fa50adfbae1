"""The quantizer that transformers calls while it loads, saves and dequantizes a model.

This is imported from within transformers' own import, so its methods import what they need of it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import (
    AutoHfQuantizer,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from woqgemm.checkpoints import packed
from woqgemm.checkpoints.entries import Checkpoint
from woqgemm.checkpoints.settings import Settings
from woqgemm.core.memory import SMALLER_MODEL, fitting
from woqgemm.hf import methods
from woqgemm.models.convert import dequantize_model
from woqgemm.models.options import ModelOptions, listing_options, with_defaults
from woqgemm.models.request import Request
from woqgemm.models.tensor_parallel import Ranks

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Opened:
    """What `woqgemm.from_pretrained` adds to a config, which transformers copies as it goes."""

    checkpoint: Checkpoint
    ranks: Ranks | None

    def __deepcopy__(self, memo: Any) -> "Opened":
        return self


@register_quantization_config(packed.METHOD)
class WoqConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """For the `quantization_config` of transformers' `from_pretrained`.

    The options are those of `quantize_model`.
    """

    _opened: Opened | None = None
    _stored: dict[str, Any] | None = None  # what a saved model's config.json has
    _calibration: Any = None  # no part of a config that is printed or saved

    @listing_options()
    def __init__(self, format: str | None = "int8", **options: "Unpack[ModelOptions]") -> None:
        request, values = Request(format, **options), with_defaults(options)
        self._calibration = values.pop("calibration")
        self.quant_method, self.format = packed.METHOD, format
        self.__dict__.update(values, skip=request.skip)

    def _options(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "quant_method" and k[0] != "_"}

    def _request(self) -> Request:
        return Request(**self._options(), calibration=self._calibration)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._stored or {"quant_method": self.quant_method} | self._options())

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> "WoqConfig":
        if "version" not in config_dict:
            return cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        return cls._of_stored(config_dict)

    @classmethod
    def _of_stored(cls, description: dict[str, Any]) -> "WoqConfig":
        config = cls(None, precision=None, batch_invariant=None)  # each layer's are in the file
        config._stored = description
        return config


@register_quantizer(packed.METHOD)
class WoqQuantizer(HfQuantizer):  # type: ignore[misc]
    """transformers finds the files, builds the model and loads its floats; the rest is read here.

    Its own loader would keep every page of a float checkpoint resident until the last is read.
    """

    quantization_config: WoqConfig
    is_trainable = is_compileable = True
    is_qat_trainable = True  # biases and norms learn, so Trainer need not ask for adapters
    _loading: Any = None
    _assembly: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Through transformers' registry, so that a pickle does not name this class."""
        return AutoHfQuantizer.from_config, (self.quantization_config,), vars(self)

    def bind_method(self, name: str, model: Any) -> Any:
        """Pickles call this for each method that their model has of ours."""
        return methods.bind(name, model)

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if any(str(device) != "cpu" for device in devices):
            raise ValueError(f"device_map is {device_map}; woqgemm's layers run on the CPU only")

    def update_device_map(self, device_map: Any) -> dict[str, str]:
        """Without a map, transformers asks a parameter that is still on the meta device."""
        return {"": "cpu"}

    def update_attn_implementation(self, config: Any) -> Any:
        # To find a dtype transformers would open the weights, before a pickle can be refused.
        config.dtype = config.dtype or torch.float32
        return config

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        from woqgemm.checkpoints.shards import refuse_pickles

        refuse_pickles(checkpoint_files or [])
        opened = self.quantization_config._opened
        self.quantization_config._opened = model.config.quantization_config._opened = None
        with torch.device("cpu"), fitting("the model", SMALLER_MODEL):
            self._loading = model, opened or Opened(self._open(checkpoint_files), None)

    def _open(self, files: list[str] | None) -> Checkpoint:
        from woqgemm.checkpoints import reader, shards

        if files is None:
            raise ValueError("WoqConfig needs a checkpoint; for a state_dict, use quantize_model")
        entries = shards.list_files(files)
        if self.pre_quantized:
            packed.read_packed(entries, Settings("config.json", self.quantization_config.to_dict()))
        reader.refuse_quantized(entries, packed.METHOD if self.pre_quantized else None)
        return Checkpoint({}, entries)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The last call before loading, and the first that gives the caller's `key_mapping`.

        transformers 5.20 does not pass the model.
        """
        from woqgemm.hf.loading.assembly import Assembly
        from woqgemm.hf.loading.blueprint import Blueprint

        if self._loading is not None:  # an adapter is loaded through here too
            (model, opened), self._loading = self._loading, None
            blueprint = Blueprint(model, opened.checkpoint.entries, weight_conversions)
            request = self.quantization_config._request()
            self._assembly = Assembly(blueprint, request, model.config.dtype, opened.ranks)
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        assembly, self._assembly = self._assembly, None
        assembly.run()
        self.quantization_config.update(**assembly.usual_options())
        self.pre_quantized = False
        self.attach(model)
        if not methods.quantized_parts(model):
            self.remove_quantization_config(model)
        return model

    def attach(self, model: nn.Module) -> None:
        """Makes each transformers model in `model` that has a quantized layer know that it has."""
        from woqgemm.hf.accelerate import accelerate

        inner: set[nn.Module] = set()
        for part in methods.quantized_parts(model):
            if part not in inner:
                accelerate(part)
                inner.update(part.modules())
            part.hf_quantizer, part.is_quantized = self, True
            part.quantization_method = packed.METHOD
            methods.install(part)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Any]:
        from woqgemm.hf.saving import stored_form

        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # transformers saves the adapter alone
        tensors, description = stored_form(model)
        model.config.quantization_config = WoqConfig._of_stored(description)
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        from woqgemm.hf.accelerate import restore

        parts = methods.quantized_parts(model)
        dequantize_model(model, dtype)
        restore(model)
        for part in parts:
            methods.uninstall(part)
            self.remove_quantization_config(part)
        return model if dtype is None else model.to(dtype)
