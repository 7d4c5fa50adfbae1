"""PEFT trains and loads some modules whole, by their parameters, and a quantized one has none.

It has no hook for that, so a few of its functions are wrapped here. They do nothing more for a
model with no quantized module.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from woqgemm import migrations
from woqgemm.models import WoqEmbedding, WoqLinear
from woqgemm.models.convert import dequantize_model
from woqgemm.models.experts import STACKS, WoqExperts


def _update(own: Any, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """An adapter's copy of one of its `modules_to_save` is a float module."""
    own(wrapper, adapter_name, *args, **kwargs)
    copies = wrapper.modules_to_save
    if dequantize_model(copies):
        copies[adapter_name].requires_grad_(adapter_name == wrapper.active_adapter)


def _inject_parameters(own: Any, tuner: Any, peft_config: Any, model: Any, **kwargs: Any) -> Any:
    """So is a module with one of the `target_parameters`, which is how experts are adapted."""
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    chosen = {
        module
        for name, module in model.named_modules()
        if isinstance(module, WoqExperts | WoqLinear)
        for leaf in (("weight",) if isinstance(module, WoqLinear) else STACKS)
        if f".{name}.{leaf}".endswith(targets)
    }
    if chosen:
        warnings.warn(
            f"{len(chosen)} modules whose parameters the adapter changes are now held in float",
            stacklevel=2,
        )
        dequantize_model(model, getattr(model, "dtype", None), only=chosen)
        if quantizer := getattr(model, "hf_quantizer", None):
            quantizer.attach(model)  # a layer may have no quantized part left
    return own(tuner, peft_config, model, **kwargs)


def _unload_and_optionally_merge(own: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Nothing will be unmerged now, and a float copy may have replaced a tied head."""
    model: nn.Module = own(tuner, *args, **kwargs)
    modules = set(model.modules())
    for module in modules:
        if isinstance(module, WoqLinear):
            module._history = ()
        elif isinstance(module, WoqEmbedding) and module.linear not in modules:
            module._modules["linear"] = module.linear  # no other module saves or casts it
    return model


def _set_state(own: Any, model: Any, state: Any, adapter_name: str = "default", **rest: Any) -> Any:
    state = migrations.adapter_with_float_modules(model, state, adapter_name, dequantize_model)
    return own(model, state, adapter_name, **rest)


def install() -> None:
    from peft import peft_model
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils.other import ModulesToSaveWrapper

    _wrap(ModulesToSaveWrapper, "update", _update)
    _wrap(BaseTuner, "_inject_parameters", _inject_parameters)
    _wrap(BaseTuner, "_unload_and_optionally_merge", _unload_and_optionally_merge)
    _wrap(peft_model, "set_peft_model_state_dict", _set_state)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if (own := vars(owner).get(name)) is not None:  # another release of PEFT must still import
        setattr(owner, name, functools.wraps(own)(lambda *a, **k: wrapper(own, *a, **k)))
