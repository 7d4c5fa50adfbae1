"""Native attention, against float64."""

import os
import subprocess
import sys

import pytest
import torch

from woqgemm.program import native

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def rounding(dtype):
    return max(torch.finfo(dtype).eps / 2, 2e-6)


def heads(batch, count, positions, size, dtype):
    return torch.randn(batch, positions, count, size).to(dtype).transpose(1, 2)


def attend(q, k, v, scale, mask, causal, *, sinks=None, softcap=0.0, ranges=None):
    out = q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))
    native.attend(q, k, v, mask, sinks, out.transpose(1, 2), scale, softcap, causal, ranges)
    return out


def assert_attended(actual, q, k, v, scale, seen, *, bias=0.0, sinks=None, softcap=0.0):
    """The weights may be rounded once, and so may the result."""
    k, v = (t.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = q.double() @ k.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = (scores + bias).masked_fill(~seen, -torch.inf)
    sinks = torch.full((q.shape[1],), -torch.inf) if sinks is None else sinks
    column = sinks.double().view(-1, 1, 1).expand(*scores.shape[:3], 1)
    weights = torch.cat((scores, column), -1).softmax(-1)[..., :-1].nan_to_num(0.0)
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
    assert_attended(attend(q, k, v, scale, None, True), q, k, v, scale, lower)
    assert_attended(attend(q, k, v, scale, None, False), q, k, v, scale, lower | True)
    padding = torch.arange(keys) >= torch.tensor([0, keys // 3 + 1]).view(2, 1, 1, 1)
    window = lower & ~lower.tril(keys - queries - 6)
    holes = torch.rand(2, 1, keys, queries).mT < 0.6
    for mask in (padding, ~padding, lower & padding, window, holes):
        assert_attended(attend(q, k, v, scale, mask, False), q, k, v, scale, mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 20])
def test_large_scores_do_not_overflow_and_a_nan_stays_with_its_query(dtype, queries):
    q, (k, v) = heads(1, 2, queries, 32, dtype), (heads(1, 1, 300, 32, dtype) for _ in "kv")
    best = (q.double() @ k.double().mT).argmax(-1)[0]
    q[0, 1, 0, 3] = torch.nan
    actual = attend(q, k, v, 1e5, None, False)[0].transpose(0, 1)
    expected = v[0, 0][best]
    expected[1, 0] = torch.nan
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 300, 64), (3, 20, 512), (70, 90, 32)])
def test_sinks_soft_caps_biases_and_ranges(dtype, queries, keys, size):
    q, (k, v) = heads(2, 4, queries, size, dtype), (heads(2, 2, keys, size, dtype) for _ in "kv")
    scale, lower, least = size**-0.5, causal(queries, keys)[None, None], torch.finfo(dtype).min
    for more in ({"sinks": torch.randn(4).to(dtype) * 3}, {"softcap": 1.5}):
        assert_attended(attend(q, k, v, scale, None, True, **more), q, k, v, scale, lower, **more)
    for shape in ((2, 1, queries, keys), (1, 4, 1, keys)):
        bias = torch.randn(shape).to(dtype).masked_fill(torch.rand(shape) < 0.3, least)
        actual = attend(q, k, v, scale, bias, False)
        assert_attended(actual, q, k, v, scale, lower | True, bias=bias.double())

    shown = torch.rand(2, 1, 1, keys) < 0.8
    ranges = torch.randint(0, keys + 1, (2, 1, queries, 2), dtype=torch.int32).sort().values
    ranges[0, 0, 0] = 0
    seen = shown & (ranges[..., :1] <= torch.arange(keys)) & (torch.arange(keys) < ranges[..., 1:])
    assert_attended(attend(q, k, v, scale, shown, False, ranges=ranges), q, k, v, scale, seen)
    if dtype != torch.float16:  # whose least float does not swamp a score
        # A query that sees nothing under a mask of floats weighs all keys alike, as in torch.
        ranges[seen.sum(3) == 0] = 0
        floats, bias = (torch.where(m, 0, least).to(dtype) for m in (shown, seen))
        for actual in (
            attend(q, k, v, scale, floats, False, ranges=ranges),
            attend(q, k, v, scale, bias, False),
        ):
            assert_attended(actual, q, k, v, scale, lower | True, bias=bias.double())


def test_attention_has_the_same_bits_on_any_number_of_threads(restore_threads):
    k, v = (heads(1, 1, 700, 64, torch.float32) for _ in "kv")
    for queries in (1, 50):
        q, results = heads(1, 4, queries, 64, torch.float32), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(attend(q, k, v, 0.1, None, True))
        assert results[0].equal(results[1])


Q, LONGER = torch.zeros(1, 4, 2, 16), torch.zeros(1, 4, 3, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend(Q, Q[:, :3], Q[:, :3], 1.0, None, False), "do not fit together"),
        (lambda: attend(Q, Q, LONGER, 1.0, None, False), "do not fit together"),
        (lambda: attend(Q, Q.half(), Q, 1.0, None, False), "one dtype"),
        (lambda: attend(Q, Q, Q[..., :8], 1.0, None, False), "a head has size 8"),
        (lambda: attend(Q, Q, Q, 1.0, Q[:, :1] > 0, False), "mask has shape"),
        (lambda: attend(Q, Q, Q, 1.0, None, False, sinks=torch.zeros(3)), "3 sinks for 4 heads"),
        (lambda: attend(Q, Q, Q, 1.0, None, False, ranges=torch.zeros(4).int()), "ranges must"),
    ],
)
def test_operands_that_do_not_fit_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
def test_narrower_instruction_sets(isa):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        __file__.replace("attention", "program_operators"),
    ]
    subprocess.run(command, env=os.environ | {"WOQGEMM_ISA": isa}, check=True)
