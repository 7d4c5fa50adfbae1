"""Replaces a model's linear layers with quantized ones, a weight at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from woqgemm.errors import naming, require_type
from woqgemm.models import experts
from woqgemm.models.adopt import adopt
from woqgemm.models.embedding import looks_up, tie_embedding
from woqgemm.models.heap import release_free_memory
from woqgemm.models.linear import WoqLinear
from woqgemm.models.selection import is_conv1d, names_by_weight, names_of_experts, user_name
from woqgemm.weights import GroupSize, PackedWeight, QuantizedWeight, quantize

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
    for names in names_by_weight(holder, patterns):
        with _converting(names[0]):
            _convert(holder, names, quantizer, options)
    if quantizer is not None:
        for names in names_of_experts(holder, patterns):
            with _converting(names[0]):
                block = experts.convert(holder.get_submodule(names[0]), quantizer, **options)
                for name in names:
                    holder.set_submodule(name, block)
    return holder["model"]


@contextmanager
def _converting(name: str) -> Iterator[None]:
    with naming(user_name(name) or "the layer"):
        yield
    release_free_memory()


def _pack(layer: Any, quantizer: Callable[[Tensor], QuantizedWeight] | None) -> PackedWeight | None:
    weight = layer.weight
    if type(weight) is not nn.Parameter:
        adopted = None if is_conv1d(layer) else adopt(weight)
        return None if adopted is None else adopted.pack()
    if quantizer is None:
        return None
    if weight.is_meta:
        raise ValueError("weight is on the meta device; load its values first")
    return quantizer(weight.t() if is_conv1d(layer) else weight).pack()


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
            if head is not None and looks_up(tied := tie_embedding(old, head)):
                replacements[old] = tied
            continue
        transposed = is_conv1d(old)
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
