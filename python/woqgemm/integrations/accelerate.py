"""Takes what is not a product out of a transformers model's `forward`, and so its `generate`."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from woqgemm.integrations import attention, fused_step
from woqgemm.integrations.cache import cache_argument, grow_in_place
from woqgemm.integrations.forward import runner_of, set_runner
from woqgemm.integrations.fused_layer import LAST_TOKEN_ONLY, FusedLayer, family_of, has_hooks


def accelerate(model: Any, *, compile: bool = False) -> None:
    """Changes `model` in place, but not its classes, its modules, its state or its precision."""
    attention.mark(model, compiled=compile)
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if FusedLayer.takes(module):
            set_runner(module, FusedLayer(module))
        elif fused_step.takes(module):
            set_runner(module, fused_step.step)
    if compile:
        _compile_layers(model)


def restore(model: Any) -> None:
    """Leaves nothing of `accelerate` in `model`."""
    attention.unmark(model)
    for module in model.modules():
        if runner_of(module) is not None:
            del module.forward
        for key in [key for key, f in module._forward_pre_hooks.items() if f is _before_forward]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def _compile_layers(model: Any) -> None:
    """All but the fused ones: entering a graph takes longer than all their Python does."""
    from woqgemm.integrations.compile import CompiledLayer, run_trial

    layers = []
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer) and "forward" not in vars(module):
            layers.append(CompiledLayer())
            set_runner(module, layers[-1])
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
    if type(model).__name__ != f"{family_of(model)}ForCausalLM" or not model.model.layers:
        return None
    body, layer = model.model, model.model.layers[-1]
    if type(runner_of(layer)) is not FusedLayer or fused_step.asks_for_more(model.config, kwargs):
        return None
    if any(map(has_hooks, (body, body.norm, *layer.modules()))):
        return None
    return int(layer.self_attn.layer_idx)
