"""One call of a whole model, during which its layers' programs wait in a queue.

The model's own Python goes on between the layers, and gets results that are not written yet. The
queue is run as soon as any function of torch could tell, or else when the call ends. So a token
takes one native call, whatever the model's code does.
"""

import contextlib
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from woqgemm.program import attention, internals, masks, native
from woqgemm.program.guards import Guards
from woqgemm.program.lowering import Executable
from woqgemm.program.recorder import CONSTANT_FACTS, WHOLE_VIEWS, Recorder, name_of

_READS_NO_VALUE = CONSTANT_FACTS | WHOLE_VIEWS | {"shape", "size", "stride", "numel"}
_PLAIN_INDICES = {int, slice, type(None), type(...)}

_state = threading.local()


def current() -> "Scope | None":
    return getattr(_state, "scope", None)


@dataclass
class Call:
    executable: Executable
    arguments: list[int]
    held: Any  # keeps the memory alive that the arguments point to


class _Unwatched:
    def __enter__(self) -> None:
        self._hook = sys.getprofile()
        sys.setprofile(None)

    def __exit__(self, *_: Any) -> None:
        sys.setprofile(self._hook)


class Scope(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.queue: list[Call] = []
        self.recorder: Recorder | None = None
        self.masks = masks.Masks()
        self.verified: set[Guards] = set()  # that hold, and that no code can have broken since
        self._workspace: Tensor | None = None

    def __enter__(self) -> "Scope":
        super().__enter__()  # type: ignore[no-untyped-call]
        _state.scope = self
        return self

    def __exit__(self, *exception: Any) -> None:
        _state.scope = None
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self.settle()  # after an error too: the caches count these tokens already

    def unwatched(self) -> Any:
        """A context for our own code, which a recording's profile hook need not see."""
        return contextlib.nullcontext() if self.recorder is None else _Unwatched()

    def is_undisturbed(self) -> bool:
        """Whether the model's code has not turned gradients, autocast or a mode on meanwhile."""
        return not (torch.is_grad_enabled() or internals.is_observed(own_function_modes=1))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the caller has compiled a part of the model
            if self.queue or self.masks.unwritten.data:  # type: ignore[attr-defined]
                _settle_between_graphs(self)
            return function(*args, **kwargs)
        if self.recorder is not None:
            with self.unwatched():
                return self._record(self.recorder, function, args, kwargs)
        name = name_of(function)
        if name in _READS_NO_VALUE or (
            (self.queue or self.masks.unwritten) and _is_view(name, args, kwargs)
        ):
            return function(*args, **kwargs)
        if self.queue:
            self.verified.clear()
            self.flush()
        if function is torch.nn.functional.scaled_dot_product_attention:
            return self._attend(function, args, kwargs)
        if (
            name in masks.OPERATIONS
            and not kwargs
            and (mask := self.masks.postpone(function, args)) is not None
        ):
            return mask
        if self.masks.unwritten:
            self.masks.write((args, tuple(kwargs.values())))
        return function(*args, **kwargs)

    def _record(self, recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
        if recorder.abandoned and function is torch.nn.functional.scaled_dot_product_attention:
            with internals.without_dispatch_modes():
                return self._attend(function, args, kwargs)
        return recorder.on_function(function, args, kwargs)

    def _attend(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        plain = not (torch.is_grad_enabled() or internals.is_observed(own_function_modes=0))
        if plain and (found := attention.fused(*args, **kwargs)):
            self.attend(*found[1])
            return found[0]
        self.masks.write((args, tuple(kwargs.values())))
        return function(*args, **kwargs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> None:
        mask, ranges = self.masks.compact(mask)
        native.attend._op(q, k, v, mask, *rest, ranges)

    def describe(self, tensor: Tensor) -> tuple[int, ...]:
        """A program's arguments for an operand of attention."""
        tensor, ranges = self.masks.compact(tensor)
        return (
            tensor.data_ptr(),
            *tensor.shape,
            *tensor.stride()[:3],
            0 if ranges is None else ranges.data_ptr(),
        )

    def settle(self) -> None:
        """Makes the memory of every tensor valid."""
        self.flush()
        if self.masks.unwritten:
            with internals.without_function_modes():
                self.masks.write_all()

    def flush(self, keeping: int = 0) -> None:
        """Runs the queue, but for its last `keeping` calls."""
        count = len(self.queue) - keeping
        if count > 0:
            calls, self.queue = self.queue[:count], self.queue[count:]
            self.run(calls)

    def run(self, calls: list[Call]) -> None:
        with internals.without_function_modes(), torch.no_grad():
            needed = max(call.executable.workspace_bytes for call in calls)
            if self._workspace is None or len(self._workspace) < needed:
                self._workspace = None
                self._workspace = torch.empty(needed, dtype=torch.uint8, device="cpu")
            workspace, words = self._workspace.data_ptr(), []  # type: ignore[var-annotated]
            for call in calls:
                call.arguments[0] = workspace
                for segment in call.executable.segments:
                    if isinstance(segment, native.Program):
                        words += (segment.number, len(call.arguments), *call.arguments)
                        continue
                    if words:
                        native.run(words)
                        words = []
                    call.executable.call_torch(segment, call.arguments)
            if words:
                native.run(words)


_settle_between_graphs = torch.compiler.disable(Scope.settle)


def _is_view(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call, of a function that may copy, does not."""
    if name == "__getitem__":
        index = args[1]
        return {*map(type, index if type(index) is tuple else (index,))} <= _PLAIN_INDICES
    target = (*args[1:], *kwargs.values())
    return name == "to" and [*map(type, target)] == [torch.device] and target[0] == args[0].device
