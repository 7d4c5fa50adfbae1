"""Corrects the methods of a transformers model that take every weight for a float parameter."""

from collections.abc import Callable
from typing import Any

from torch import nn

from woqgemm.core import refusals
from woqgemm.core.memory import SHORTER_TEXT, fitting
from woqgemm.hf.bound import Bound
from woqgemm.models import WoqEmbedding, WoqLinear
from woqgemm.models.experts import WoqExperts
from woqgemm.models.weight_view import WeightView


class _BoundMethod(Bound):
    def __init__(self, name: str, model: nn.Module) -> None:
        super().__init__(model, name, _METHODS.get(name) or getattr(type(model), name))

    def revive(self, module: nn.Module) -> None:
        bind(self.name, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.state["hf_quantizer"].bind_method, (self.name, self.module())


def bind(name: str, model: nn.Module) -> Any:
    """Binds all the methods, since a pickle may come from when there were fewer. Returns one."""
    names = [own for own in {*_METHODS, name} if hasattr(type(model), own)]
    vars(model).update({own: _BoundMethod(own, model) for own in sorted(names)})
    return vars(model)[name]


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


def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    from woqgemm.hf import accelerate  # this module loads while transformers does

    try:
        return accelerate.run_model(model, *args, **kwargs)
    except Exception as error:
        with fitting("the model's call", "give it fewer or shorter inputs at once", vague=True):
            refusals.raise_typed(error)
            raise


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    size = " x ".join(map(str, getattr(ids, "shape", ())))
    prompt = f"a prompt of {size} tokens" if size else "the prompt"
    with fitting(f"{prompt} and its answer", SHORTER_TEXT):
        return type(model).generate(model, *args, **kwargs)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    from woqgemm.hf import saving

    saving.save_pretrained(model, *args, **kwargs)


_METHODS: dict[str, Callable[..., Any]] = {
    "num_parameters": num_parameters,
    "get_expanded_tied_weights_keys": get_expanded_tied_weights_keys,
    "forward": forward,
    "generate": generate,
    "save_pretrained": save_pretrained,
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
    custom = {n: f for n in _METHODS if (f := vars(model).get(n)) and type(f) is not _BoundMethod}
    bind("num_parameters", model)
    vars(model).update(custom)
    model.config._is_quantized = True  # with this, Jamba calls a layer whose weight it would read
    # Tying a packed weight to a float one again would replace one of them.
    ties = model.all_tied_weights_keys
    model.all_tied_weights_keys = {t: s for t, s in ties.items() if _stays_tied(model, t, s)}


def uninstall(model: Any) -> None:
    for name in [name for name, value in vars(model).items() if type(value) is _BoundMethod]:
        del vars(model)[name]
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
