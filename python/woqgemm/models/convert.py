"""Replaces a model's linear layers with quantized ones, a weight at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.models import experts
from woqgemm.models.adopt import adopt
from woqgemm.models.embedding import WoqEmbedding, tie_embedding
from woqgemm.models.heap import release_free_memory
from woqgemm.models.linear import WoqLinear
from woqgemm.models.readers import children_read_directly
from woqgemm.weights import GroupSize, PackedWeight, QuantizedWeight, quantize, require_type

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def quantize_model(
    model: nn.Module,
    format: str | None = "int8",
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    skip: str | Iterable[str] = (),
    precision: str = "auto",
    batch_invariant: bool = False,
) -> Any:
    """Turns each nn.Linear and Conv1D of `model` into a WoqLinear, in place, and returns `model`.

    A layer that torchao quantized keeps its codes; with `format=None`, only those are taken.
    `skip` names modules to leave alone, with all that is in them: "lm_head", "layers.0" or
    "*_proj". An embedding that is tied to a layer goes on sharing its weight.
    """
    require_type("model", model, nn.Module)
    require_type("format", format, str, optional=True)
    quantizer = None
    if format is not None:
        quantizer = partial(quantize, format=format, group_size=group_size, symmetric=symmetric)
    options = {"precision": precision, "batch_invariant": batch_invariant}

    # The holder gives the model itself a parent, in case it is a layer.
    holder = nn.ModuleDict({"model": model})
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for names in _names_by_weight(holder, patterns):
        with _converting(names[0]):
            _convert(holder, names, quantizer, options)
    if quantizer is not None:
        for names in _names_of_experts(holder, patterns):
            with _converting(names[0]):
                block = experts.convert(holder.get_submodule(names[0]), quantizer, **options)
                for name in names:
                    holder.set_submodule(name, block)
    return holder["model"]


@contextmanager
def _converting(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{_user_name(name) or 'the layer'}: {error}") from error
    release_free_memory()


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `skip` covers the module of this dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _user_name(name: str) -> str:
    return name.partition(".")[2]


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with a [K, N] weight."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or _is_conv1d(module)


def _names_by_weight(holder: nn.Module, skip: list[str]) -> list[list[str]]:
    """For each weight to quantize, the names of its layers, then of its embeddings.

    They are names so that nothing here keeps a float weight alive.
    """
    modules = dict(holder.named_modules(remove_duplicate=False))
    skipped: set[str] = set()
    for pattern in skip:
        require_type("an item of skip", pattern, str)
        found = [name for name in modules if matches(_user_name(name), pattern)]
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


def _names_of_experts(holder: nn.Module, skip: list[str]) -> list[list[str]]:
    """The names of each mixture-of-experts block to quantize."""
    blocks = defaultdict(list)
    for name, module in holder.named_modules(remove_duplicate=False):
        if experts.is_supported(module):
            blocks[module].append(name)
    return [
        names
        for names in blocks.values()
        if not any(matches(_user_name(name), pattern) for name in names for pattern in skip)
    ]


def _pack(layer: Any, quantizer: Callable[[Tensor], QuantizedWeight] | None) -> PackedWeight | None:
    weight = layer.weight
    if type(weight) is not nn.Parameter:
        adopted = None if _is_conv1d(layer) else adopt(weight)
        return None if adopted is None else adopted.pack()
    if quantizer is None:
        return None
    if weight.is_meta:
        raise ValueError("weight is on the meta device; load its values first")
    return quantizer(weight.t() if _is_conv1d(layer) else weight).pack()


def _convert(
    holder: nn.Module,
    names: list[str],
    quantizer: Callable[[Tensor], QuantizedWeight] | None,
    options: dict[str, Any],
) -> None:
    """Replaces the modules that share one weight, which is freed on return."""
    packed: dict[bool, PackedWeight | None] = {}  # by whether the weight is transposed
    replacements: dict[nn.Module, nn.Module] = {}
    head = None
    for name in names:
        old: Any = holder.get_submodule(name)
        if old in replacements:
            continue
        if isinstance(old, nn.Embedding):
            if head is not None and _looks_up(tied := tie_embedding(old, head)):
                replacements[old] = tied
            continue
        transposed = _is_conv1d(old)
        if transposed not in packed:
            packed[transposed] = _pack(old, quantizer)
        if (weight := packed[transposed]) is None:
            return
        new = WoqLinear(weight, old.bias, dtype=old.weight.dtype, **options).train(old.training)
        new.__dict__.update({hooks: getattr(old, hooks) for hooks in _HOOKS})
        replacements[old] = new
        head = head if transposed else new
    for name in names:
        if (replacement := replacements.get(holder.get_submodule(name))) is not None:
            holder.set_submodule(name, replacement)


def _looks_up(embedding: WoqEmbedding) -> bool:
    """Whether it works without a float weight. A subclass may read `self.weight` itself."""
    try:
        embedding.forward(torch.zeros((1, 1), dtype=torch.int64, device="cpu"))
    except (TypeError, AttributeError):
        return False
    return True
