"""A recorded call of a layer, and how to make it again with other tensors and another cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from woqgemm.hf.arguments import Arguments
from woqgemm.hf.cache import Entry
from woqgemm.program.graph import View
from woqgemm.program.guards import Guards
from woqgemm.program.lowering import DESCRIBED_WORDS, Executable
from woqgemm.program.scope import Call, Scope

MISS = object()


class Given(NamedTuple):
    """In a result: the `number`th of the call's "tensors", "caches", "outputs" or "appended"."""

    kind: str
    number: int


class Output(NamedTuple):
    """A new tensor that a replay returns."""

    buffer: int
    slot: int | None  # None if nothing writes to it
    allocate: Callable[[], Tensor]

    @staticmethod
    def of(view: View, size: int, slot: int | None) -> "Output":
        """`size` is the bytes of the buffer, of which `view` may be a part."""
        dtype, layout = view.dtype, (view.sizes, view.full_strides)
        if view.offset == 0 and view.numel * dtype.itemsize == size:
            return Output(view.buffer, slot, partial(torch.empty_strided, *layout, dtype=dtype))

        def allocate() -> Tensor:
            whole = torch.empty(size, dtype=torch.uint8).view(dtype)
            return whole.as_strided(*layout, view.offset // dtype.itemsize)

        return Output(view.buffer, slot, allocate)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu


def layout_but_length(tensor: Tensor, axis: int) -> tuple[Any, ...]:
    shape = tensor.shape
    dense_rows = len(shape) == 4 and (tensor.stride(3) == 1 or shape[3] == 1)
    return tensor.dtype, shape[:axis], shape[axis + 1 :], dense_rows, tensor.is_cpu


@dataclass
class Replay:
    executable: Executable
    module_type: type
    own: Guards
    shared: Guards  # with the model's other layers
    arguments: list[int]  # the executable's, with the module's own tensors in their slots
    held: list[Any]  # the memory of those
    tokens: int | None  # of a prompt
    result: Any = None

    # What a call must be like. Tensors go by their number among its arguments.
    cache_layers: list[tuple[int, int, Any]] = field(default_factory=list)  # cache, index, state
    fixed: list[int] = field(default_factory=list)
    layouts: list[Any] = field(default_factory=list)
    distances: list[tuple[int, int, int]] = field(default_factory=list)  # of views of one buffer
    varying: list[tuple[int, int, Any]] = field(default_factory=list)  # tensor, axis, layout
    appends: list[tuple[int, Entry, int]] = field(default_factory=list)  # cache layer, and count
    # The lengths of `varying`, and then those that the appends give, by their place in that order.
    ranges: list[tuple[int, int, float]] = field(default_factory=list)
    equal: list[tuple[int, int]] = field(default_factory=list)

    # Where its memory goes among the executable's arguments.
    inputs: list[tuple[int, int]] = field(default_factory=list)  # slot, tensor
    described: list[tuple[int, int]] = field(default_factory=list)
    append_slots: list[tuple[int, ...]] = field(default_factory=list)  # of keys and values
    outputs: list[Output] = field(default_factory=list)
    # What the layer left in the dicts and lists among its arguments.
    changes: list[tuple[int, Any, Any]] = field(default_factory=list)  # container, key, value
    returns_appended: bool = False

    def run(self, scope: Scope, module: nn.Module, call: Arguments) -> Any:
        """Puts it in the queue and returns its result; or MISS, with nothing changed."""
        layers = []
        for cache, index, state in self.cache_layers:
            layers.append(call.caches[cache].layers[index])
            if call.describe_layer(layers[-1]) != state:
                return MISS
        lengths = self._lengths_if_fit(call.tensors, layers)
        if lengths is None or not self.holds(module, scope.verified):
            return MISS

        tensors, words = call.tensors, self.arguments.copy()
        if masks := [*scope.masks.unwritten.values()] if scope.masks.unwritten else None:
            scope.masks.write([tensors[number] for _, number in self.inputs])
        for slot, number in self.inputs:
            words[slot] = tensors[number].data_ptr()
        for slot, number in self.described:
            words[slot : slot + DESCRIBED_WORDS] = scope.describe(tensors[number], self.executable)
        stores: list[Any] = []
        appended: list[Tensor] = []
        for i, (layer, entry, count) in enumerate(self.appends):
            store, begin = layers[layer].extend(entry, count, lengths[len(self.varying) + i], scope)
            for which, slot in enumerate(self.append_slots[i]):
                words[slot : slot + DESCRIBED_WORDS] = store.describe(begin, which)
            stores.append(store)
            appended += store.views(begin) if self.returns_appended else ()
        outputs, made = [], {}
        for output in self.outputs:
            outputs.append(output.allocate())
            made[output.buffer] = storage = outputs[-1].untyped_storage()
            if output.slot is not None:
                words[output.slot] = storage.data_ptr()
        # Storages, since the model's code may give a tensor other data before the queue runs.
        memory = [tensors[n].untyped_storage() for _, n in (*self.inputs, *self.described)]
        held = self.held, stores, memory, masks
        scope.queue.append(Call(self.executable, words, held, made, self.tokens))

        given = {
            "tensors": tensors,
            "caches": call.caches,
            "outputs": outputs,
            "appended": appended,
        }
        for container, key, value in self.changes:
            call.containers[container][key] = _fill(value, given)
        return _fill(self.result, given)

    def holds(self, module: nn.Module, verified: set[Guards]) -> bool:
        """Whether the module is as it was. `verified` has guards that are known to hold."""
        if self.shared not in verified:
            if not self.shared.hold():
                return False
            verified.add(self.shared)
        return type(module) is self.module_type and self.own.hold()

    def _lengths_if_fit(self, tensors: list[Tensor], layers: list[Any]) -> list[int] | None:
        if [layout_of(tensors[number]) for number in self.fixed] != self.layouts:
            return None
        for first, second, distance in self.distances:
            if tensors[second].data_ptr() - tensors[first].data_ptr() != distance:
                return None
        lengths = []
        for number, axis, layout in self.varying:
            if layout_but_length(tensors[number], axis) != layout:
                return None
            lengths.append(tensors[number].shape[axis])
        for layer, entry, count in self.appends:
            lengths.append(layers[layer].length_with(entry, count) or -1)
        for place, low, high in self.ranges:
            if not low <= lengths[place] <= high:
                return None
        return lengths if all(lengths[a] == lengths[b] for a, b in self.equal) else None


def _fill(template: Any, given: dict[str, list[Any]]) -> Any:
    kind = type(template)
    if kind is Given:
        return given[template.kind][template.number]
    return kind([_fill(item, given) for item in template]) if kind in (tuple, list) else template
