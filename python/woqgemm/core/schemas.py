"""Arguments of an operator, by the names in its schema."""

from typing import Any

from torch._ops import OpOverload


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns every argument of a call by name, in the schema's order."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }
