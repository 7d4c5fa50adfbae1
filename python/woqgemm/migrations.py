"""All that exists only so that what earlier releases stored still opens.

It imports nothing of woqgemm until such data asks for it, so any layer may use it.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

# A name in old pickles, and what takes the same arguments now.
_RENAMED = {
    "woqgemm.integrations.methods._Method": "woqgemm.integrations.methods:bind",
    "woqgemm.models.embedding._new_tied": "woqgemm.models.embedding:WoqEmbedding.blank",
}


def old_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, through which pickle finds what the module no longer has."""

    def find(name: str) -> Any:
        if (target := _RENAMED.get(f"{module}.{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(target)

    return find


def layout_of_untagged_state(
    metadata: dict[str, Any], tensors: dict[str, Any], layer: dict[str, Any], has_blocks: bool
) -> dict[str, Any]:
    """The format and group size of a layer's `state_dict` that has no `format` tensor.

    They were in its metadata, if anywhere, and are otherwise taken to be the `layer`'s own. The
    first release held GGUF's blocks as int8 in groups of 32.
    """
    if has_blocks and str(getattr(tensors.get("codes"), "dtype", None)) == "torch.int8":
        return {"format": "int8", "group_size": 32}
    return {name: metadata.get(name, own) for name, own in layer.items()}
