"""Between a model's names for its tensors and a checkpoint's, by transformers' own rules.

transformers has no public way to ask, so all that is used of its private one is here.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import remove_tied_weights_from_state_dict


def rules_of(model: Any) -> list[Any]:
    return list(get_model_conversion_mapping(model))


class Renamer:
    """Finds the tensor of a model that a checkpoint's key goes into."""

    def __init__(self, model: Any, names: Iterable[str], rules: list[Any]) -> None:
        rules = copy.deepcopy(rules)  # some remember what they have seen
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._names = dict.fromkeys(names, True)
        self._context = (model.base_model_prefix, self._names)

    def name_of(self, key: str) -> tuple[str, bool]:
        """The name, and whether the tensor is merged, split or transposed on its way there."""
        name, converter = loading.rename_source_key(
            key, self._renamings, self._converters, *self._context
        )
        if name not in self._names and key in self._names:
            return key, False
        return name, converter is not None

    def merges(self, key: str) -> bool:
        """Whether transformers would build one of the model's tensors from this one and others."""
        name, rearranged = self.name_of(key)
        return rearranged and name in self._names

    def transposes(self, key: str, fits: bool) -> bool | None:
        """Whether a stack's matrices are transposed on their way. None if more is done to them.

        `fits` says that the stack has the shape that the model needs.
        """
        _, pattern = loading.rename_source_key(
            key, self._renamings, self._converters, *self._context
        )
        if pattern is None:
            return False
        first, *more = next(r.operations for r in self._converters if pattern in r.source_patterns)
        if more or not isinstance(first, loading.Transpose) or {first.dim0, first.dim1} != {1, 2}:
            return None
        return not (first.check_dims and fits)

    def renamed(self, key: str) -> str:
        """The name, as if no tensor were rearranged."""
        return str(loading.rename_source_key(key, self._renamings, [], *self._context)[0])


def in_loading_order(keys: Iterable[str]) -> Iterator[str]:
    return iter(sorted(keys, key=loading.dot_natural_key))


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` as the architecture's checkpoints have it, whichever file the model came from.

    Afterwards `save_pretrained` takes the model's tensors under the names that it is given.
    """
    model._weight_conversions = None
    try:
        return dict(loading.revert_weight_conversion(model, state))
    finally:
        model._weight_conversions = []


def without_ties(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    kept = {k: v for k, v in state.items() if k not in (model._keys_to_ignore_on_save or ())}
    return dict(remove_tied_weights_from_state_dict(kept, model))


def may_be_tied(model: Any, names: Iterable[str]) -> bool:
    """Whether a new model of this config would tie any of these tensors."""
    patterns = [
        (f"{prefix}.".removeprefix("."), pattern)
        for prefix, part in model.named_modules()
        if getattr(part, "_tied_weights_keys", None)
        and getattr(part.config, "tie_word_embeddings", False)
        for pair in part._tied_weights_keys.items()
        for pattern in pair
    ]
    return any(
        name.startswith(prefix) and re.match(pattern, name.removeprefix(prefix))
        for name in names
        for prefix, pattern in patterns
    )


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    return list(model._get_dtype_plan(dtype))


def mark_loaded(tensor: Any) -> None:
    tensor._is_hf_initialized = True


def was_loaded(tensor: Tensor) -> bool:
    """False for one that transformers has given random values."""
    return bool(getattr(tensor, "_is_hf_initialized", False))
