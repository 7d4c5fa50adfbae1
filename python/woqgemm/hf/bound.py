"""Gives one module a method of its own, and leaves its class as it is."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class Bound:
    """Calls `run` with the module first. A subclass says how it is pickled.

    It holds the module weakly, so that the last reference to a model frees it at once. But in
    `load().half()` that goes between the look-up and the call. So this holds the module's
    attributes, and leaves them when the module goes; a later call makes a module of them again.
    """

    def __init__(self, module: nn.Module, name: str, run: Callable[..., Any]) -> None:
        state = vars(module)
        self.name, self.run, self.kind, self.state = name, run, type(module), state
        self.module = weakref.ref(module, lambda _: state.pop(name, None))

    def revive(self, module: nn.Module) -> None:
        """Gives a module that was made again what left its attributes."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            module = object.__new__(self.kind)
            module.__dict__, self.module = self.state, weakref.ref(module)
            self.revive(module)
        return self.run(module, *args, **kwargs)

    @property
    def __code__(self) -> Any:
        """torch.export names its errors after it."""
        return getattr(self.kind, self.name).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries read it to learn which arguments a model takes."""
        return inspect.signature(getattr(self.kind, self.name).__get__(self))
