"""Python's state as it was when a module was recorded, and the check that it still is so.

Python gives each dict a version, so a check looks at a dict's items only once that has changed.
"""

import types
from collections.abc import Iterable
from functools import partial
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from woqgemm.program.internals import dict_version

ABSENT = object()

_LAYOUT = attrgetter("shape", "dtype")
_CODE = attrgetter("__code__")


class Guards:
    """Everything is compared by identity. A tensor's values may change, but not where they lie."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._contents: list[tuple[bool, dict[Any, Any]]] = []  # all its items, or some by name
        self._empty: list[Any] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._functions: list[types.FunctionType] = []
        self._codes: list[types.CodeType] = []
        self._sequences: list[Any] = []
        self._items: list[list[Any]] = []
        self._getters: list[partial[Any]] = []
        self._values: list[Any] = []
        self.tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._shaped: list[Tensor] = []
        self._layouts: list[Any] = []

    def watch_container(self, container: Any) -> None:
        """A dict, a list or a set."""
        if not container:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._watch_dict(container, True, dict(container.items()))
        else:
            self._sequences.append(container)
            self._items.append(list(container))

    def watch_names(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """Returns a dict for the caller to fill: each name that matters, with its value."""
        names: dict[str, Any] = {}
        self._watch_dict(namespace, False, names)
        return names

    def _watch_dict(self, watched: dict[Any, Any], whole: bool, contents: dict[Any, Any]) -> None:
        self._dicts.append(watched)
        self._versions.append(dict_version(watched))
        self._contents.append((whole, contents))

    def watch_type(self, value: Any) -> None:
        self._objects.append(value)
        self._types.append(type(value))

    def watch_code(self, function: types.FunctionType) -> None:
        self._functions.append(function)
        self._codes.append(function.__code__)

    def watch_value(self, getter: "partial[Any]") -> Any:
        self._getters.append(getter)
        self._values.append(getter())
        return self._values[-1]

    def watch_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not any(tensor is known for known in self.tensors):
                self.tensors.append(tensor)
                self._addresses.append(tensor.data_ptr())
                if tensor.dtype != torch.uint8 or tensor.dim() != 1:  # a packed weight has a tag
                    self._shaped.append(tensor)
                    self._layouts.append((_LAYOUT(tensor), tensor.stride()))

    def hold(self) -> bool:
        # A token's weights push all this out of the caches. Joining the lists touches each
        # item in so short a loop that their misses overlap, which those of the checks do not.
        _ = [
            *self._dicts,
            *self._empty,
            *self._objects,
            *self._functions,
            *self._sequences,
            *self.tensors,
        ]
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:
            for i, version in enumerate(versions):
                if version != self._versions[i] and not _has(self._dicts[i], *self._contents[i]):
                    return False
            self._versions = versions
        shaped = self._shaped
        return (
            not any(self._empty)
            and list(map(type, self._objects)) == self._types
            and all(map(is_, map(_CODE, self._functions), self._codes))
            and all(map(_has_items, self._sequences, self._items))
            and all(map(is_, [getter() for getter in self._getters], self._values))
            and list(map(Tensor.data_ptr, self.tensors)) == self._addresses
            and list(zip(map(_LAYOUT, shaped), map(Tensor.stride, shaped), strict=True))
            == self._layouts
        )

    def identity(self) -> frozenset[Any]:
        """Just after `hold`, it is equal for two that watch the same things in the same state."""
        names = [frozenset(() if whole else items) for whole, items in self._contents]
        dicts = zip(map(id, self._dicts), self._versions, names, strict=True)
        lists = zip(self._sequences, self._items, strict=True)
        getters = zip(self._getters, self._values, strict=True)
        rest = (*self._empty, *self._objects, *self._types, *self._functions, *self._codes)
        return frozenset(
            (
                *dicts,
                *[(id(sequence), *map(id, items)) for sequence, items in lists],
                *[(*map(id, getter.args), id(value)) for getter, value in getters],
                *map(id, (*rest, *self.tensors)),
                *self._addresses,
                *self._layouts,
            )
        )


def _has(now: dict[Any, Any], whole: bool, then: dict[Any, Any]) -> bool:
    if whole:
        return list(now) == list(then) and all(map(is_, now.values(), then.values()))
    return all(now.get(name, ABSENT) is value for name, value in then.items())


def _has_items(sequence: Any, items: list[Any]) -> bool:
    return len(sequence) == len(items) and all(map(is_, sequence, items))
