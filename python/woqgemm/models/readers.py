"""Finds the children whose weight a module's forward pass reads without calling them."""

import dis
import functools
import inspect

# What `WoqLinear.weight` can answer.
_FACTS = frozenset({"dtype", "device", "shape", "size", "requires_grad"})


@functools.cache
def children_read_directly(module_type: type) -> frozenset[str]:
    """Returns each `child` of a `self.child.weight` whose values `forward` may use.

    nn.MultiheadAttention does this, as do Mamba mixers and many routers, so no list of classes
    would be complete. It follows the methods that `forward` names, in every base class.
    """
    children: set[str] = set()
    pending, seen = ["forward"], {"forward"}
    while pending:
        method = pending.pop()
        for base in module_type.__mro__:
            function = vars(base).get(method)
            if not inspect.isfunction(function):
                continue
            names = _names_in_order(inspect.unwrap(function))
            for i, name in enumerate(names):
                if name != "self":
                    continue
                child, attribute, after = [*names[i + 1 : i + 4], "", "", ""][:3]
                is_type_test = i > 0 and names[i - 1] == "isinstance"
                if attribute == "weight" and after not in _FACTS and not is_type_test:
                    children.add(child)
                if child not in seen:
                    seen.add(child)
                    pending.append(child)
    return frozenset(children)


def _names_in_order(function: object) -> list[str]:
    """The name that each instruction loads, or "" for an instruction that loads none."""
    if not inspect.isfunction(function):
        return []
    names = []
    for instruction in dis.get_instructions(function):
        value = instruction.argval
        if isinstance(value, tuple) and "FAST" in instruction.opname:
            names.append(value[-1])  # Python 3.13 fuses pairs of local variables
        elif instruction.opname != "EXTENDED_ARG":
            is_load = instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST"
            names.append(value if is_load and isinstance(value, str) else "")
    return names
