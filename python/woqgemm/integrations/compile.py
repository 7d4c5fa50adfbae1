"""Compiles a model's repeated layer, once for all its copies and for any length.

A graph that indexed the cache by its layer would serve that layer alone. So the cache grows
outside the graph, by blank positions, and the graph gets the one layer's tensors to fill in.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from woqgemm.inductor import backend
from woqgemm.integrations.cache import GrowingLayer
from woqgemm.linear import _is_unobserved

# Their `update` returns the new positions last, in memory that the cache keeps.
_FILLABLE = (GrowingLayer, DynamicSlidingWindowLayer, DynamicLayer)
_INDUCTOR_OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # Dynamo's guards have just checked the same
    "cpp.min_chunk_size": 8192,  # one token's norms are shorter than a parallel region's start
}
# One or many sequences and tokens, with or without a mask, for a few kinds of layer and model.
_MOST_GRAPHS = 64


class _Blanks:
    """Stands for the cache inside a graph."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        end = self.keys.shape[2]
        positions = torch.arange(end - keys.shape[2], end)
        self.keys.index_copy_(2, positions, keys)
        self.values.index_copy_(2, positions, values)
        return self.keys, self.values


@dataclass
class _Witness:
    """Stands for the cache in a trial, and notes what the layer does with it."""

    cache: Any
    updates: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    only_updated: bool = True

    def update(self, keys: Tensor, values: Tensor, index: int, *args: Any, **kwargs: Any) -> Any:
        self.updates.append((index, keys, values))
        return self.cache.update(keys, values, index, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        self.only_updated = False
        return getattr(self.cache, name)


def _own_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@functools.cache
def _compiled_forward() -> Any:
    return torch.compile(  # type: ignore[call-overload]
        _own_forward,
        backend=backend,
        dynamic=True,
        options=_INDUCTOR_OPTIONS,
        recompile_limit=_MOST_GRAPHS,
    )


def _call_with(
    forward: Any, layer: Any, args: Any, kwargs: dict[str, Any], cache: Any, stand_in: Any
) -> Any:
    args = [stand_in if value is cache else value for value in args]
    kwargs = {name: stand_in if value is cache else value for name, value in kwargs.items()}
    return forward(layer, *args, **kwargs)


class CompiledLayer:
    """Called with a layer and the arguments of its `forward`.

    With a cache, a layer is compiled only if a trial has shown that all it does is append to it
    once. A recurrent layer, or one that also attends to an encoder, runs as it is.
    """

    def __init__(self) -> None:
        self.on_trial = False
        self._appends: tuple[int, list[tuple[int, int]]] | None = None  # index, heads and sizes

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or not _is_unobserved()
            # transformers collects these through hooks, which a graph that exists would not call.
            or kwargs.get("output_attentions")
            or kwargs.get("output_router_logits")
            or "write_index" in kwargs  # continuous batching has a cache of another kind
        ):
            return _own_forward(layer, *args, **kwargs)
        cache = next((v for v in (*kwargs.values(), *args) if isinstance(v, Cache)), None)
        if self.on_trial:
            return self._try(layer, args, kwargs, cache)
        if cache is None:
            return _compiled_forward()(layer, *args, **kwargs)
        if self._appends is None or not args or not _is_fillable(cache, self._appends[0]):
            return _own_forward(layer, *args, **kwargs)
        (index, shapes), hidden = self._appends, args[0]
        batch, count = hidden.shape[:2]
        blanks = [hidden.new_empty((batch, heads, count, size)) for heads, size in shapes]
        stand_in = _Blanks(*cache.update(*blanks, index))
        return _call_with(_compiled_forward(), layer, args, kwargs, cache, stand_in)

    def _try(self, layer: Any, args: Any, kwargs: dict[str, Any], cache: Any) -> Any:
        if not args or not hasattr(cache, "layers"):
            return _own_forward(layer, *args, **kwargs)
        witness = _Witness(cache)
        result = _call_with(_own_forward, layer, args, kwargs, cache, witness)
        if witness.only_updated and len(witness.updates) == 1:
            (index, *added), hidden = witness.updates[0], args[0]
            if all(t.dim() == 4 and t.shape[::2] == hidden.shape[:2] for t in added) and all(
                t.dtype == hidden.dtype for t in added
            ):
                self._appends = index, [(t.shape[1], t.shape[3]) for t in added]
        return result


def _is_fillable(cache: Any, index: int) -> bool:
    layers = getattr(cache, "layers", None)
    if layers is None or cache.offloading:
        return False
    kind = type(layers[index]) if index < len(layers) else cache.layer_class_to_replicate
    return kind in _FILLABLE


def run_trial(model: Any, layers: list[CompiledLayer]) -> None:
    """Gives a decoder of text a few tokens, uncompiled, to see how its layers use their cache."""
    takes_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    if not layers or not takes_text or not model.can_generate():
        return
    for layer in layers:
        layer.on_trial = True
    with torch.no_grad():
        model(input_ids=torch.zeros((1, 3), dtype=torch.int64), use_cache=True)
    for layer in layers:
        layer.on_trial = False
