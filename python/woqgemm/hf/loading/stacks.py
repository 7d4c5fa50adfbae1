"""Experts that a file stacks in one tensor, as an entry for each matrix."""

import functools
from typing import Any

from torch import Tensor

from woqgemm.checkpoints.entries import Entry
from woqgemm.hf.loading.conversions import Renamer
from woqgemm.models import experts, slices
from woqgemm.weights import QuantizedWeight


def split(
    model: Any, entries: dict[str, Entry], renamer: Renamer, moes: set[str]
) -> dict[str, Entry]:
    """Splits the stacks that transformers would otherwise load whole and in float.

    Those are the quantized ones, and the ones that it rearranges by transposing.
    """
    entries = dict(entries)
    for prefix in [key.removesuffix(".down_proj") for key in entries if key.endswith(".down_proj")]:
        name = renamer.renamed(f"{prefix}.down_proj").removesuffix(".down_proj")
        keys = {stack: f"{prefix}.{stack}" for stack in experts.STACKS}
        if name not in moes or not all(key in entries for key in keys.values()):
            continue
        if not any(entries[key].read_matrix or renamer.merges(key) for key in keys.values()):
            continue
        module = model.get_submodule(name)
        flips = {
            stack: renamer.transposes(key, entries[key].shape == getattr(module, stack).shape)
            for stack, key in keys.items()
        }
        if None in flips.values():
            continue
        for stack, key in keys.items():
            parts = _split(module, stack, key, entries.pop(key), bool(flips[stack]))
            entries |= {f"{prefix}.{part}.weight": entry for part, entry in parts.items()}
    return entries


def _split(module: Any, stack: str, key: str, entry: Entry, flipped: bool) -> dict[str, Entry]:
    wanted = getattr(module, stack)
    shape = wanted.mT.shape if flipped else wanted.shape
    if entry.shape != shape:
        raise ValueError(f"{key} has shape {list(entry.shape)}; the config needs {list(shape)}")
    transposed = flipped != module.is_transposed
    dtype = None if entry.read_matrix else entry.dtype
    parts = {}
    for projection in [p for p in experts.PROJECTIONS if experts.stacked_name(p) == stack]:
        _, n, k = experts.unstack(module, wanted, projection).shape
        rows = experts.rows_of(module, projection, wanted.numel() // len(wanted) // k)
        for expert in range(len(wanted)):
            read = functools.partial(_read, entry, expert, transposed, rows)
            parts[f"{expert}.{projection}"] = Entry((n, k), dtype, read)
    return parts


def _read(entry: Entry, expert: int, transposed: bool, rows: slice) -> Tensor | QuantizedWeight:
    if entry.read_matrix is not None:
        return slices.take_rows(entry.read_matrix(expert, transposed), rows)
    matrix = entry.read_tensor()[expert]
    return (matrix.T if transposed else matrix)[rows]
