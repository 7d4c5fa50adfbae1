"""Which modules of a model are quantized."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from woqgemm.models import experts
from woqgemm.models.replacement import is_conv1d as is_conv1d
from woqgemm.models.replacement import is_from_transformers


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `skip` covers the module of this dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _is_linear(module: nn.Module) -> bool:
    """FalconLinear's `forward` only spells out nn.Linear's. Another subclass's may do anything."""
    is_plain = type(module).forward is nn.Linear.forward
    return is_plain or is_conv1d(module) or is_from_transformers(module, "FalconLinear")


def left_alone(model: nn.Module, skip: Iterable[str]) -> set[str]:
    """The modules in `skip`, PEFT's adapters, and what transformers always keeps in fp32."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = set()
    for pattern in skip:
        found = [name for name in modules if matches(name, pattern)]
        if not found:
            raise ValueError(f"skip has {pattern!r}, which names no module of the model")
        names.update(found)
    for name, module in modules.items():
        for child in getattr(type(module), "adapter_layer_names", ()):
            if (adapters := module._modules.get(child)) is not None:
                prefix = f"{name}.{child}".removeprefix(".")
                names.update(dict(adapters.named_modules(prefix=prefix, remove_duplicate=False)))
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return names | {name for name in modules if is_listed(f"{name}.weight", strict)}


def is_listed(parameter: str, patterns: Iterable[str]) -> bool:
    """As transformers reads its lists of modules to keep in fp32."""
    return any(re.search(pattern.replace("*", ".*"), parameter) for pattern in patterns)


def names_by_weight(model: nn.Module, alone: set[str]) -> list[list[str]]:
    """For each weight that can be held packed, the names of its layers, then of its embeddings.

    They are names so that nothing here keeps a float weight alive.
    """
    layers, embeddings, kept = defaultdict(list), defaultdict(list), set()
    for name, module in model.named_modules(remove_duplicate=False):
        weight = module._parameters.get("weight")
        if weight is None or "forward" in vars(module):
            continue
        if _is_linear(module):
            layers[id(weight)].append(name)
            if name in alone:
                kept.add(id(weight))
        elif isinstance(module, nn.Embedding) and module.max_norm is None and name not in alone:
            embeddings[id(weight)].append(name)
    return [layers[key] + embeddings[key] for key in layers | embeddings if key not in kept]


def layers_by_weight(model: nn.Module, alone: set[str]) -> list[list[str]]:
    """Those of them that are worth quantizing: an embedding alone is never multiplied by."""
    groups = names_by_weight(model, alone)
    return [names for names in groups if _is_linear(model.get_submodule(names[0]))]


def names_of_experts(model: nn.Module, alone: set[str]) -> list[list[str]]:
    """The names of each module of experts to quantize."""
    by_module = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if experts.is_supported(module):
            by_module[module].append(name)
    return [names for names in by_module.values() if alone.isdisjoint(names)]
