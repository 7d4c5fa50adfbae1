"""The calls that PyTorch's own int8 operator gets wrong or dies on, compiled by our backend."""

import pytest
import torch
from compiling import compiled, start_afresh, statuses
from reference import assert_linear_close
from weights import before_a_guard_page, shifted

from woqgemm import QuantizedWeight

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _fresh():
    start_afresh()


def products(calls):
    """One graph for all, as a compilation takes seconds."""
    results = compiled(lambda calls: [torch._weight_int8pack_mm(*call) for call in calls])(calls)
    assert list(statuses().values()) == ["taken"] * len(calls)
    return results


def ones(m, n, k):
    x, codes = torch.ones(m, k, dtype=BF16), torch.ones(n, k, dtype=torch.int8)
    return x, codes, torch.ones(n, dtype=BF16)


def test_any_k_and_a_nan_in_the_next_row():
    depths = (1, 7, 33, 100, 4100)
    calls = [ones(2, 20, k) for k in depths]
    for x, _, _ in calls:
        x[1] = torch.nan
    for k, y in zip(depths, products(calls), strict=True):
        assert torch.equal(y[0], torch.full((20,), k, dtype=BF16))
        assert y[1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 64])
def test_a_gated_pair_that_meets_only_a_small_value_of_x_survives(m):
    def gated(x, gate, up, scales):
        product = torch._weight_int8pack_mm
        return torch.nn.functional.silu(product(x, gate, scales)) * product(x, up, scales)

    x, scales = (100 + torch.randn(m, 256)).to(BF16), torch.ones(32, dtype=BF16)
    codes = torch.randint(-128, 128, (32, 256), dtype=torch.int8)
    x[:, 5], codes[3], codes[3, 5] = 1e-3, 0, 100
    y = compiled(gated)(x, codes, codes.clone(), scales)
    assert set(statuses().values()) == {"fused"}
    value = 100 * x[:, 5].double()
    expected = torch.nn.functional.silu(value) * value
    torch.testing.assert_close(y[:, 3].double(), expected, rtol=0.02, atol=0)


@pytest.mark.slow
def test_operands_in_any_place():
    x, scales = torch.randn(9, 64).to(BF16), torch.rand(20).to(BF16)
    codes = torch.randint(-128, 128, (20, 64), dtype=torch.int8)
    places = [
        torch.clone,
        shifted,
        before_a_guard_page,
        lambda t: torch.cat((t, t[..., :1]), -1)[..., :-1],
        lambda t: t.t().contiguous().t().clone(),
        lambda t: t.repeat_interleave(2, 0)[::2],
    ]
    results = products([tuple(map(place, (x, codes, scales))) for place in places])
    for y in results:
        assert_linear_close(y, x, QuantizedWeight(codes, scales))
        assert torch.equal(y, results[0])


@pytest.mark.slow
def test_sums_past_fp16_and_scales_of_other_types():
    x, codes, scales = ones(2, 20, 128)
    x, codes, scales = 8 * x, 127 * codes, scales / 1024
    types = [(torch.float16, torch.float16), (BF16, torch.float16), (BF16, torch.float32)]
    calls = [(x.to(a, copy=True), codes, scales.to(b)) for a, b in types]
    for (dtype, _), y in zip(types, products(calls), strict=True):
        assert torch.equal(y, torch.full((2, 20), 127, dtype=dtype))
