"""Functions of tensors as programs, against the same functions in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import woqgemm
from woqgemm.program import epilogue, internals, native
from woqgemm.program.graph import needed_nodes
from woqgemm.program.lowering import Executable, Graph
from woqgemm.program.recorder import Recorder
from woqgemm.program.scope import Call, Scope

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@torch.no_grad()
def as_program(function, *inputs):
    """Returns the results, and the executable that computed them."""
    with Scope() as scope:
        with Recorder(scope.settle) as recorder:
            scope.recorder = recorder
            results = function(*inputs)
            scope.recorder = None
        assert recorder.abandoned is None
        with internals.without_function_modes():
            addresses = recorder.addresses()
            nodes = needed_nodes(recorder.nodes, addresses)
            sizes = tuple(item for item in recorder.sizes.items() if item[0] not in addresses)
            executable = Executable(Graph(tuple(nodes), sizes, frozenset()))
            scope.queue.append(Call(executable, [0, *map(addresses.get, executable.slots)], None))
    return results, executable


def rotated(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def in_place(x, y):
    z = x.clone()
    z[..., 1:].mul_(y[..., :-1])
    z += 1
    z[0] = y[-1]
    return z


# Each rounds its result once, and has no cancellation beyond that of its operands' sizes.
ONCE = {
    "add": lambda x, y: x + y,
    "add_scaled": lambda x, y: torch.add(x, y, alpha=0.5),
    "rsub": lambda x, y: 1 - x,
    "div": lambda x, y: x / y,
    "neg_abs": lambda x, y: -x.abs(),
    "square": lambda x, y: x**2,
    "cube": lambda x, y: x**3,
    "reciprocal": lambda x, y: x.reciprocal(),
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: x.abs().log(),
    "sqrt": lambda x, y: x.abs().sqrt(),
    "rsqrt": lambda x, y: x.abs().rsqrt(),
    "sigmoid": lambda x, y: x.sigmoid(),
    "tanh": lambda x, y: x.tanh(),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, y: F.softplus(x, beta=2, threshold=3),
    "relu": lambda x, y: x.relu(),
    "clamp": lambda x, y: x.clamp(-0.5, 1),
    "maximum": lambda x, y: torch.maximum(x, y),
    "where": lambda x, y: torch.where(x > y, x, y[0]),
    "masked_fill": lambda x, y: x.masked_fill(y <= 0.25, 2),
    "masked": lambda x, y: x * (y[..., :1] >= 0),
    "addcmul": lambda x, y: torch.addcmul(x, x, y),
    "rotated": lambda x, y: rotated(x),
    "stack": lambda x, y: torch.stack((x, y), -1),
    "pad": lambda x, y: F.pad(x, (2, 1, 0, 3), value=1.5),
    "roll": lambda x, y: x.roll(-1, -1),
    "transposed": lambda x, y: x.mT.contiguous(),
    "zeros": lambda x, y: torch.zeros_like(x) + y.new_full((1,), 3),
    "sum": lambda x, y: x.abs().sum(-1),
    "sum_down": lambda x, y: x.abs().sum(-2, keepdim=True),
    "mean": lambda x, y: x.abs().mean(0),
    "amax": lambda x, y: x.amax(-1),
    "norm": lambda x, y: torch.linalg.vector_norm(x, dim=-1),
    "softmax": lambda x, y: x.softmax(-1),
    "softmax_down": lambda x, y: x.softmax(1),
    "topk": lambda x, y: x.topk(1).values,
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[-1:], y[0, 0], y[0, -1]),
    "linear": lambda x, y: F.linear(x[0, :2].abs(), y[0].abs(), y[0, :, 0].abs()),
    "bmm": lambda x, y: x[:, :1].mT.abs() @ y[:, :1, :9].abs(),
    "conv": lambda x, y: F.conv1d(x.abs(), y[0, :, None, :3].abs(), padding=2, groups=x.shape[1]),
}
SHAPES = [(1, 1, 1), (2, 3, 7), (1, 1, 4096), (3, 32, 48), (2, 70, 130), (1, 2, 2100)]


@pytest.mark.parametrize("name", ONCE)
def test_each_operator_is_rounded_once(name):
    for shape, dtype in zip(SHAPES * 2, [torch.float32] * 6 + DTYPES[1:] * 3, strict=True):
        x = (torch.randn(shape) * 2).to(dtype)
        y = torch.randn(shape[::-1]).permute(2, 1, 0).to(dtype)  # with other strides
        actual, executable = as_program(ONCE[name], x, y)
        expected = ONCE[name](x.double(), y.double())
        assert not executable.left_to_torch and actual.shape == expected.shape
        info = torch.finfo(dtype)
        cancels = (
            1e-6 * (1 + x.abs().max()) ** 2 * name.startswith(("gelu", "addcmul", "layer_norm"))
        )
        allowed = (info.eps / 2 + 4e-6) * expected.abs() + info.tiny + cancels
        same = actual == expected.to(dtype)  # where fp16 overflows
        assert (same | ((actual - expected).abs() <= allowed)).all(), (shape, dtype)


@pytest.mark.parametrize("name", [name for name in ONCE if name not in ("layer_norm", "conv")])
def test_infinities_and_nans_come_out_as_in_float64(name):
    x = torch.tensor([0, -0.0, 1e-12, 15, -15, 80, -80, torch.inf, -torch.inf, torch.nan])
    x = x.view(-1, 1, 1).repeat(1, 2, 2)
    actual, _ = as_program(ONCE[name], x, x.flip(0))
    expected = ONCE[name](x.double(), x.double().flip(0)).float()
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("experts", [8, 32, 128, 512])
@pytest.mark.parametrize("ordered", [True, False])
def test_a_routers_ties_fall_as_in_torch(experts, ordered):
    scores = torch.randint(0, 6, (40, experts)).bfloat16()
    actual, _ = as_program(lambda x: x.topk(4, sorted=ordered), scores)
    assert actual.indices.equal(scores.topk(4, sorted=ordered).indices)


def test_counters_and_copies_keep_every_bit():
    def count(total, other):
        total.add_(1)
        return total + other, other.mT.clone(memory_format=torch.contiguous_format)

    total, other = torch.tensor(2**60), torch.arange(6).view(2, 3) + 2**55
    (both, copied), executable = as_program(count, total, other)
    assert not executable.left_to_torch and total == 2**60 + 1
    assert both.equal(other + 2**60 + 1) and copied.equal(other.mT)


def test_an_operator_that_the_executor_lacks_is_one_call_between_programs():
    def function(x):
        return (x * 2).cumsum(-1).relu() + 1

    x = torch.randn(3, 40)
    actual, executable = as_program(function, x)
    assert [type(segment) is native.Program for segment in executable.segments] == [1, 0, 1]
    assert actual.equal(function(x))


MATRICES = [(4, 4, 1, 16), (6, 7, 33, 80), (16, 64, 128, 128), (5, 130, 9, 48)]  # count, M, K, N


@pytest.mark.parametrize("transposed", [False, True])
def test_a_batch_of_small_matrices_is_multiplied_in_a_loop(transposed):
    for count, m, k, n in MATRICES:
        a, b = torch.randn(count, m, k), torch.randn(count, k, n)
        if transposed:
            a, b = a.mT.contiguous().mT, b.mT.contiguous().mT
        actual, executable = as_program(lambda a, b: (2 * a) @ b + 1, a, b)
        assert "matrix_product" in executable.segments[0].text and len(executable.segments) == 1
        size = 2 * a.double().abs() @ b.double().abs() + 1
        assert ((actual - (2 * a.double() @ b.double() + 1)).abs() <= 1e-6 * size).all()


@pytest.mark.parametrize("shared", [False, True])
def test_a_triangular_solve_reads_only_below_the_diagonal(shared):
    def solve(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    for count, m, _, n in MATRICES:
        below = torch.randn(1 if shared else count, m, m).tril(-1) / m
        a, b = below + torch.full((m, m), torch.nan).triu(), torch.randn(2, count, n, m).mT
        actual, executable = as_program(solve, a, b)
        expected = torch.linalg.inv(below.double() + torch.eye(m)) @ b.double()
        assert not executable.left_to_torch
        assert ((actual - expected).abs() <= 1e-6 * (1 + expected.abs())).all()


# What follows one or two linears, and whether it can run in their step.
EPILOGUES = {
    "gate": (lambda g, u, x: F.silu(g(x)) * u(x), True),
    "chain": (lambda g, u, x: 0.5 * (y := g(x)) * (1 + (0.8 * (y + 0.04 * y**3)).tanh()), True),
    "widened": (lambda g, u, x: g(x).float().relu().square(), True),
    "then_a_sum": (lambda g, u, x: (g(x).relu() * u(x)).abs().amax(-1), True),
    "read_again": (lambda g, u, x: (y := g(x)).relu() * y.amax(-1, keepdim=True), False),
    "in_place": (lambda g, u, x: (y := g(x)).add_(y.relu()), False),
    "shifted": (lambda g, u, x: g(x)[..., 1:] * u(x)[..., :-1], False),
    "onto_x": (lambda g, u, x: x[..., :8].copy_(g(x)[..., :8].relu()), False),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("formats", [("int8", "int8"), ("int4", "q8_0")], ids="-".join)
def test_an_epilogue_has_the_bits_of_separate_steps(name, dtype, formats, monkeypatch):
    function, fuses = EPILOGUES[name]
    for n in (40, 1300):
        layers = [
            woqgemm.quantize_model(torch.nn.Sequential(torch.nn.Linear(128, n, dtype=dtype)), f)
            for f in formats
        ]
        x = torch.randn(2, 35, 128).to(dtype)
        actual, executable = as_program(function, *layers, x.clone())
        assert ("local" in executable.segments[0].text.splitlines()[0]) == fuses
        with monkeypatch.context() as patch:
            patch.setattr(epilogue, "fuse", lambda items, _: items)
            separate, _ = as_program(function, *layers, x.clone())
        assert actual.equal(separate)
        weights = [(one[0].weight.double(), one[0].bias.double()) for one in layers]
        exact = function(*[lambda x, w=w: F.linear(x, *w) for w in weights], x.double())
        assert ((actual - exact).abs() <= 0.03 * (1 + exact.abs())).all()


COLUMNS = {
    "last": (lambda y: y[..., -1] * 2, True),
    "first": (lambda y: y[..., 0] + y.new_ones(()), True),
    "of some rows": (lambda y: y[1:, 5::3, 1] * 2, True),
    "summed": (lambda y: y[..., 2].sum(0), True),
    "two": (lambda y: y[..., 1:] * 2, False),
    "two readers": (lambda y: y[..., 0] * 2 + y[..., 2], False),
    "a diagonal": (lambda y: y.flatten()[::4] * 2, False),
}


@pytest.mark.parametrize("channels", [8, 4096])
@pytest.mark.parametrize("name", COLUMNS)
def test_only_the_column_that_is_read_is_computed(name, channels):
    take, is_narrowed = COLUMNS[name]

    def function(x, weight):
        return take(F.conv1d(x, weight, groups=channels))

    x = torch.randint(-3, 4, (2, channels, 7)).float()
    weight = torch.randint(-3, 4, (channels, 1, 5)).float()
    actual, executable = as_program(function, x, weight)
    assert actual.double().equal(function(x.double(), weight.double()))
    words = next(line for line in executable.segments[0].text.split("\n") if "sum" in line).split()
    rank = words.index("float32") + 1
    sizes = words[rank + 1 :][: int(words[rank])]
    assert math.prod(map(int, sizes)) == 2 * channels * 5 * (1 if is_narrowed else 3)


def random_function(seed):
    """Whole numbers stay exact in any order of summing, so that every bit can be compared."""
    steps = [
        lambda x, y: x + y,
        lambda x, y: (x * y).clamp(-9, 9),
        lambda x, y: x.clone(),
        lambda x, y: x.bfloat16().float() if x.dtype == torch.float32 else x.bfloat16().double(),
        lambda x, y: rotated(x),
        lambda x, y: x.mT.contiguous().mT,
        lambda x, y: x.flatten().roll(3, 0).view(x.shape),
        lambda x, y: x.transpose(0, 1).reshape(x.shape),
        lambda x, y: (x - y.sum(-1, keepdim=True)).clamp(-9, 9),
        lambda x, y: (x * (x * y).sum(1, keepdim=True).clamp(-2, 2)).clamp(-9, 9),
        lambda x, y: x - y.amax(0),
        lambda x, y: x.clamp(-9, 9).cumsum(1).clamp(-9, 9),
        lambda x, y: torch.cat((x[:, 1:], y[:, :1]), 1),
        lambda x, y: (x.clamp(-3, 3) @ y.clamp(-1, 1).mT @ y.clamp(-1, 1)).clamp(-9, 9),
        lambda x, y: x + y[:, :1, :1] * 2,
        lambda x, y: x - (y + x).clamp(-9, 9)[..., -2:-1],
        lambda x, y: x.clamp_(-4, 4),
        lambda x, y: x.copy_(y.clamp(-5, 5) + 1),
        lambda x, y: x.copy_(y.clone()),
        lambda x, y: x[:, :1].add_(1).expand(x.shape).clone(),
        lambda x, y: in_place(x.clamp(-3, 3), y.clamp(-3, 3)),
    ]

    def function(*values):
        draw, values = random.Random(seed), list(values)
        for _ in range(draw.randint(2, 14)):
            values.append(
                draw.choice(steps)(*[draw.choice(values[-4:] + values[:1]) for _ in "xy"])
            )
        return values[-1], draw.choice(values)

    return function


@pytest.mark.parametrize(
    "first", [0, *[pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3)]]
)
def test_random_functions_give_the_same_bits_on_any_number_of_threads(first, restore_threads):
    shapes = [(2, 3, 4), (16, 16, 16), (1, 40, 128), (4, 64, 64), (32, 8, 96), (3, 5, 700)]
    for seed in range(first * 1000, first * 1000 + (1000 if first else 120)):
        function = random_function(seed)
        inputs = [torch.randint(-3, 4, shapes[seed % len(shapes)]).float() for _ in "xy"]
        doubles = [tensor.double() for tensor in inputs]
        expected = function(*doubles)
        torch.set_num_threads(1 + seed // len(shapes) % 2)
        actual, _ = as_program(function, *inputs)
        for ours, theirs in zip((*actual, *inputs), (*expected, *doubles), strict=True):
            assert ours.double().equal(theirs), seed
