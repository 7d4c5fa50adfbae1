"""A long run does not grow: no product, served or refused, leaves anything on the heap."""

import ctypes
import gc
import itertools

import pytest
import torch
from compiling import compiled, start_afresh
from weights import random_weight

import woqgemm
from woqgemm import woq_linear
from woqgemm.models.experts import WoqExperts

CALLS = 500


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def bytes_in_use():
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    _, _, _, _, mapped, _, _, on_the_heap, _, _ = mallinfo2().counts
    return mapped + on_the_heap


def assert_nothing_leaks(call):
    """The least that malloc hands out is 32 bytes. A cache may fill in any one round."""
    rows = itertools.cycle(range(2, 102))

    def growth():
        before = bytes_in_use()
        for m in itertools.islice(rows, CALLS):
            call(torch.ones(m, 64, dtype=torch.bfloat16))
        return bytes_in_use() - before

    growths = (growth() / CALLS for _ in range(4))
    assert any(bytes_a_call < 8 for bytes_a_call in growths), f"{growth() / CALLS} bytes a call"


def refused(x, weight):
    with pytest.raises(ValueError, match="precision"):
        woq_linear(x, weight, x[0], precision="a name too long to fit inside a string")


# Not `explain` or `PackedWeight(data)`: torch 2.13 itself leaks each string that we return.
CALLS_OF_A_WEIGHT = {
    "linear": woq_linear,
    "options": lambda x, w: woq_linear(x, w, x[0], precision="int8", out_dtype=torch.float32),
    "copied_x": lambda x, w: woq_linear(x.expand(2, -1, -1), w),
    "mxfp4_x": lambda x, w: woq_linear(woqgemm.quantize(x, "mxfp4"), w),
    "backward": lambda x, w: woq_linear(x.requires_grad_(), w).sum().backward(),
    "look_up": lambda x, w: w.dequantize(rows=x[:, 0].long()),
    "repack": lambda x, w: w.pack() if hasattr(w, "pack") else w.unpack(),
    "refused": refused,
}


@pytest.mark.parametrize("name", CALLS_OF_A_WEIGHT)
def test_operators(name, prepare):
    weight = prepare(random_weight("int4-act-order", 64, 64))
    assert_nothing_leaks(lambda x: CALLS_OF_A_WEIGHT[name](x, weight))


def test_experts():
    weights = [random_weight("int8", 64, 64).pack() for _ in range(6)]
    experts = WoqExperts(weights, biases=[None] * 3, clamp=None)
    assert_nothing_leaks(lambda x: experts(x, x[:, :2].long(), x[:, :2]))


def test_a_compiled_layer():
    start_afresh()
    assert_nothing_leaks(compiled(woqgemm.WoqLinear(random_weight("int8", 64, 64)), dynamic=True))
