"""Corrects the methods of a transformers model that take every weight for a float parameter."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from woqgemm.models import WoqEmbedding, WoqLinear
from woqgemm.models.experts import WoqExperts
from woqgemm.models.weight_view import WeightView


class _Method:
    """Bound weakly to one model, so that the model is freed with its last reference.

    In `load().half()` that comes between the look-up and the call. So this holds the model's
    attributes, and leaves them when the model goes; a later call makes a model of them again.
    """

    def __init__(self, name: str, model: nn.Module) -> None:
        state = vars(model)
        self.name, self.kind, self.state = name, type(model), state
        self.model = weakref.ref(model, lambda _: state.pop(name, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (model := self.model()) is None:
            model = object.__new__(self.kind)
            model.__dict__, self.model = self.state, weakref.ref(model)
            _bind(model)
        return _METHODS[self.name](model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self.name, self.model())


def _bind(model: nn.Module) -> None:
    vars(model).update({name: _Method(name, model) for name in _METHODS})


def num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    sizes, uncounted = {}, set()
    for module in model.modules():
        if isinstance(module, WoqExperts):
            sizes[id(module)] = sum(weight.shape.numel() for _, weight in module.weights())
        elif isinstance(module, WoqLinear | WoqEmbedding):
            layer = module.linear if isinstance(module, WoqEmbedding) else module
            sizes[id(layer.packed)] = layer.in_features * layer.out_features
            if hasattr(layer, "_repeats_floats") or (exclude_embeddings and layer is not module):
                uncounted.add(id(layer.packed))
    return count + sum(size for key, size in sizes.items() if key not in uncounted)


def get_expanded_tied_weights_keys(model: Any, all_submodels: bool = False) -> dict[str, str]:
    """transformers would look for these names among the parameters."""
    if all_submodels:
        return dict(type(model).get_expanded_tied_weights_keys(model, True))
    ties = getattr(model.config, "tie_word_embeddings", False) and model._tied_weights_keys
    return dict(model.all_tied_weights_keys) if ties else {}


def train(model: Any, mode: bool = True) -> Any:
    """PEFT trains the parameters of each of its `modules_to_save`, and would find none."""
    for name, module in model.named_modules() if mode else ():
        if isinstance(module, WoqLinear | WoqEmbedding) and ".modules_to_save." in name:
            warnings.warn(
                f"{name.partition('.modules_to_save.')[0]} is quantized, so its weight is frozen; "
                "name it in skip to train it",
                stacklevel=3,
            )
    return type(model).train(model, mode)


_METHODS: dict[str, Callable[..., Any]] = {
    "num_parameters": num_parameters,
    "get_expanded_tied_weights_keys": get_expanded_tied_weights_keys,
    "train": train,
    # transformers refuses these for any quantized model; here they set the activations' dtype.
    "half": nn.Module.half,
    "float": nn.Module.float,
}


def quantized_parts(model: nn.Module) -> list[Any]:
    from transformers import PreTrainedModel

    return [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
        and any(isinstance(m, WoqLinear | WoqEmbedding | WoqExperts) for m in part.modules())
    ]


def install(model: Any) -> None:
    _bind(model)
    model.config._is_quantized = True  # with this, Jamba calls a layer whose weight it would read
    # Tying a packed weight to a float one again would replace one of them.
    ties = model.all_tied_weights_keys
    model.all_tied_weights_keys = {t: s for t, s in ties.items() if _stays_tied(model, t, s)}


def uninstall(model: Any) -> None:
    for name in _METHODS:
        vars(model).pop(name, None)
    vars(model.config).pop("_is_quantized", None)


def _stays_tied(model: Any, *names: str) -> bool:
    try:
        first, second = map(model.get_parameter_or_buffer, names)
    except AttributeError:  # the caller has taken a head away
        return False
    if isinstance(first, WeightView) and isinstance(second, WeightView):
        return first.layer.packed is second.layer.packed
    for weight in (first, second):
        if isinstance(weight, WeightView):
            weight.layer._repeats_floats = True
    return first is second
