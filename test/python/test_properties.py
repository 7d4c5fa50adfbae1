"""Drawn calls through the Python entry points. The conformance program draws plans and engines."""

import hypothesis
import torch
from hypothesis import strategies as st
from reference import FLOATS, assert_linear_close
from weights import KINDS, map_tensors, random_weight

from woqgemm import WoqLinear, woq_linear

seeded = hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=300)


@st.composite
def placed(draw, tensor):
    """The same values, with the dimensions in any order in memory, gaps, and any start."""
    strides, span = [0] * tensor.dim(), draw(st.integers(1, 2))
    for dim in draw(st.permutations(range(tensor.dim()))):
        strides[dim] = span
        span = span * max(tensor.shape[dim], 1) + draw(st.integers(0, 3))
    start = draw(st.integers(0, 5))
    # What lies in the gaps would spoil any result that it reached.
    storage = tensor.new_full((start + span,), torch.nan if tensor.is_floating_point() else 127)
    return storage.as_strided(tensor.shape, strides, start).copy_(tensor)


@st.composite
def operands(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    n, k = draw(st.integers(0, 70)), draw(st.integers(0, 400))
    weight = random_weight(draw(st.sampled_from(list(KINDS))), n, k)
    leading = draw(st.lists(st.integers(0, 6), max_size=3))
    x = torch.randn(*leading, k).to(draw(st.sampled_from(FLOATS)))
    bias = torch.randn(n).to(draw(st.sampled_from(FLOATS))) if draw(st.booleans()) else None
    return x, weight, bias


precisions = st.sampled_from(["auto", "exact", "bf16", "int16", "int8"])


@seeded
@hypothesis.given(operands(), precisions, st.sampled_from([None, *FLOATS]), st.data())
def test_operands_in_any_place_match_float64(call, precision, out_dtype, data):
    x, weight, bias = call

    def place(tensor):
        return None if tensor is None else data.draw(placed(tensor))

    moved = map_tensors(weight, place)
    for form in (moved, moved.pack()):
        y = woq_linear(place(x), form, place(bias), precision=precision, out_dtype=out_dtype)
        assert y.dtype == (out_dtype or x.dtype)
        assert_linear_close(y, x, weight, bias, precision=precision)


@seeded
@hypothesis.given(operands(), precisions)
def test_a_batch_invariant_layer_gives_each_row_the_bits_that_it_has_alone(call, precision):
    x, weight, bias = call
    layer = WoqLinear(weight, bias, precision=precision, batch_invariant=True)
    rows = torch.atleast_2d(x).flatten(0, -2)
    for row, y in zip(rows, layer(rows), strict=True):
        assert torch.equal(layer(row), y)
