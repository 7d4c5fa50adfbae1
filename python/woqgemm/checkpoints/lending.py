"""Lets a model run in float while most of its weights are still in the checkpoint."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


@contextlib.contextmanager
def lending(model: nn.Module, read: Callable[[str], Tensor]) -> Iterator[None]:
    """Each parameter on the meta device has `read(name)` for as long as its block is running."""
    modules = dict(model.named_modules(remove_duplicate=False))
    absent = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.is_meta}
    blocks = defaultdict(list)
    for name in absent:
        parts = name.split(".")
        owners = [modules[".".join(parts[:depth])] for depth in range(len(parts))]
        layers = (owner for owner in owners if isinstance(owner, GradientCheckpointingLayer))
        blocks[next(layers, owners[-1])].append(name)

    def put(names: list[str], value_of: Callable[[str], Any], *_: Any) -> None:
        for name in names:
            owner, _dot, leaf = name.rpartition(".")
            modules[owner]._parameters[leaf] = value_of(name)

    with contextlib.ExitStack() as hooks:
        for block, names in blocks.items():
            lend, take_back = (functools.partial(put, names, f) for f in (read, absent.get))
            hooks.enter_context(block.register_forward_pre_hook(lend))
            hooks.enter_context(block.register_forward_hook(take_back))
        yield
