"""Leaves to transformers all of a checkpoint that is not quantized, and checks what it did."""

import re
from typing import Any

from torch import Tensor

from woqgemm.checkpoints.entries import Entry
from woqgemm.core.errors import naming
from woqgemm.hf.loading import conversions
from woqgemm.hf.loading.blueprint import Blueprint, refuse_missing


class LazyTensor:
    """An entry for transformers' `state_dict` argument, read as a safetensors slice would be."""

    def __init__(self, key: str, entry: Entry) -> None:
        self.key, self.entry = key, entry

    def __getitem__(self, index: Any) -> Tensor:
        with naming(self.key):
            return self.entry.read_tensor()[index].clone()


class HiddenParameters:
    """Hides parameters from transformers' loader, which keeps all that it reads resident.

    They stay on the meta device, neither missing nor read, until `release`.
    """

    def __init__(self, blueprint: Blueprint, names: set[str], moes: list[str]) -> None:
        self.model, self.names = blueprint.model, names
        self._ignored = self.model._keys_to_ignore_on_load_unexpected
        for name in names:  # drawing random values takes milliseconds even on the meta device
            conversions.mark_loaded(blueprint.tensors[name])
        prefix = f"{self.model.base_model_prefix}."
        unread = {
            *names,
            *(blueprint.keys[name] for name in names & blueprint.keys.keys()),
            *(blueprint.unused[key] for key in blueprint.zero_biases),
            *(f"{moe}.0." for moe in moes),
        }
        # One pattern serves all layers, or the time would grow with the square of their number.
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(n.removeprefix(prefix))) for n in unread}
        self.model._keys_to_ignore_on_load_unexpected = patterns | set(self._ignored or ())

        def hide(module: Any, state: dict[str, Tensor], *_: Any) -> None:
            for name in names:
                del state[name]

        self._hook = self.model.register_state_dict_post_hook(hide)

    def release(self) -> None:
        """Refuses a tensor that transformers has made up."""
        state = self.model.state_dict(keep_vars=True)
        loaded = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
        self._hook.remove()
        self.model._keys_to_ignore_on_load_unexpected = self._ignored
        refuse_missing(self.model, [n for n, t in loaded.items() if not conversions.was_loaded(t)])
        # They are views of the mapped files, and would change with them.
        for tensor in {id(t): t for t in loaded.values()}.values():
            tensor.data = tensor.data.clone()
