"""woqgemm's own checkpoints, in which a quantized `weight` is the bytes of its PackedWeight.

They keep the float weight's name so that a reader which does not know `quant_method: "woqgemm"`
stops at a wrong shape, where it would make up a weight that it did not find.
"""

import functools
from collections import Counter
from typing import Any

import torch

from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.settings import Settings
from woqgemm.core.names import PRECISIONS
from woqgemm.models.heap import joined
from woqgemm.models.options import LAYER_DEFAULTS
from woqgemm.weights import PackedWeight

METHOD = "woqgemm"
VERSION = 1


def describe(options: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """For weights whose layers have these options, by key. Only what is unusual is written."""
    counts = Counter(tuple(own.items()) for own in options.values())
    usual = dict(counts.most_common(1)[0][0]) if counts else LAYER_DEFAULTS
    description = {name: value for name, value in usual.items() if value != LAYER_DEFAULTS[name]}
    if others := {key: own for key, own in options.items() if own != usual}:
        description["layers"] = others
    return {"quant_method": METHOD, "version": VERSION} | description


def placeholder() -> torch.Tensor:
    """Stands in the place of a stack of experts, which are stored one by one."""
    return torch.empty(0, dtype=torch.uint8)


def read_packed(entries: dict[str, Entry], settings: Settings) -> None:
    if (version := settings.integer("version", default=VERSION)) != VERSION:
        raise ValueError(
            f"config.json: this checkpoint has version {version} of woqgemm's format, and this "
            f"release reads version {VERSION}"
        )
    usual = _options(settings)
    layers = settings.section("layers") if settings.has("layers") else Settings("layers", {})
    for key, entry in list(entries.items()):
        if entry.dtype != torch.uint8 or len(entry.shape) != 1:
            continue
        if key.endswith("_proj") and entry.shape == (0,):
            del entries[key]
            continue
        try:
            shape = tuple(PackedWeight(entry.read_tensor()).shape)
        except ValueError as error:
            if key.endswith(".weight"):  # under another key, bytes may be just that
                raise ValueError(f"{key}: {error}") from error
        else:
            own = _options(layers.section(key.lower())) if layers.has(key.lower()) else usual
            entries[key] = Entry(shape, None, functools.partial(_read, entry), own)


def _options(settings: Settings) -> dict[str, Any]:
    settings.refuse_other_than({"precision": PRECISIONS})
    return {
        "precision": settings.word("precision", default=LAYER_DEFAULTS["precision"]),
        "batch_invariant": settings.flag(
            "batch_invariant", default=LAYER_DEFAULTS["batch_invariant"]
        ),
    }


def _read(entry: Entry) -> PackedWeight:
    """A copy, since the layer keeps these bytes."""
    return PackedWeight(joined([PackedWeight(entry.read_tensor())])[0])
