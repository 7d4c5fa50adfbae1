"""Gives a transformers model's layers their programs, and its calls the queue that runs them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from woqgemm.hf.bound import Bound
from woqgemm.hf.layers import LayerRunner, ModelCall
from woqgemm.models import WoqLinear
from woqgemm.models.experts import WoqExperts
from woqgemm.program import internals, scope


def run_model(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or scope.current() is not None
        or internals.is_observed(own_function_modes=0)
    ):
        return type(model).forward(model, *args, **kwargs)
    with ModelCall(hasattr(model, "generate")):
        return type(model).forward(model, *args, **kwargs)


class _Forward(Bound):
    run: LayerRunner

    def __reduce__(self) -> tuple[Any, ...]:
        return bind_forward, (self.module(), self.run.follower, self.run.any_shape)


def bind_forward(module: nn.Module, follower: bool, any_shape: bool = False) -> Any:
    """A layer's `forward`. Pickles name this function, and hold nothing that was recorded."""
    return _Forward(module, "forward", LayerRunner(follower, any_shape))


def runner_of(module: nn.Module) -> LayerRunner | None:
    forward = vars(module).get("forward")
    return forward.run if type(forward) is _Forward else None


def accelerate(model: Any) -> None:
    """Changes `model` in place, but not its classes, its modules, its state or its precision."""
    head = model.get_output_embeddings()
    old = {module: runner for module in model.modules() if (runner := runner_of(module))}
    any_shape = any(runner.any_shape for runner in old.values())
    for module in old:
        del module.forward
    for module, follower in [*_layers_of(model), *[(head, True)] * isinstance(head, WoqLinear)]:
        if "forward" not in vars(module):
            module.forward = bind_forward(module, follower, any_shape)


def record_any_shape(model: nn.Module) -> None:
    """What `compile=True` does."""
    for runner in filter(None, map(runner_of, model.modules())):
        runner.any_shape = True


def _layers_of(parent: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """The members of each outermost list of quantized modules; and, as followers, the norms beside
    such a list.
    """
    lists = [child for child in parent.children() if _is_list_of_layers(child)]
    for child in parent.children():
        if child in lists:
            yield from ((layer, False) for layer in child.children())
        elif lists and not child._modules and {p.dim() for p in child.parameters()} == {1}:
            yield child, True
        else:
            yield from _layers_of(child)


def _is_list_of_layers(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and any(
        isinstance(part, WoqLinear | WoqExperts) for part in module.modules()
    )


def restore(model: Any) -> None:
    """Leaves the model to its own code and torch's kernels, but for its quantized layers."""
    for module in model.modules():
        if isinstance(vars(module).get("forward"), Bound):
            del module.forward
