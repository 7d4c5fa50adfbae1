"""Layers of transformers' dynamic cache that grow in place. Its own copy all of themselves for each
token, which for a long text moves more bytes than the weights have.
"""

import copyreg
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from woqgemm.program import internals, native, scope

_LEAST_SPARE = 256  # positions. Pages that no token reaches are never touched, and take no memory
_KNOWN_UPDATES = (DynamicLayer.update, DynamicSlidingWindowLayer.update)

# What `update` changes in a GrowingLayer. A recording depends on its other attributes.
APPENDED_STATE = frozenset({"keys", "values", "cumulative_length", "_store"})
APPENDED_STATE |= {"is_initialized", "device", "dtype"}


class Entry(NamedTuple):
    """What one position of a layer holds."""

    dtype: torch.dtype
    batch: int
    heads: int
    sizes: tuple[int, int]  # of a key and of a value


def _entry_of(keys: Any, values: Any) -> Entry | None:
    if not (
        type(keys) is type(values) is Tensor
        and keys.is_cpu
        and keys.dim() == values.dim() == 4
        and keys.shape[:3] == values.shape[:3]
        and keys.dtype == values.dtype in native.FLOATS
        and keys.numel()
        and values.numel()
    ):
        return None
    return Entry(keys.dtype, keys.shape[0], keys.shape[1], (keys.shape[3], values.shape[3]))


class Store:
    """Keys and values for `capacity` positions, of which the layer holds `begin` to `end`."""

    def __init__(self, entry: Entry, capacity: int) -> None:
        self.entry, self.capacity, self.begin, self.end = entry, capacity, 0, 0
        self.usable = capacity
        self._arrays, self._addresses = [], []
        self._viewed: list[weakref.ref[torch.UntypedStorage]] = []
        for size in entry.sizes:
            # Zeros, so that no view of it holds another text's bytes. The system gives them lazily.
            count = entry.batch * entry.heads * capacity * size * entry.dtype.itemsize
            array, address = scope.aligned_bytes(count, np.zeros)
            self._arrays.append(array)
            self._addresses.append(address)

    def views(self, begin: int) -> list[Tensor]:
        dtype, batch, heads, _ = self.entry
        with internals.without_function_modes():
            wholes = [torch.frombuffer(array, dtype=dtype) for array in self._arrays]
            self._viewed = [ref for ref in self._viewed if ref() is not None]
            self._viewed += [weakref.ref(whole.untyped_storage()) for whole in wholes]
            return [t.view(batch, heads, self.capacity, -1)[:, :, begin : self.end] for t in wholes]

    def describe(self, begin: int, which: int) -> list[int]:
        """A program's arguments for one of those views."""
        (dtype, batch, heads, sizes), capacity = self.entry, self.capacity
        size = sizes[which]
        address = self._addresses[which] + begin * size * dtype.itemsize
        sizes_and_strides = (
            batch,
            heads,
            self.end - begin,
            size,
            heads * capacity * size,
            capacity * size,
            size,
        )
        return [address, *sizes_and_strides, 0]

    def range_of(self, tensors: list[Any]) -> tuple[int, int] | None:
        """The positions, if these are views of the same run of them."""
        if _entry_of(*tensors) != self.entry:
            return None
        row_bytes = self.entry.sizes[0] * self.entry.dtype.itemsize
        begin = (tensors[0].data_ptr() - self._addresses[0]) // row_bytes
        for which, tensor in enumerate(tensors):
            words = self.describe(begin, which)
            if (tensor.data_ptr(), *tensor.stride()) != (words[0], *words[5:8], 1):
                return None
        return (begin, begin + tensors[0].shape[2]) if self.begin <= begin < self.end else None

    def has_views(self) -> bool:
        return any(ref() is not None for ref in self._viewed)


def _refuse_recording(reason: str) -> None:
    if (call := scope.current()) is not None and call.recorder is not None:
        call.recorder.single_use = reason


def _held(name: str) -> property:
    def read(layer: "GrowingLayer") -> Any:
        layer._leave_store()
        return vars(layer)[name]

    def write(layer: "GrowingLayer", value: Any) -> None:
        layer._leave_store()
        vars(layer)[name] = value

    return property(read, write)


def _on_views(name: str) -> Callable[..., None]:
    """transformers' own method, on views of the store and not on a copy."""

    def method(layer: "GrowingLayer", *args: Any, **kwargs: Any) -> None:
        own, state, store = getattr(super(GrowingLayer, layer), name), vars(layer), layer._store
        if store is None or scope.current() is not None:
            return own(*args, **kwargs)  # type: ignore[no-any-return]
        state["keys"], state["values"] = store.views(store.begin)
        layer._store = None
        try:
            own(*args, **kwargs)
        finally:
            if kept := store.range_of([state["keys"], state["values"]]):
                state["keys"] = state["values"] = None
                if kept[1] < store.end and store.has_views():
                    store.usable = kept[1]  # what was given out must not be written over
                layer._store, (store.begin, store.end) = store, kept

    return method


class GrowingLayer:
    """Comes before a class of transformers whose `update` appends.

    During a model's call its keys and values lie in a Store. Whoever else reads or sets them gets
    plain tensors, as from transformers' class, which are then what the layer holds.
    """

    plain_class: Any
    is_sliding: bool
    is_initialized: bool
    sliding_window: int
    _store: Store | None = None

    keys, values = _held("keys"), _held("values")
    crop, reorder_cache = _on_views("crop"), _on_views("reorder_cache")

    @property
    def cumulative_length(self) -> int:
        if "cumulative_length" not in vars(self):
            raise AttributeError("cumulative_length")
        _refuse_recording("asks the cache for its length")
        return vars(self)["cumulative_length"]  # type: ignore[no-any-return]

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        _refuse_recording("sets the cache's length")
        vars(self)["cumulative_length"] = length

    def get_seq_length(self) -> int:
        _refuse_recording("asks the cache for its length")
        if self._store is None or self.is_sliding:
            return super().get_seq_length()  # type: ignore[misc, no-any-return]
        return self._store.end - self._store.begin

    def _leave_store(self) -> None:
        _refuse_recording("reads or sets the cache's tensors itself")
        if (store := self._store) is not None:
            copies = [
                t.clone(memory_format=torch.contiguous_format) for t in store.views(store.begin)
            ]
            vars(self).update(zip(("keys", "values"), copies, strict=True), _store=None)

    def length_with(self, entry: Entry, count: int) -> int | None:
        """How many positions attention gets if `count` are added. None if they do not fit."""
        state, store = vars(self), self._store
        if store is not None:
            own, held = store.entry, store.end - store.begin
        elif not self.is_initialized or state["keys"].numel() == 0:
            return count
        else:
            own, held = _entry_of(state["keys"], state["values"]), state["keys"].shape[-2]  # type: ignore[assignment]
        if own != entry:
            return None
        return count + (min(held, self.sliding_window - 1) if self.is_sliding else held)

    def extend(self, entry: Entry, count: int, length: int, call: scope.Scope) -> tuple[Store, int]:
        """Counts positions that the caller will write. Returns where the last `length` begin."""
        store = self._store
        if store is None or store.end + count > store.usable:
            with internals.without_dispatch_modes():
                store = self._move(entry, count, call)
        store.end += count
        if self.is_sliding:
            vars(self)["cumulative_length"] += count
            if not getattr(self, "record_past", False):
                store.begin = max(store.begin, store.end - self.sliding_window + 1)
        return store, store.end - length

    def _move(self, entry: Entry, count: int, call: scope.Scope) -> Store:
        state, old = vars(self), self._store
        if not self.is_initialized:
            plain = object.__new__(self.plain_class)
            plain.__dict__ = state  # so that its method sets attributes, and not our properties
            shapes = [(entry.batch, entry.heads, 0, size) for size in entry.sizes]
            plain.lazy_initialization(*[torch.empty(shape, dtype=entry.dtype) for shape in shapes])
        held = old.views(old.begin) if old else [state["keys"], state["values"]]
        length = held[0].shape[2] if held[0].numel() else 0
        spare = _LEAST_SPARE if self.is_sliding else max(_LEAST_SPARE, (length + count) // 2)
        store = Store(entry, length + count + spare)
        if length:
            call.flush()
            store.end = length
            for view, tensor in zip(store.views(0), held, strict=True):
                view.copy_(tensor)
        state.update(keys=None, values=None, _store=store)
        return store

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = None if torch.compiler.is_compiling() else scope.current()
        if call and self.plain_class.update in _KNOWN_UPDATES and not torch.is_grad_enabled():
            with call.unwatched(), internals.without_function_modes():
                entry = _entry_of(keys, values)
                if entry and (length := self.length_with(entry, keys.shape[2])):
                    return self._append(keys, values, entry, length, call)
        return super().update(keys, values, *args, **kwargs)  # type: ignore[misc]

    def _append(self, keys: Tensor, values: Tensor, entry: Entry, length: int, call: Any) -> Any:
        count, recorder = keys.shape[2], call.recorder
        if recorder and any(self is append.layer for append in call.appends):
            recorder.abandon("appends to one layer of the cache twice")
        store, begin = self.extend(entry, count, length, call)
        wholes = store.views(begin)
        if recorder and not recorder.abandoned:
            varying = list(map(recorder.append, (keys, values), wholes))
            call.appends.append(Append(self, entry, count, varying))
        else:
            call.flush()
            for whole, added in zip(wholes, (keys, values), strict=True):
                whole[:, :, -count:] = added
        return tuple(wholes)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy, or a pickle, is of transformers' own class."""
        self._leave_store()
        state = {name: value for name, value in vars(self).items() if name != "_store"}
        return copyreg._reconstructor, (self.plain_class, object, None), state  # type: ignore[attr-defined]


class Append(NamedTuple):
    """An `update` that was recorded."""

    layer: GrowingLayer
    entry: Entry
    count: int  # type: ignore[assignment]
    varying: list[Any]  # the keys and the values that it returned


@functools.cache
def _growing_class(plain: Any) -> Any:
    # `_layer_type` would register it for every model's caches.
    members = {"plain_class": plain, "_layer_type": None, "__module__": __name__}
    return type(plain)(f"Growing{plain.__name__}", (GrowingLayer, plain), members)


def grow_in_place(cache: Any) -> None:
    """Puts our layers in the place of transformers' own in `cache.layers`, with what those hold."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if type(layers) is not list or getattr(cache, "offloading", False):
        return
    for i in range(len(layers)):
        plain: Any = type(layers[i])
        state = vars(layers[i])
        if getattr(plain, "update", None) in _KNOWN_UPDATES and state.get("sliding_window", 2) > 1:
            old: Any = weakref.ref(layers[i])
            layers[i] = object.__new__(_growing_class(plain))
            layers[i].__dict__ = dict(state)
            layers[i] = (
                layers[i] if old() is None else old()
            )  # whoever holds it must see new tokens
