"""woqgemm's own checkpoints, in which a quantized `weight` is the bytes of its PackedWeight.

They keep the float weight's name so that a reader which does not know `quant_method: "woqgemm"`
stops at a wrong shape, where it would make up a weight that it did not find.
"""

import functools
from typing import Any

import torch

from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.settings import Settings
from woqgemm.models.heap import allocate
from woqgemm.weights import PackedWeight

METHOD = "woqgemm"
VERSION = 1


def describe() -> dict[str, Any]:
    return {"quant_method": METHOD, "version": VERSION}


def placeholder() -> torch.Tensor:
    """Stands in the place of a stack of experts, which are stored one by one."""
    return torch.empty(0, dtype=torch.uint8)


def read_packed(entries: dict[str, Entry], settings: Settings) -> None:
    if (version := settings.integer("version", default=VERSION)) != VERSION:
        raise ValueError(
            f"config.json: this checkpoint has version {version} of woqgemm's format, and this "
            f"release reads version {VERSION}"
        )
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
            entries[key] = Entry(shape, None, functools.partial(_read, entry))


def _read(entry: Entry) -> PackedWeight:
    """A copy: the layer keeps these bytes, and the kernels are fastest on aligned ones."""
    data = entry.read_tensor()
    return PackedWeight(allocate(len(data)).copy_(data))
