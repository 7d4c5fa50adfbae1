"""The native steps of a decoder layer, against float64."""

import os
import subprocess
import sys

import pytest
import reference
import torch

import woqgemm
from woqgemm.integrations import decoder_ops as ops

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def rounding(dtype):
    return max(torch.finfo(dtype).eps / 2, 2e-6)


def heads(batch, count, positions, size, dtype):
    return torch.randn(batch, positions, count, size).to(dtype).transpose(1, 2)


def assert_attended(actual, q, k, v, scale, seen):
    """The weights may be rounded once, and so may the result."""
    k, v = (t.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = (q.double() @ k.mT * scale).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1).nan_to_num(0.0)
    expected, size = ((weights @ t).transpose(1, 2) for t in (v, v.abs()))
    assert actual.shape == expected.shape and actual.dtype == q.dtype
    assert ((actual - expected).abs() <= rounding(q.dtype) * (size + expected.abs()) + 1e-7).all()


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("group", "queries", "keys", "size", "value_size"),
    [
        (4, 1, 1, 64, 64),
        (3, 1, 530, 64, 64),
        (7, 1, 257, 80, 48),
        (2, 4, 19, 16, 16),
        (1, 1, 40, 256, 256),
        (4, 37, 37, 64, 64),
        (1, 70, 203, 32, 80),
        (3, 7, 130, 48, 16),
        (1, 33, 33, 256, 256),
        (2, 20, 9, 32, 32),
    ],
)
def test_attention_under_each_kind_of_mask(dtype, group, queries, keys, size, value_size):
    q = heads(2, 2 * group, queries, size, dtype)
    k, v = heads(2, 2, keys, size, dtype), heads(2, 2, keys, value_size, dtype)
    scale, lower = size**-0.5, causal(queries, keys)[None, None]
    assert_attended(ops.attend(q, k, v, scale, None, True), q, k, v, scale, lower)
    assert_attended(ops.attend(q, k, v, scale, None, False), q, k, v, scale, lower | True)
    padding = torch.arange(keys) >= torch.tensor([0, keys // 3 + 1]).view(2, 1, 1, 1)
    window = lower & ~lower.tril(keys - queries - 6)
    holes = torch.rand(2, 1, keys, queries).mT < 0.6
    for mask in (padding, ~padding, lower & padding, window, holes):
        assert_attended(ops.attend(q, k, v, scale, mask, False), q, k, v, scale, mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 20])
def test_large_scores_do_not_overflow_and_a_nan_stays_with_its_query(dtype, queries):
    q, (k, v) = heads(1, 2, queries, 32, dtype), (heads(1, 1, 300, 32, dtype) for _ in "kv")
    best = (q.double() @ k.double().mT).argmax(-1)[0]
    q[0, 1, 0, 3] = torch.nan
    actual = ops.attend(q, k, v, 1e5, None, False)[0].transpose(0, 1)
    expected = v[0, 0][best]
    expected[1, 0] = torch.nan
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sequences_in_pages_see_only_their_own_keys(dtype):
    counts, lengths = [1, 30, 1, 2], [300, 45, 1, 17]
    q = heads(1, 4, sum(counts), 32, dtype)
    k, v = (heads(1, 2, 500, 32, dtype) for _ in "kv")
    rows = torch.randperm(500)[: sum(lengths)]
    starts = [torch.tensor([0, *sizes]).cumsum(0).int() for sizes in (counts, lengths)]
    seen = torch.block_diag(*map(causal, counts, lengths))
    gathered = k[:, :, rows], v[:, :, rows]
    assert_attended(ops.attend_paged(q, k, v, 0.2, *starts, rows), q, *gathered, 0.2, seen)
    assert_attended(ops.attend_paged(q, *gathered, 0.2, *starts, None), q, *gathered, 0.2, seen)


def test_attention_has_the_same_bits_on_any_number_of_threads(restore_threads):
    k, v = (heads(1, 1, 700, 64, torch.float32) for _ in "kv")
    for queries in (1, 50):
        q, results = heads(1, 4, queries, 64, torch.float32), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(ops.attend(q, k, v, 0.1, None, True))
        assert results[0].equal(results[1])


def normed(x, weight):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight.double()


class Linear:
    def __init__(self, n, k, dtype, format="int8"):
        weight = woqgemm.quantize(torch.randn(n, k) / k**0.5, format)
        self.values, self.bias = reference.dequantize(weight), torch.randn(n).to(dtype)
        self.operands = weight.pack().data, self.bias

    def __call__(self, x):
        return x.double() @ self.values.T + self.bias.double()


def assert_within(actual, expected, roundings):
    """Of the largest value in its row: each step mixes the roundings of the one before."""
    bound = roundings * rounding(actual.dtype) * expected.abs().amax(-1, keepdim=True)
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= bound).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 37, 256])
def test_a_norm_is_rounded_once(dtype, size):
    x, weight = torch.randn(size, 3).to(dtype).T, torch.randn(size).to(dtype)
    actual, expected = ops.rms_norm(x, weight, 0.01), normed(x, weight)
    assert ((actual - expected).abs() <= 1.001 * rounding(dtype) * expected.abs() + 1e-7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("positions", "angle_rows", "size", "v_format"), [(1, 2, 64, "int8"), (600, 1, 22, "int4")]
)
def test_heads_are_projected_normed_and_rotated(dtype, positions, angle_rows, size, v_format):
    x, norm = torch.randn(2, positions, 72).to(dtype), torch.randn(72).to(dtype)
    linears = [Linear(n * size, 72, dtype, f) for n, f in ((3, "int8"), (1, "int8"), (1, v_format))]
    q_norm = torch.randn(size).to(dtype)
    angles = torch.randn(angle_rows, positions, size)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    operands = [t for linear in linears for t in linear.operands]
    actual = ops.project_heads(
        x, cos, sin, norm, 0.01, *operands, q_norm, 0.01, None, 0.0, "exact", False
    )
    q, k, v = (f(normed(x, norm)).unflatten(-1, (-1, size)).transpose(1, 2) for f in linears)

    def rotated(t):
        turned = torch.cat((-t[..., size // 2 :], t[..., : size // 2]), -1)
        return t * cos[:, None].double() + turned * sin[:, None].double()

    for ours, expected in zip(actual, (rotated(normed(q, q_norm)), rotated(k), v), strict=True):
        assert_within(ours, expected, 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "up_format"), [(0, "int8"), (1, "int4"), (1030, "int8")])
def test_products_are_added_to_the_residual(dtype, rows, up_format):
    x, norm = torch.randn(rows, 40).to(dtype), torch.randn(40).to(dtype)
    gate, up = Linear(150, 40, dtype), Linear(150, 40, dtype, up_format)
    down = Linear(40, 150, dtype)
    operands = (*gate.operands, *up.operands, *down.operands)
    gated = torch.nn.functional.silu(gate(normed(x, norm))) * up(normed(x, norm))
    assert_within(ops.add_gated_mlp(x, norm, 0.01, *operands, "exact", False), x + down(gated), 4)
    gated = gated.to(dtype)
    assert_within(ops.add_linear(x, gated, *down.operands, "exact", False), x + down(gated), 1.01)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("among_chosen", [False, True])
def test_rows_go_to_their_best_experts(dtype, among_chosen):
    x, norm = torch.randn(3, 1, 150).to(dtype), torch.randn(150).to(dtype)
    router = (torch.randn(11, 150) / 12).to(dtype)
    x[2, 0, 0] = torch.nan
    rows, index, weights = ops.route(x, norm, 0.01, router, 4, among_chosen)
    assert_within(rows[:2], normed(x, norm)[:2], 1.001)
    best = (rows[:2, 0].double() @ router.double().T).softmax(-1).topk(4)
    expected = best.values / (best.values.sum(-1, keepdim=True) if among_chosen else 1)
    assert index[:2].equal(best.indices)
    torch.testing.assert_close(weights[:2].double(), expected, atol=1e-6, rtol=0)
    assert weights[2].isnan().all()


Q, ROOM = torch.zeros(1, 4, 2, 16), torch.zeros(1, 4, 3, 16)
STARTS = torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attend(Q, Q[:, :3], Q[:, :3], 1.0, None, False), "do not fit together"),
        (lambda: ops.attend(Q, Q, ROOM, 1.0, None, False), "do not fit together"),
        (lambda: ops.attend(Q, Q.half(), Q, 1.0, None, False), "k must be"),
        (lambda: ops.attend(Q, Q, Q[..., :8], 1.0, None, False), "a head has size 8"),
        (lambda: ops.attend(Q, Q, Q, 1.0, Q[:, :1] > 0, False), "mask has shape"),
        (lambda: ops.attend_paged(Q, Q, Q, 1.0, STARTS, STARTS * 2, None), "key_starts must rise"),
        (lambda: ops.attend_paged(Q, Q, Q, 1.0, STARTS, STARTS, STARTS), "key_rows holds 2"),
        (lambda: ops.append(ROOM, ROOM, 2, Q, Q), "does not fit behind position 2"),
        (lambda: ops.rms_norm(Q, torch.ones(8), 0.1), "a norm's weight is"),
        (lambda: ops.add_linear(Q, Q, *Linear(8, 16, Q.dtype).operands, "auto", False), "N=8"),
    ],
)
def test_operands_that_do_not_fit_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
def test_narrower_instruction_sets(isa):
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    subprocess.run(command, env=os.environ | {"WOQGEMM_ISA": isa}, check=True)
