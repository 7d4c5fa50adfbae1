"""Takes what is not a product out of a transformers model's `forward`, and so its `generate`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from woqgemm.integrations import attention
from woqgemm.integrations.cache import cache_argument, grow_in_place
from woqgemm.integrations.fused_layer import LAST_TOKEN_ONLY, FusedLayer, is_watched

# With any of these, a caller sees more of the last layer than the logits show.
_WHOLE_OUTPUTS = ("output_hidden_states", "output_router_logits")


class _Forward:
    """A layer's `forward`. It holds the layer weakly, so that dropping a model frees it at once."""

    def __init__(self, layer: nn.Module, run: Callable[..., Any]) -> None:
        self._layer, self.run = weakref.ref(layer), run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._layer(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self._layer(), self.run)


def accelerate(model: Any, *, compile: bool = False) -> None:
    """Changes `model` in place, but not its classes, its modules, its state or its precision."""
    attention.mark(model, compiled=compile)
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
    for module in model.modules():
        if "forward" not in vars(module) and FusedLayer.takes(module):
            module.forward = _Forward(module, FusedLayer(module))
    if compile:
        _compile_layers(model)


def _compile_layers(model: Any) -> None:
    """All but the fused ones: entering a graph takes longer than all their Python does."""
    from woqgemm.integrations.compile import CompiledLayer, run_trial

    layers = []
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer) and "forward" not in vars(module):
            layers.append(CompiledLayer())
            module.forward = _Forward(module, layers[-1])
    run_trial(model, layers)


def _before_forward(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    if torch.compiler.is_compiling():
        return None
    grow_in_place(kwargs.get(cache_argument(kwargs)))
    last = _layer_that_feeds_one_token(model, kwargs)
    return None if last is None else (args, kwargs | {LAST_TOKEN_ONLY: last})


def _layer_that_feeds_one_token(model: Any, kwargs: dict[str, Any]) -> int | None:
    """The last layer's index, if only the prompt's last token needs more of it than its cache."""
    tokens, kept = kwargs.get("input_ids"), kwargs.get("logits_to_keep")
    if type(kept) is not int or kept != 1 or tokens is None or tokens.shape[-1] == 1:
        return None
    body, config = model.base_model, model.config
    home = type(model).__module__
    if not type(model).__name__.endswith("ForCausalLM") or not hasattr(body, "layers"):
        return None
    layer = body.layers[-1]
    if type(layer).__module__ != home or not isinstance(vars(layer).get("forward"), _Forward):
        return None
    if not isinstance(layer.forward.run, FusedLayer) or layer._forward_hooks:
        return None
    asked = any(kwargs.get(name) or getattr(config, name, False) for name in _WHOLE_OUTPUTS)
    if asked or any(is_watched(m) for m in (body, body.norm, *layer.modules()) if m is not layer):
        return None
    return int(layer.self_attn.layer_idx)
