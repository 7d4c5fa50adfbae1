"""One call of a whole model, during which its layers' programs wait in a queue.

The model's own Python goes on between the layers, and gets results that are not written yet. The
queue is run as soon as any function of torch could tell, or else when the call ends. So a token
takes one native call, whatever the model's code does.
"""

import contextlib
import math
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from woqgemm.program import attention, internals, masks, native
from woqgemm.program.guards import Guards
from woqgemm.program.lowering import Executable, LastToken, lower
from woqgemm.program.recorder import CONSTANT_FACTS, WHOLE_VIEWS, Recorder, name_of

_READS_NO_VALUE = CONSTANT_FACTS | WHOLE_VIEWS | {"shape", "size", "stride", "numel"}
_PLAIN_INDICES = {int, slice, type(None), type(...)}
_LINE_BYTES = 64

_state = threading.local()


def current() -> "Scope | None":
    return getattr(_state, "scope", None)


def aligned_bytes(count: int, allocate: Any) -> tuple[Any, int]:
    """An array that starts a cache line, and its address. Unlike torch, NumPy takes huge pages."""
    array = allocate(count + _LINE_BYTES, np.uint8)
    address = array.ctypes.data
    skipped = -address % _LINE_BYTES
    return array[skipped : skipped + count], address + skipped


@dataclass
class Call:
    executable: Executable
    arguments: list[int]
    held: Any  # keeps the memory alive that the arguments point to, but no tensor of it
    outputs: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # by buffer
    tokens: int | None = None  # of a prompt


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
        self._workspace: tuple[Any, int] | None = None  # and its address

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

    def is_undisturbed(self, own_modes: int = 1) -> bool:
        """Whether the model's code has not turned gradients, autocast or a mode on meanwhile.

        While this mode handles a call, torch has taken it off the stack.
        """
        return not (torch.is_grad_enabled() or internals.is_observed(own_modes))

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
        if function is torch.nn.functional.scaled_dot_product_attention and self.is_undisturbed(0):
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
                if self.is_undisturbed(0):
                    return self._attend(function, args, kwargs)
        return recorder.on_function(function, args, kwargs)

    def _attend(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if found := attention.fused(*args, **kwargs):
            self.attend(*found[1])
            return found[0]
        self.masks.write((args, tuple(kwargs.values())))
        return function(*args, **kwargs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> None:
        mask, ranges = self.masks.compact(mask)
        native.attend._op(q, k, v, mask, *rest, ranges)

    def describe(self, tensor: Tensor, executable: Executable) -> tuple[int, ...]:
        """A program's arguments for an operand of attention."""
        if executable.has_deferred and self.masks.unwritten:
            self.masks.write(tensor)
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
            if not keeping and self.queue[-1].tokens:
                _skip_unread_tokens(self.queue)
            calls, self.queue = self.queue[:count], self.queue[count:]
            self.run(calls)

    def run(self, calls: list[Call]) -> None:
        with internals.without_function_modes(), torch.no_grad():
            needed = max(call.executable.workspace_bytes for call in calls)
            if self._workspace is None or len(self._workspace[0]) < needed:
                self._workspace = None
                self._workspace = aligned_bytes(needed, np.empty)
            workspace, words = self._workspace[1], []  # type: ignore[var-annotated]
            for call in calls:
                call.arguments[0], values = workspace, {}  # type: ignore[var-annotated]
                for segment in call.executable.segments:
                    if isinstance(segment, native.Program):
                        words += (segment.number, len(call.arguments), *call.arguments)
                        continue
                    if words:
                        native.run(words)
                        words = []
                    call.executable.call_torch(segment, call.arguments, values, self._attend)
            if words:
                native.run(words)


_settle_between_graphs = torch.compiler.disable(Scope.settle)


def _skip_unread_tokens(calls: list[Call]) -> None:
    """`generate` asks only for the last token's logits. If the model's code has let go of the final
    hidden states, then the last layer needs no more of the other tokens than their keys and values.
    """
    for i in reversed(range(len(calls))):
        call, wanted = calls[i], []
        for buffer, storage in call.outputs.items():
            start, size = storage.data_ptr(), storage.nbytes()
            reads = [
                address + later.executable.first_read[own]
                for later in calls[i + 1 :]
                for own, slot in later.executable.slots.items()
                if start <= (address := later.arguments[slot]) < start + size
            ]
            if call.tokens and size % call.tokens == 0 and internals.is_only_holder(storage):
                token = size // call.tokens
                wanted += [(buffer, token)] * (min(reads, default=math.inf) >= start + size - token)
        if wanted and call.tokens:
            call.executable = lower(call.executable.graph, LastToken(call.tokens, (*wanted,)))


def _is_view(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call, of a function that may copy, does not."""
    if name == "__getitem__":
        index = args[1]
        return {*map(type, index if type(index) is tuple else (index,))} <= _PLAIN_INDICES
    target = (*args[1:], *kwargs.values())
    return name == "to" and [*map(type, target)] == [torch.device] and target[0] == args[0].device
