"""Which modules of a model are quantized. Names start with that of the model in its holder."""

from collections import defaultdict
from fnmatch import fnmatchcase

from torch import nn

from woqgemm.errors import require_type
from woqgemm.models import experts
from woqgemm.models.readers import children_read_directly


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `skip` covers the module of this dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def user_name(name: str) -> str:
    return name.partition(".")[2]


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with a [K, N] weight."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or is_conv1d(module)


def names_by_weight(holder: nn.Module, skip: list[str]) -> list[list[str]]:
    """For each weight to quantize, the names of its layers, then of its embeddings.

    They are names so that nothing here keeps a float weight alive.
    """
    modules = dict(holder.named_modules(remove_duplicate=False))
    skipped: set[str] = set()
    for pattern in skip:
        require_type("an item of skip", pattern, str)
        found = [name for name in modules if matches(user_name(name), pattern)]
        if not found:
            raise ValueError(f"skip has {pattern!r}, which names no module of the model")
        skipped.update(found)

    layers, embeddings, kept = defaultdict(list), defaultdict(list), set()
    for name, module in modules.items():
        weight = module._parameters.get("weight")
        if weight is None or "forward" in vars(module):
            continue
        parent, _, child = name.rpartition(".")
        parent_type: type = type(modules[parent])
        stays = name in skipped or child in children_read_directly(parent_type)
        if _is_linear(module):
            layers[id(weight)].append(name)
            if stays:
                kept.add(id(weight))
        elif isinstance(module, nn.Embedding) and module.max_norm is None and not stays:
            embeddings[id(weight)].append(name)
    return [names + embeddings[key] for key, names in layers.items() if key not in kept]


def names_of_experts(holder: nn.Module, skip: list[str]) -> list[list[str]]:
    """The names of each mixture-of-experts block to quantize."""
    blocks = defaultdict(list)
    for name, module in holder.named_modules(remove_duplicate=False):
        if experts.is_supported(module):
            blocks[module].append(name)
    return [
        names
        for names in blocks.values()
        if not any(matches(user_name(name), pattern) for name in names for pattern in skip)
    ]
