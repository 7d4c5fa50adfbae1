"""Weights for tests: random ones, ones whose products are known, and awkward places for them."""

import ctypes
import mmap

import reference
import torch

from woqgemm import QuantizedWeight

KINDS = {
    "int8": {"format": "int8"},
    "int8-zeros": {"format": "int8", "zeros": "int"},
    "int8-groups": {"format": "int8", "group_size": 32},
    "int8-all": {"format": "int8", "group_size": 48, "zeros": "float", "offsets": True},
    "int4": {"format": "int4"},
    "int4-groups": {"format": "int4", "group_size": 16},
    "int4-zeros": {"format": "int4", "group_size": 128, "zeros": "int"},
    "int4-float-zeros": {"format": "int4", "group_size": 32, "zeros": "float"},
    "int4-offsets": {"format": "int4", "group_size": 64, "offsets": True},
    "int4-act-order": {"format": "int4", "group_size": 32, "zeros": "int", "g_idx": True},
    "mxfp4": {"format": "mxfp4"},
    "nf4": {"format": "nf4", "group_size": 64},
}

CODE_OF_ONE = {"int8": 1, "int4": 9, "mxfp4": 2, "nf4": 15}
CODE_OF_ZERO = {"int8": 0, "int4": 8, "mxfp4": 0, "nf4": 7}


def random_weight(kind, n, k):
    return QuantizedWeight(**reference.random_fields(n=n, k=k, **KINDS.get(kind, {"format": kind})))


def from_codes(format, codes, scales=None, **options):
    """A weight from one code an element, with scales of 1 unless they are given."""
    if scales is None:
        scales = torch.tensor(127, dtype=torch.uint8) if format == "mxfp4" else torch.tensor(1.0)
    stored = codes.to(torch.int8) if format == "int8" else reference.to_nibbles(codes)
    return QuantizedWeight(stored, scales, format, in_features=codes.shape[1], **options)


def ones(format, n, k, scales=None, **options):
    return from_codes(format, torch.full((n, k), CODE_OF_ONE[format]), scales, **options)


def replace(weight, **fields):
    return QuantizedWeight(**(vars(weight) | fields))


def map_tensors(weight, function):
    tensors = {name: t for name, t in vars(weight).items() if torch.is_tensor(t)}
    return replace(weight, **{name: function(t) for name, t in tensors.items()})


def shifted(tensor):
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage[1:].view(tensor.shape).copy_(tensor)


def before_a_guard_page(tensor):
    size = tensor.numel() * tensor.element_size()
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=usable - size)
    guard = ctypes.c_void_p(copy.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy.view(tensor.shape).copy_(tensor)
