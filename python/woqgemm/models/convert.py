"""Replaces a model's linear layers with quantized ones, a weight at a time, and the reverse."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from woqgemm.core.errors import naming
from woqgemm.core.memory import SMALLER_MODEL, fitting
from woqgemm.models import experts, selection
from woqgemm.models.adopt import adopt
from woqgemm.models.embedding import WoqEmbedding, float_class, tie_embedding
from woqgemm.models.heap import release_free_memory
from woqgemm.models.linear import WoqLinear
from woqgemm.models.replacement import copy_hooks, original_of, record_original, with_parameters
from woqgemm.models.request import Request
from woqgemm.weights import PackedWeight, QuantizedWeight


def convert_model(model: nn.Module, request: Request) -> nn.Module:
    """In place. Returns the model, or its replacement if it is itself a layer."""
    alone = selection.left_alone(model, request.skip)
    if request.calibration is not None:
        request.calibrate(model)
    for names in selection.layers_by_weight(model, alone):
        with _converting(names[0]):
            model = _convert(model, names, request)
    for names in selection.names_of_experts(model, alone) if request.format is not None else ():
        with _converting(names[0]):
            model = _convert_experts(model, names, request)
    return model


@contextmanager
def _converting(name: str) -> Iterator[None]:
    name = name or "the layer"
    with naming(name), fitting(f"the quantized weight of {name}", SMALLER_MODEL):
        yield
    release_free_memory()


def _put(model: nn.Module, name: str, module: nn.Module) -> nn.Module:
    """Returns the model, which may itself be what is replaced."""
    if not name:
        return module
    model.set_submodule(name, module)
    return model


def is_head(model: Any, names: list[str]) -> bool:
    """Whether the weight of these modules gives the logits, or is an embedding too."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return any(m is head or isinstance(m, nn.Embedding) for m in map(model.get_submodule, names))


def _pack(model: Any, name: str, names: list[str], request: Request) -> PackedWeight | None:
    layer = model.get_submodule(name)
    weight = layer.weight
    if type(weight) is not nn.Parameter:
        adopted = None if selection.is_conv1d(layer) else adopt(weight)
        return None if adopted is None else adopted.pack()
    if request.format is None:
        return None
    if weight.is_meta:
        raise ValueError("weight is on the meta device; load its values first")
    values = weight.t() if selection.is_conv1d(layer) else weight
    return request.quantize(values, name, is_head=is_head(model, names)).pack()


def _convert(model: nn.Module, names: list[str], request: Request) -> nn.Module:
    """Replaces the modules that share one weight, which is freed on return."""
    packed: dict[bool, PackedWeight | None] = {}  # by whether the weight is transposed
    replacements: dict[nn.Module, nn.Module] = {}
    head = None
    for name in names:
        old: Any = model.get_submodule(name)
        if old in replacements:
            continue
        if isinstance(old, nn.Embedding):
            if head is not None:
                replacements[old] = tie_embedding(old, head)
            continue
        transposed = selection.is_conv1d(old)
        if transposed not in packed:
            packed[transposed] = _pack(model, name, names, request)
        if (weight := packed[transposed]) is None:
            return model
        new = WoqLinear(weight, old.bias, dtype=old.weight.dtype, **request.options)
        record_original(new, old)
        replacements[old] = new
        head = head if transposed else new
    for name in names:
        if (replacement := replacements.get(model.get_submodule(name))) is not None:
            model = _put(model, name, replacement)
    return model


def _convert_experts(model: nn.Module, names: list[str], request: Request) -> nn.Module:
    def quantizer(weight: Tensor, part: str) -> QuantizedWeight:
        return request.quantize(weight, f"{names[0]}.{part}")

    quantized = experts.convert(model.get_submodule(names[0]), quantizer, **request.options)
    for name in names:
        model = _put(model, name, quantized)
    return model


@torch.no_grad()
def dequantize_model(
    model: nn.Module, dtype: torch.dtype | None = None, only: Container[nn.Module] | None = None
) -> int:
    """Puts float modules back, with the values that the quantized ones stand for; counts them."""
    shared: dict[int, nn.Parameter] = {}

    def floats(layer: WoqLinear) -> nn.Parameter:
        if id(layer.packed) not in shared:
            values = layer.packed_weight.dequantize(dtype=dtype or layer.dtype)
            shared[id(layer.packed)] = nn.Parameter(values)
        return shared[id(layer.packed)]

    restored: dict[nn.Module, nn.Module] = {}
    for parent in list(model.modules()):
        for name, old in list(parent._modules.items()):
            is_quantized = isinstance(old, WoqLinear | WoqEmbedding | experts.WoqExperts)
            if old is not None and is_quantized and (only is None or old in only):
                if old not in restored:
                    with fitting(f"the float weight of {name}", "a 16-bit dtype needs less"):
                        restored[old] = _float_module(old, floats, dtype)
                    copy_hooks(restored[old], old)
                parent._modules[name] = restored[old]
    return len(restored)


def _float_module(old: Any, floats: Any, dtype: torch.dtype | None) -> Any:
    new: Any
    if isinstance(old, experts.WoqExperts):
        return experts.restore(old, dtype)
    if isinstance(old, WoqEmbedding):
        new = object.__new__(float_class(old))
        new.__dict__.update({key: value for key, value in vars(old).items() if key != "linear"})
        new._modules = {name: child for name, child in old._modules.items() if name != "linear"}
        return with_parameters(new, {"weight": floats(old.linear)})
    original = original_of(old) or nn.Linear(old.in_features, old.out_features, device="meta")
    weight = floats(old).T.contiguous() if selection.is_conv1d(original) else floats(old)
    new = with_parameters(original, {"weight": weight})
    new.bias = old.bias
    return new
