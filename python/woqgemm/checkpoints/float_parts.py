"""Has transformers build the model and load all of it that is not quantized."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from woqgemm.checkpoints.blueprint import Blueprint
from woqgemm.errors import naming
from woqgemm.models import selection


def load_float_parts(blueprint: Blueprint, withheld: set[str], claimed: set[str]) -> Any:
    """The parameters named in `withheld` take no memory: the caller replaces their modules.

    The entries named in `claimed` are not read.
    """
    state = {name: _stand_in(blueprint.tensors[name]) for name in withheld}
    names = {key: name for name, key in blueprint.keys.items()}
    for key in blueprint.entries.keys() - claimed:
        with naming(key):
            tensor = _read(blueprint, key, names.get(key))
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        layer = names.get(f"{key.removesuffix('.bias')}.weight")
        if key not in names and key.endswith(".bias") and layer is not None:
            if tensor.any():
                raise ValueError(f"{key} is not zero, but the config gives its layer no bias")
            continue
        state[key] = tensor
    with _no_progress_bar():
        model, report = type(blueprint.model).from_pretrained(
            None,
            config=blueprint.config,
            state_dict=state,
            dtype=blueprint.dtype,
            use_kernels=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        more = f", as are {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(
            f"{missing[0]} of {type(model).__name__} is missing from the checkpoint{more}"
        )
    if not getattr(model.config, "num_nextn_predict_layers", 0):  # those are meant to be left out
        for key in sorted(report["unexpected_keys"]):
            _refuse_extra_layer(model, key)
    return model


def _refuse_extra_layer(model: nn.Module, key: str) -> None:
    """An unused head is harmless, but a model that lacks layers of its stack answers wrongly."""
    module = model
    for part in key.split("."):
        child = module._modules.get(part)
        if child is None:
            if isinstance(module, nn.ModuleList) and part.isdigit():
                raise ValueError(f"{key}: the config has only {len(module)} such layers")
            return
        module = child


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _read(blueprint: Blueprint, key: str, name: str | None) -> Tensor:
    entry = blueprint.entries[key]
    tensor = entry.read_tensor()
    if entry.quantized and name is not None:
        owner = blueprint.model.get_submodule(name.rpartition(".")[0])
        tensor = tensor.T if selection.is_conv1d(owner) else tensor
    # transformers keeps some small tensors in fp32 whatever the dtype, so only cast matrices here.
    is_matrix = tensor.dim() == 2 and name is not None and name.endswith(".weight")
    keeps_fp32 = (
        blueprint.model._keep_in_fp32_modules or blueprint.model._keep_in_fp32_modules_strict
    )
    dtype = blueprint.tensors[name].dtype if is_matrix and not keeps_fp32 else tensor.dtype
    return tensor.to(dtype, copy=True)


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
