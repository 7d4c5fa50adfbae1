"""The grouped GEMM, against a float64 loop over tokens and slots."""

import pytest
import reference
import torch

import woqgemm
from woqgemm.models.experts import WoqExperts

HIDDEN, WIDTH, COUNT = 80, 50, 6
CLAMP = (1.702, 1.5)


def random_experts(formats=("int4",), *, clamp=None, options=None, **fields):
    """The module, and its float64 function."""
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    weights = [
        woqgemm.QuantizedWeight(**reference.random_fields(formats[e % len(formats)], *s, **fields))
        for e in range(COUNT)
        for s in shapes
    ]
    biases = [torch.randn(COUNT, n) if clamp else None for n, _ in shapes]
    module = WoqExperts([w.pack() for w in weights], biases=biases, clamp=clamp, **(options or {}))

    def expected(x, index, scores):
        y = torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(COUNT):

            def project(part, values, expert=expert):
                bias = None if clamp is None else biases[part][expert]
                return reference.linear(values, weights[3 * expert + part], bias)

            gate, up = project(0, x), project(1, x)
            if clamp is None:
                hidden = gate * gate.sigmoid() * up
            else:
                gate, up = gate.clamp(max=clamp[1]), up.clamp(-clamp[1], clamp[1])
                hidden = gate * (clamp[0] * gate).sigmoid() * (up + 1)
            y += (scores.double() * (index == expert)).sum(-1, keepdim=True) * project(2, hidden)
        return y

    return module, expected


def random_call(tokens, dtype=torch.float32, top_k=3):
    # Expert 0 gets most tokens and expert 2 none; COUNT is an empty slot.
    odds = torch.tensor([20.0, 1, 0, 3, 1, 1, 2]).expand(tokens, -1)
    index = torch.multinomial(odds, top_k) if tokens else torch.zeros(0, top_k, dtype=torch.int64)
    return torch.randn(tokens, HIDDEN).to(dtype), index, torch.rand(tokens, top_k).to(dtype)


def assert_close(found, expected, dtype=torch.float32):
    # Roundings of the gated values and of the result, and "auto" in each of the two products.
    bound = (4 * reference.rounding(dtype) + 1e-5) * expected.abs().amax(-1, keepdim=True)
    assert found.shape == expected.shape and found.dtype == dtype
    assert ((found.double() - expected).abs() <= bound).all()


@pytest.mark.parametrize("clamp", [None, CLAMP])
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("format", reference.FORMATS)
def test_uneven_and_empty_experts(format, dtype, clamp):
    module, expected = random_experts([format], clamp=clamp, group_size=32)
    for tokens in (0, 1, 5, 150):
        call = random_call(tokens, dtype)
        assert_close(module(*call), expected(*call), dtype)


@pytest.mark.parametrize(
    "fields",
    [
        {"group_size": 16, "g_idx": True, "zeros": "int"},
        {"formats": ("int8", "int4", "nf4")},
        {"group_size": 32, "offsets": True},
    ],
)
def test_act_order_and_mixed_formats(fields):
    module, expected = random_experts(clamp=CLAMP, **fields)
    call = random_call(21)
    assert_close(module(*call), expected(*call))


def test_a_token_may_repeat_an_expert_or_have_none():
    module, expected = random_experts()
    x, _, scores = random_call(2)
    for index in ([[1, 1, 1], [COUNT] * 3], [[COUNT] * 3] * 2):
        index = torch.tensor(index)
        assert_close(module(x, index, scores), expected(x, index, scores))


def test_bits_depend_on_neither_threads_strides_nor_other_tokens(restore_threads):
    module, _ = random_experts(clamp=CLAMP, options={"batch_invariant": True})
    call = random_call(40, torch.bfloat16)
    expected = module(*call)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(module(*(t.T.contiguous().T for t in call)), expected)
    assert torch.equal(module(*(t[7:8] for t in call)), expected[7:8])
    call[0][7] = torch.nan
    found = module(*call)
    assert found[7].isnan().all() and torch.equal(found[8:], expected[8:])


@pytest.mark.slow
def test_a_long_prompt_is_taken_in_batches():
    module, expected = random_experts()
    call = random_call(150_000)
    assert_close(module(*call), expected(*call))


def test_state_dict_holds_plain_codes():
    (module, _), (other, expected) = random_experts(clamp=CLAMP), random_experts(clamp=CLAMP)
    state = other.state_dict()
    assert state["5.down_proj.codes"].shape == (HIDDEN, WIDTH // 2) and "packed" not in state
    module.load_state_dict(state)
    call = random_call(9)
    assert_close(module(*call), expected(*call))


def test_its_buffer_has_each_weights_bytes_from_the_start_of_a_cache_line():
    weights = [woqgemm.quantize(torch.randn(n, 48), "int4").pack() for n in (3, 40, 17)]
    for weight, (_, held) in zip(weights, WoqExperts(weights).weights(), strict=True):
        assert torch.equal(held.data, weight.data) and held.data.data_ptr() % 64 == 0


def test_it_traces_as_one_graph_for_any_number_of_tokens():
    module, _ = random_experts(clamp=CLAMP)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (4, 11):
        x, index, scores = random_call(tokens)
        found = compiled(x.requires_grad_(), index, scores)
        assert torch.equal(found, module(x, index, scores))
    with pytest.raises(NotImplementedError, match="no gradient"):
        found.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, i, s: (x, i + 7, s), "there are 6 experts"),
        (lambda x, i, s: (x, i - 7, s), "there are 6 experts"),
        (lambda x, i, s: (x, i.float(), s), "must be integers and floats"),
        (lambda x, i, s: (x, i, s[:, :2]), "both must be"),
        (lambda x, i, s: (x[:2], i, s), "both must be"),
        (lambda x, i, s: (x[:, :64], i, s), "x with 64 features"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        random_experts()[0](*change(*random_call(4)))


def test_extents_outside_the_buffer_are_refused():
    module, _ = random_experts()
    module.extents[:, 0] += module.packed.numel()
    with pytest.raises(ValueError, match="extents gives expert"):
        module(*random_call(4))
