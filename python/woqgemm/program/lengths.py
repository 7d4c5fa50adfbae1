"""Follows the lengths that change from step to step, so that none is recorded as a constant.

A cache's keys and values, and a mask, are *varying*. While a module is recorded, their length
reaches its code as a `Length`. Comparing one narrows the range for which the recording holds, and
any other use fixes it at today's value.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from woqgemm.program.graph import View


@dataclass(eq=False)
class Varying:
    whole: View
    axis: int
    low: int = 1
    high: float = math.inf
    grows: bool = False  # whether it is known to, and not only of a shape that might
    fixed_by: str | None = None
    used_by: str | None = None  # something other than attention, which torch may run in each step
    equals: set["Varying"] = field(default_factory=set)

    @property
    def length(self) -> int:
        return self.whole.sizes[self.axis]

    def fix(self, cause: str) -> None:
        self.low = self.high = self.length
        self.fixed_by = self.fixed_by or cause

    def use(self, cause: str) -> None:
        self.used_by = self.used_by or cause
        if not self.grows:
            self.fix(cause)

    def compare(self, other: Any) -> None:
        """Keeps it on the same side of `other`."""
        if type(other) is Length and other.varying.length == self.length:
            self.equals.add(other.varying)
        elif type(other) is not int or other == self.length:
            self.fix("a comparison")
        elif other > self.length:
            self.high = min(self.high, other - 1)
        else:
            self.low = max(self.low, other + 1)


class Length:
    """No subclass of int, since C code would read such a one unnoticed."""

    __slots__ = ("varying",)

    def __init__(self, varying: Varying) -> None:
        self.varying = varying

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # for isinstance

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this, torch takes it for any argument. A recording's own mode comes first."""
        named = {name: _all_plain(value) for name, value in (kwargs or {}).items()}
        return function(*_all_plain(args), **named)

    def __index__(self) -> int:
        self.varying.fix("arithmetic")
        return self.varying.length

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        getattr(int, name)  # torch asks each argument for attributes that an int lacks
        return getattr(self.__index__(), name)


def _plain(value: Any) -> Any:
    return value.__index__() if type(value) is Length else value


def _all_plain(value: Any) -> Any:
    return tuple(map(_all_plain, value)) if isinstance(value, tuple | list) else _plain(value)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Length, Any], Any]:
    def method(self: Length, other: Any) -> Any:
        self.varying.compare(other)
        same = type(other) is Length and other.varying.length == self.varying.length
        return compare(self.varying.length, self.varying.length if same else _plain(other))

    return method


def _arithmetic(function: Callable[..., Any], order: int = 1) -> Callable[..., Any]:
    return lambda *operands: function(*map(_plain, operands[::order]))


for _name in ("lt", "le", "eq", "ne", "ge", "gt"):
    setattr(Length, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
):
    setattr(Length, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(Length, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), -1))
for _function in (operator.neg, operator.pos, operator.invert, abs, round, repr, format, divmod):
    setattr(Length, f"__{_function.__name__}__", _arithmetic(_function))


class Shape(tuple[Any, ...]):
    """Stands for a torch.Size, which cannot hold a Length."""

    def numel(self) -> int:
        return int(math.prod(self))


def shape_of(view: View, varying: Varying) -> Shape:
    """Of a tensor that is a view of `varying`, or was computed from it."""
    stride = varying.whole.strides[varying.axis] if view.buffer == varying.whole.buffer else None
    varies = [
        size == varying.length and stride in (None, step)
        for size, step in zip(view.sizes, view.strides, strict=True)
    ]
    if not any(varies):
        varying.use("a size that is derived from it")
    return Shape(Length(varying) if v else size for v, size in zip(varies, view.sizes, strict=True))


def keeps_all(index: Any) -> bool:
    """Whether `tensor[index]` has every element at any length. `[:4096]` has them only so far."""
    return all(
        item is None
        or item is Ellipsis
        or (
            type(item) is slice
            and item.start is item.step is None
            and (item.stop is None or type(item.stop) is Length)
        )
        for item in (index if type(index) is tuple else (index,))
    )
