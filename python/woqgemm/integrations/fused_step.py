"""One decoded token through a model of fused layers, at one native call a layer.

Each layer's weights sweep the interpreter out of the caches, so Python costs ten times more between
two layers than it does in a row. A step therefore gathers all the layers' operands first.
"""

import dataclasses
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from woqgemm.integrations import attention, decoder_ops
from woqgemm.integrations.cache import GrowingLayer, cache_argument
from woqgemm.integrations.forward import runner_of
from woqgemm.integrations.fused_layer import FusedLayer, Unfit, family_of, has_hooks, may_fuse

# A call with any other argument that is set goes to the model's own `forward`.
_UNDERSTOOD = frozenset(
    {"input_ids", "attention_mask", "position_ids", "cache_position"}
    | {"cache", "past_key_values", "use_cache", "return_dict"}
)
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_CACHE_FIELD = dataclasses.fields(BaseModelOutputWithPast)[1].name


def takes(body: Any) -> bool:
    return type(body).__name__ == f"{family_of(body)}Model"


def asks_for_more(config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call is to return anything from inside the layers."""
    return any(kwargs.get(name) or getattr(config, name, False) for name in _OUTPUTS)


def step(body: Any, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a model without its head."""
    try:
        if args or not may_fuse(body):
            raise Unfit
        return _step(body, kwargs)
    except Unfit:
        pass
    return type(body).forward(body, *args, **kwargs)


def _check_call(config: Any, kwargs: dict[str, Any], length: int) -> None:
    mask, window = kwargs.get("attention_mask"), getattr(config, "sliding_window", None)
    if (
        any(kwargs[name] is not None for name in kwargs.keys() - _UNDERSTOOD - {*_OUTPUTS})
        or asks_for_more(config, kwargs)
        or not kwargs.get("return_dict", config.return_dict)
        or config._attn_implementation != "sdpa"
        or (window and length > window)
        or (mask is not None and getattr(mask, "shape", ()) != (len(kwargs["input_ids"]), length))
    ):
        raise Unfit


def _step(body: Any, kwargs: dict[str, Any]) -> Any:
    """Raises Unfit before it changes anything."""
    tokens, positions = kwargs.get("input_ids"), kwargs.get("position_ids")
    cache, config = kwargs.get(cache_argument(kwargs)), body.config
    layers = list(body.layers)[: config.num_hidden_layers]
    if tokens is None or positions is None or not tokens.shape[1:] == positions.shape[1:] == (1,):
        raise Unfit
    if (
        not layers
        or cache is None
        or len(getattr(cache, "layers", ())) < len(layers)
        or cache.offloading
    ):
        raise Unfit

    plans = []
    for layer in layers:
        fused, children = runner_of(layer), layer._modules
        if type(fused) is not FusedLayer or has_hooks(layer):
            raise Unfit
        held = cache.layers[children["self_attn"].layer_idx]
        room = held.room_for(1) if type(held) is GrowingLayer else None
        if room is None or (dtype := room.keys.dtype) not in attention.DTYPES:
            raise Unfit
        state, heads, output = fused.attention_operands(children, dtype)
        if state["head_dim"] not in attention.HEAD_SIZES:
            raise Unfit
        mlp = fused.mlp_operands(children, dtype)
        operands = (state["scaling"], *heads, *output, *(mlp or decoder_ops.NO_MLP))
        plans.append((held, room, operands, None if mlp else (fused, children)))
    _check_call(config, kwargs, plans[0][1].length + 1)
    norm = fused.norm_operands(body.norm, dtype)

    hidden = body.embed_tokens(tokens)
    cos, sin = body.rotary_emb(hidden, position_ids=positions)
    mask = kwargs.get("attention_mask")
    mask = None if mask is None else mask.to(torch.bool).view(len(mask), 1, 1, -1)
    for held, room, operands, rest in plans:
        hidden, keys, values = decoder_ops.decode_layer(
            hidden, cos, sin, mask, room.keys, room.values, room.length, *operands
        )
        held.hold(room, keys, values)
        if rest is not None:
            hidden = rest[0].add_other_mlp(rest[1], hidden, hides_router=True)
    has_experts = hasattr(config, "output_router_logits")
    kind = MoeModelOutputWithPast if has_experts else BaseModelOutputWithPast
    return kind(last_hidden_state=decoder_ops.rms_norm(hidden, *norm), **{_CACHE_FIELD: cache})
