"""A layer of transformers' dynamic cache that grows in place. Its own copies all of itself for
each token, which for a long text moves more bytes than the weights have.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from woqgemm.integrations import decoder_ops
from woqgemm.linear import _is_unobserved

_LEAST_SPARE = 256  # positions. Pages that no token reaches are never touched, and take no memory


@dataclass
class _Room:
    """Shallow copies of a layer share it, and only one of them can hold what it last gave out."""

    keys: Tensor
    values: Tensor
    capacity: int
    length: int = 0
    given: tuple[Tensor | None, Tensor | None] = (None, None)

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.given = decoder_ops.append(self.keys, self.values, self.length, keys, values)
        self.length += keys.shape[2]


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are views with spare room behind them. Once something else has replaced
    them, as beams and cropping do, they move to a new room: no tensor given out ever changes.
    """

    keys: Any
    values: Any
    _room: _Room | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not _is_unobserved():
            return super().update(keys, values, *args, **kwargs)
        room = self.room_for(keys.shape[2])
        if room is None:
            room = self._room = self._move(keys, values)
            if room is None:
                return super().update(keys, values, *args, **kwargs)
        room.append(keys, values)
        self.keys, self.values = room.given
        return room.given

    def room_for(self, count: int) -> _Room | None:
        """The room, if `count` more positions can go there."""
        room = self._room
        if room is None or room.given[0] is not self.keys or room.given[1] is not self.values:
            return None
        return room if room.length + count <= room.capacity else None

    def hold(self, room: _Room, keys: Tensor, values: Tensor) -> None:
        """Takes the views that an operator gave, when it appended one position to `room`."""
        self.keys, self.values = room.given = keys, values
        room.length += 1

    def _move(self, keys: Tensor, values: Tensor) -> _Room | None:
        length = self.get_seq_length()
        if not keys.is_cpu or not keys.dim() == values.dim() == 4:
            return None
        if length and (self.keys.dtype, self.values.dtype) != (keys.dtype, values.dtype):
            return None
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        needed = length + keys.shape[2]
        capacity = needed + max(_LEAST_SPARE, needed // 2)
        empty = [t.new_empty((*t.shape[:2], capacity, t.shape[3])) for t in (keys, values)]
        room = _Room(empty[0], empty[1], capacity)
        if length:
            room.append(self.keys, self.values)
        return room

    def reset(self) -> None:
        self._room = None
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets no room, nor the stale bytes in it."""
        held = {
            name: t.clone() for name in ("keys", "values") if (t := vars(self)[name]) is not None
        }
        return vars(self) | held | {"_room": None}


def grow_in_place(cache: Any) -> None:
    """Gives `cache` our layers in place of transformers' plain ones, with what those hold."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    for layer in layers:
        if type(layer) is DynamicLayer:
            layer.__class__ = GrowingLayer
    if getattr(cache, "layer_class_to_replicate", None) is DynamicLayer:
        cache.layer_class_to_replicate = GrowingLayer


def cache_argument(arguments: dict[str, Any]) -> str:
    """transformers has renamed it, and takes both names for now."""
    return "past_key_values" if arguments.get("cache") is None else "cache"
