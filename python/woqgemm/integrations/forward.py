"""Gives one module another `forward`, and leaves its class as it is."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class _Forward:
    """It holds the module weakly, so that dropping a model frees it at once. To outlive the module,
    as a bound method can, it holds the module's attributes, and leaves them when the module goes.
    """

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        state = vars(module)
        self.run, self._kind, self._state = run, type(module), state
        self._reference = weakref.ref(module, lambda _: state.pop("forward", None))

    def _module(self) -> nn.Module:
        if (module := self._reference()) is None:
            module = object.__new__(self._kind)
            module.__dict__ = self._state
        return module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._module(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries read it to learn which arguments a model takes."""
        return inspect.signature(self._kind.forward.__get__(self._module()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self._module(), self.run)


def set_runner(module: nn.Module, run: Callable[..., Any]) -> None:
    """`run` gets the module, and then the arguments of its `forward`."""
    module.forward = _Forward(module, run)


def runner_of(module: nn.Module) -> Any:
    forward = module.__dict__.get("forward")
    return forward.run if type(forward) is _Forward else None
