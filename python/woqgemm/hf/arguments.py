"""What a layer is called with, as a description that recordings are looked up by.

Tensors are only numbered in it, so that another call's tensors can take their places. A cache is
described like any object, but for its layers: only those that the call asks for are described.
"""

from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from woqgemm.hf.cache import APPENDED_STATE, GrowingLayer

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_TENSORS = (Tensor, nn.Parameter)
# `generate` marks a cache that it was given, which no layer reads.
_CACHE_STATE_APART = frozenset({"layers", "_is_user_defined"})


class Same:
    """Equal to another for the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # dicts and lists, which the layer may write to
        self.caches: list[Any] = []
        self.others: list[Any] = []  # objects that a recording holds for only as they are
        self.key = (*map(self.describe, args), *kwargs, *map(self.describe, kwargs.values()))

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TENSORS:
            self.tensors.append(value)
            return Tensor
        if kind in SCALARS:
            return kind, value
        if kind is tuple or kind is list:
            self.containers += [value] if kind is list else []
            return (kind, *map(self.describe, value))
        if kind is dict or isinstance(value, UserDict):
            return self._describe_items(kind, value if kind is dict else value.data)
        if isinstance(value, Cache):
            self.caches.append(value)
            layers = vars(value).get("layers", ())
            return len(layers), self._describe_items(kind, vars(value), _CACHE_STATE_APART)
        self.others.append(value)
        return Same(value)

    def describe_layer(self, layer: Any) -> Any:
        apart = APPENDED_STATE if isinstance(layer, GrowingLayer) else ()
        return self._describe_items(type(layer), vars(layer), apart)

    def _describe_items(self, kind: type, items: dict[Any, Any], apart: Any = ()) -> Any:
        self.containers.append(items)
        return (kind, *[(k, self.describe(v)) for k, v in items.items() if k not in apart])

    def counts(self) -> tuple[int, ...]:
        return tuple(map(len, (self.tensors, self.containers, self.caches, self.others)))

    def shorten_to(self, counts: tuple[int, ...]) -> None:
        """Forgets the layers that were described since."""
        for found, count in zip(
            (self.tensors, self.containers, self.caches, self.others), counts, strict=True
        ):
            del found[count:]


class NotingLayers(list[Any]):
    """Stands for a cache's `layers` during a recording, and tells which of them are read."""

    def __init__(self, layers: list[Any], note: Callable[[int, Any], None]) -> None:
        super().__init__(layers)
        self._note = note

    def __getitem__(self, index: Any) -> Any:
        numbers = range(len(self))[index]
        for number in numbers if isinstance(numbers, range) else [numbers]:
            self._note(number, super().__getitem__(number))
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self[:]))

    def __reversed__(self) -> Iterator[Any]:
        return iter(list(self[::-1]))

    def unnoted(self) -> list[Any]:
        return list(super().__iter__())
