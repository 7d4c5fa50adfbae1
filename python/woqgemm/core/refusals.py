"""Keeps the type of a kernel's error on the releases of torch that make each a RuntimeError."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_TORCH_LOSES_TYPES = torch.__version__ >= "2.15"


def keep_types(packet: Any) -> None:
    """The stable ABI has no error types, and torch has no hook around an operator's call."""
    if _TORCH_LOSES_TYPES:
        for op in (packet.default, packet):
            op._op = _typed(op._op)
        # TorchScript knows an operator by this function's identity.
        torch.jit._builtins._register_builtin(packet._op, packet._qualified_op_name)


def _typed(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def typed(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            if str(error) == "std::bad_alloc":
                raise MemoryError(*error.args) from None
            with torch.utils._python_dispatch._disable_current_modes():
                if torch.ops.woqgemm._was_refusal.default(str(error)):
                    raise ValueError(*error.args) from None
            raise

    return typed
