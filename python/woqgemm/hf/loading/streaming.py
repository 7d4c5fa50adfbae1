"""Lets a model run in float while most of its weights are still in the checkpoint."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


@contextlib.contextmanager
def streaming_weights(model: nn.Module, read: Callable[[str], Tensor]) -> Iterator[None]:
    """Each parameter on the meta device has `read(name)` for as long as its layer is running."""
    modules = dict(model.named_modules(remove_duplicate=False))
    absent = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.is_meta}
    by_layer = defaultdict(list)
    for name in absent:
        parts = name.split(".")
        owners = [modules[".".join(parts[:depth])] for depth in range(len(parts))]
        layers = (owner for owner in owners if isinstance(owner, GradientCheckpointingLayer))
        by_layer[next(layers, owners[-1])].append(name)

    def put(names: list[str], value_of: Callable[[str], Any], *_: Any) -> None:
        for name in names:
            owner, _dot, leaf = name.rpartition(".")
            modules[owner]._parameters[leaf] = value_of(name)

    with contextlib.ExitStack() as hooks:
        for layer, names in by_layer.items():
            load, unload = (functools.partial(put, names, f) for f in (read, absent.get))
            hooks.enter_context(layer.register_forward_pre_hook(load))
            hooks.enter_context(layer.register_forward_hook(unload))
        yield
