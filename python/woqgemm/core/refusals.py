"""Gives a kernel's error its type back. From torch 2.15 on, each arrives as a RuntimeError."""

from collections.abc import Callable
from typing import Any

import torch


def raise_typed(error: Exception) -> None:
    """Raises the ValueError or MemoryError that `error` stands for, if it stands for one."""
    if type(error) is not RuntimeError:
        return
    if str(error).startswith(("std::bad_alloc", "out of memory: woqgemm")):
        raise MemoryError(*error.args) from None
    with torch.utils._python_dispatch._disable_current_modes():
        if torch.ops.woqgemm._was_refusal.default(str(error)):
            raise ValueError(*error.args) from None


def typed(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return op(*args)
        except RuntimeError as error:
            raise_typed(error)
            raise

    return call
