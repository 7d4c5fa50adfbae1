"""Runs one compiled function for many layers, checking Dynamo's guards once a token.

Entering a compiled function takes as long as a small layer's products. But within a sequence a
layer's weights and cache stay the same objects: after one guarded call, its graph can be called
directly, with only the token's own arguments replaced.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class _Call:
    graph: Callable[..., Any]
    arguments: Sequence[Any]
    results: Sequence[Any]


_calls: ContextVar[list[_Call] | None] = ContextVar("calls", default=None)


def recording_backend(*arguments: Any, **options: Any) -> Callable[..., Any]:
    """The "woqgemm" backend, whose graphs tell a `Replayer` how they were called."""
    from woqgemm.inductor import backend

    graph = backend(*arguments, **options)

    def record(*inputs: Any) -> Any:
        results = graph(*inputs)
        if (calls := _calls.get()) is not None:
            calls.append(_Call(graph, inputs, results))
        return results

    return record


def _places(call: _Call, varying: Sequence[Tensor | int]) -> list[int] | None:
    """Where each varying value is among the graph's arguments, if each is there exactly once."""
    places = []
    for value in varying:
        found = [
            i
            for i, argument in enumerate(call.arguments)
            if argument is value or (type(argument) is type(value) is int and argument == value)
        ]
        if len(found) != 1:
            return None
        places += found
    return places


class Replayer:
    """Serves one sequence. What is not exactly one recorded graph is always called as it is."""

    def __init__(self) -> None:
        self._recorded: dict[int, tuple[Callable[..., Any], list[Any], list[int]]] = {}
        self._checked: set[Callable[..., Any]] = set()

    def new_token(self) -> None:
        """Sizes have changed, so each graph must pass its guards again."""
        self._checked.clear()

    def call(
        self,
        key: int,
        varying: Sequence[Tensor | int],
        function: Callable[..., Tensor],
        *arguments: Any,
    ) -> Tensor:
        """`function(*arguments)`. Calls of one key differ only in the values of `varying`."""
        if (recorded := self._recorded.get(key)) and recorded[0] in self._checked:
            graph, inputs, slots = recorded
            for slot, value in zip(slots, varying, strict=True):
                inputs[slot] = value
            replayed: Tensor = graph(*inputs)[0]
            return replayed
        calls: list[_Call] = []
        reset = _calls.set(calls)
        try:
            result = function(*arguments)
        finally:
            _calls.reset(reset)
        if len(calls) == 1 and calls[0].results[0] is result:
            self._checked.add(calls[0].graph)
            if places := _places(calls[0], varying):
                self._recorded[key] = calls[0].graph, list(calls[0].arguments), places
        return result
