"""Gives a weight back its earlier bytes when a write takes back the writes since.

Adding an adapter and subtracting it again would otherwise leave two roundings behind each time. A
change is remembered by a random projection of its rows, which keeps sums and, roughly, norms.
"""

import torch
from torch import Tensor

from woqgemm.models.requantize import slabs, unchanged
from woqgemm.weights import PackedWeight

# Packed bytes; the projection of the changes from them to the next such record; and for each row,
# how far rounding those changes may have moved a value. Plain tuples, since a layer pickles them.
Record = tuple[Tensor, Tensor, Tensor]
History = tuple[Record, ...]

_DIRECTIONS = 8
_STEPS = 3  # of int8: one for the codes, and up to two for 16-bit floats
_LEFT_OVER = 0.05  # of a change. Undoing a scaling or a rotation also moves the rounding errors


def record(values: Tensor, old: PackedWeight, dtype: torch.dtype) -> Record:
    """For the write of `values`, which have the shape of `old`."""
    n, k = old.shape
    seeded = torch.Generator().manual_seed(0)
    directions = torch.randn(k, _DIRECTIONS, generator=seeded, dtype=torch.float32)
    changes, reach = [], []
    for rows in slabs(torch.arange(n), k):
        part = values[rows].float()
        changes.append((part - old.dequantize(rows=rows).to(dtype).float()) @ directions)
        reach.append(part.abs().amax(1) * (_STEPS / 127))
    return old.data, torch.cat(changes) / _DIRECTIONS**0.5, torch.cat(reach)


def undone(
    history: History, write: Record, values: Tensor, dtype: torch.dtype
) -> tuple[PackedWeight, History] | None:
    """The weight that this write returns to, if any, and the history before that weight."""
    size = float(write[1].norm())
    rounding = torch.finfo(dtype).eps / 2 * float(torch.linalg.vector_norm(values))
    for i, (data, *_) in enumerate(history):
        _, total, reach = _sum(*history[i:], write)
        cancels = float(total.norm()) < min(0.75 * size, _LEFT_OVER * size + rounding)
        weight = PackedWeight(data)
        if _is_within(reach * cancels, values, weight, dtype):
            return weight, history[:i]
    return None


def extended(history: History, write: Record) -> History:
    """Only the first weight and the latest are kept."""
    return (_sum(*history), write) if history else (write,)


def _sum(*records: Record) -> Record:
    data, changes, reaches = zip(*records, strict=True)
    return data[0], torch.stack(changes).sum(0), torch.stack(reaches).sum(0)


def _is_within(reach: Tensor, values: Tensor, weight: PackedWeight, dtype: torch.dtype) -> bool:
    for rows in slabs(torch.arange(len(values)), weight.in_features):
        new, old = values[rows], weight.dequantize(rows=rows)
        if not (unchanged(new, old, dtype) | ((new - old).abs() <= reach[rows, None])).all():
            return False
    return True
