"""Leaves to torch the calls whose shapes change with a cache's length.

A program's steps have fixed shapes, but for attention. Where a model computes anything else from
its cached keys or its mask, those calls of torch's functions are made again in each step, between
the native ones. Which calls they are is found by running all that might be on the meta device,
with far longer lengths.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from woqgemm.program.graph import Node, View
from woqgemm.program.lengths import Varying

LONGER = 1_000_003  # is added to each length. A slice up to any usual constant then shows


class Seen(NamedTuple):
    """A tensor in a logged call. `serial` tells apart two that have the same view."""

    serial: int
    view: View


class Logged(NamedTuple):
    """A call on what may vary. `function` is None where the model read a tensor's shape."""

    function: Any
    arguments: Any  # args and kwargs, with a Seen for each tensor and a Varying for each Length
    result: Any  # alike
    nodes: range  # those that it added


class _Result(NamedTuple):
    number: int  # of a varying tensor that a deferred call made


class _Whole(NamedTuple):
    buffer: int
    dtype: torch.dtype
    axis: int | None = None  # if its length is meant


class _Slice(NamedTuple):  # Python's own cannot be hashed
    start: Any
    stop: Any
    step: Any


class _Number(NamedTuple):  # with its type, since 1 == 1.0
    kind: type
    value: Any


class Deferred(NamedTuple):
    """The `op` of a node. Its arguments have a View for each tensor of a fixed shape."""

    function: Any
    arguments: Any
    results: tuple[View | _Result, ...]

    def __str__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def call(
        self,
        fixed: Callable[[View], Tensor],
        described: Callable[[int, torch.dtype], Tensor],
        values: dict[int, Tensor],
        attend: Callable[..., Any],
    ) -> None:
        """`values` carries the varying results from one deferred call of a program to the next."""

        def given(leaf: Any) -> Any:
            if isinstance(leaf, _Whole):
                whole = described(leaf.buffer, leaf.dtype)
                return whole if leaf.axis is None else whole.shape[leaf.axis]
            if isinstance(leaf, _Slice):
                return slice(*map(given, leaf))
            if isinstance(leaf, _Result):
                return values[leaf.number]
            return (
                fixed(leaf)
                if isinstance(leaf, View)
                else leaf.value
                if type(leaf) is _Number
                else leaf
            )

        args, named = map_leaves(self.arguments, given)
        if self.function is torch.nn.functional.scaled_dot_product_attention:
            result = attend(self.function, args, dict(named))
        else:
            result = self.function(*args, **dict(named))
        for place, tensor in zip(self.results, _leaves(result), strict=True):
            if isinstance(place, _Result):
                values[place.number] = tensor
            elif tensor.shape == place.sizes:
                fixed(place).copy_(tensor)
            else:
                raise RuntimeError(f"{self} gave shape {tensor.shape}; it was {place.sizes}")


class Undeferrable(Exception):
    pass


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Goes into plain tuples and lists, and torch's named results. It makes them all tuples."""
    if isinstance(value, tuple | list) and not hasattr(value, "_replace"):
        return tuple([map_leaves(item, change) for item in value])
    return change(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return [leaf for leaf in found if leaf is not None]


def defer(
    nodes: Sequence[Node],
    log: Sequence[Logged],
    sources: Collection[Varying],
    kept: Collection[int],
) -> list[Node]:
    """`nodes`, with one in place of those of each call that varies. `kept` are results' buffers."""
    shadows = _Shadows(sources)
    result, done = [], 0
    for logged in log:
        if (
            node := shadows.follow(logged, nodes[logged.nodes.start : logged.nodes.stop])
        ) is not None:
            result += [*nodes[done : logged.nodes.start], node]
            done = logged.nodes.stop
    result += nodes[done:]
    used = {v.buffer for node in result if not node.is_deferred for v in node.reads + node.made}
    if shadows.buffers & {*used, *kept}:
        raise Undeferrable
    return result


class _Shadows:
    """Each varying tensor again on the meta device, at the longer lengths."""

    def __init__(self, sources: Collection[Varying]) -> None:
        self._sources: Mapping[View, Varying] = {source.whole: source for source in sources}
        self.buffers = {source.whole.buffer for source in sources}  # that hold varying tensors
        # By serial: the shadow, its name, and the fixed memory that it may be a view of.
        self._known: dict[int, tuple[Tensor, _Result, tuple[View, ...]]] = {}
        self._count = 0

    def _is_varying(self, leaf: Any) -> bool:
        if isinstance(leaf, slice):
            return any(map(self._is_varying, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, Seen):
            return leaf.serial in self._known or leaf.view in self._sources
        return isinstance(leaf, Varying) and leaf.whole in self._sources

    def _shadow(self, leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(self._shadow, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, Varying):
            return leaf.length + LONGER * self._is_varying(leaf)
        if not isinstance(leaf, Seen):
            return torch.device("meta") if isinstance(leaf, torch.device) else leaf
        if leaf.serial in self._known:
            return self._known[leaf.serial][0]
        view = leaf.view
        if source := self._sources.get(view):
            sizes = [size + LONGER * (d == source.axis) for d, size in enumerate(view.sizes)]
            return torch.empty(sizes, dtype=view.dtype, device="meta")
        return torch.empty_strided(view.sizes, view.full_strides, dtype=view.dtype, device="meta")

    def _name(self, leaf: Any, reads: list[View]) -> Any:
        if isinstance(leaf, slice):
            return _Slice(*[self._name(part, reads) for part in (leaf.start, leaf.stop, leaf.step)])
        if isinstance(leaf, Varying) and self._is_varying(leaf):
            reads.append(leaf.whole)
            return _Whole(leaf.whole.buffer, leaf.whole.dtype, leaf.axis)
        if not isinstance(leaf, Seen):
            leaf = leaf.length if isinstance(leaf, Varying) else leaf
            return _Number(type(leaf), leaf) if isinstance(leaf, int | float) else leaf
        if leaf.serial in self._known:
            reads += self._known[leaf.serial][2]
            return self._known[leaf.serial][1]
        reads.append(leaf.view)
        if leaf.view in self._sources:
            return _Whole(leaf.view.buffer, leaf.view.dtype)
        if leaf.view.buffer in self.buffers:  # a view of it that was made out of sight
            raise Undeferrable
        return leaf.view

    def follow(self, logged: Logged, nodes: Sequence[Node]) -> Node | None:
        """The node for a call that varies."""
        given = logged.arguments if logged.function else (logged.arguments, logged.result)
        if not any(map(self._is_varying, _leaves(given))):
            return None
        shadows = map_leaves(logged.arguments, self._shadow)
        if logged.function is None:
            if tuple(shadows.shape) != map_leaves(logged.result, self._shadow):
                raise Undeferrable
            return None
        try:
            outcome = _leaves(logged.function(*shadows[0], **dict(shadows[1])))
        except Exception as error:  # any function may raise anything at other lengths
            raise Undeferrable from error
        reads: list[View] = []
        arguments = map_leaves(logged.arguments, lambda leaf: self._name(leaf, reads))
        seen = _leaves(logged.result)
        if len(seen) != len(outcome) or not all(isinstance(leaf, Seen) for leaf in seen):
            raise Undeferrable  # such as a count of elements
        new = {view.buffer for node in nodes for view in node.made}
        read = {view.buffer for view in reads}
        results: list[View | _Result] = []
        for (serial, view), shadow in zip(seen, outcome, strict=True):
            if view.buffer in new and shadow.shape == view.sizes:
                results.append(view)
                continue
            results.append(name := _Result(self._count))
            self._known[serial] = shadow.to("meta"), name, () if view.buffer in new else (*reads,)
            self._count += 1
            if view.buffer not in read:
                self.buffers.add(view.buffer)
        made = tuple(view for view in results if isinstance(view, View))
        changed = tuple(v for node in nodes for v in node.changed if v.buffer in read)
        return Node(
            Deferred(logged.function, arguments, (*results,)), (), (), (*reads,), made, changed
        )
