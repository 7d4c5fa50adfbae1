"""The backend with Inductor's options, gradients, a warm cache, and a torch that does not fit."""

import copy
import gc
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    INDUCTOR_DEFAULTS,
    GatedMlp,
    HandWritten,
    assert_within_rounding,
    compiled,
    start_afresh,
    statuses,
)
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.cpp_builder import CppBuilder
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint
from torchao.quantization import Int8WeightOnlyConfig, PerGroup, quantize_

import woqgemm
from woqgemm.bench import decoder_layer, llama_layer
from woqgemm.inductor import autotune, compiler, freezing, lowering

K = 64


@pytest.fixture(autouse=True)
def _fresh():
    start_afresh()


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def rows(m):
    return torch.randn(m, K).bfloat16()


def assert_right(model, x, y):
    assert_within_rounding(y, copy.deepcopy(model).double()(x.double()).detach(), roundings=4)


def packed_mlp():
    """A model of WoqLinear layers, and its weights in float64."""
    model = woqgemm.quantize_model(GatedMlp(nn.Linear).bfloat16(), "int8", precision="auto")
    dense = GatedMlp(nn.Linear).double()
    for name, layer in model.named_children():
        getattr(dense, name).weight.data = layer.packed_weight.dequantize().double()
    dense.down.bias.data = model.down.bias.detach().double()
    return model, dense


def test_freezing_packs_one_copy_for_prefill_and_decode(no_grad):
    model = GatedMlp()
    gc.collect()
    others = {id(tensor): tensor for tensor in freezing._packed.values()}
    with config.patch(freezing=True):
        run = compiled(model)
        PyCodeCache.cache_clear()
        for x in (rows(5), rows(1)):
            assert_right(model, x, run(x))
    prefill, decode = (
        {
            t.data_ptr()
            for t in vars(module).values()
            if torch.is_tensor(t) and t.dtype is torch.uint8
        }
        for module in PyCodeCache.modules
    )
    assert prefill == decode
    assert len(prefill) == 3
    assert len([t for t in freezing._packed.values() if id(t) not in others]) <= 3
    assert all(entry.reason.startswith("packed") for entry in woqgemm.report())

    # The first graphs still hold their copy, which a new compilation must not take for its own.
    model.down.codes.data[-1, -1] ^= 127
    torch._dynamo.reset()
    with config.patch(freezing=True):
        assert_right(model, x, compiled(model)(x))


@pytest.mark.slow
def test_frozen_weights_that_happen_to_be_equal_do_not_spoil_the_cached_graph(no_grad):
    twins, model, x = GatedMlp(hidden=32), GatedMlp(hidden=32), rows(5)
    twins.up.load_state_dict(twins.gate.state_dict())
    for each in (twins, model):
        torch._dynamo.reset()
        with config.patch(freezing=True):
            assert_right(each, x, compiled(each)(x))


@pytest.mark.slow
def test_checkpointed_training_with_freezing_switched_on():
    model, x = GatedMlp().float(), torch.randn(5, K, requires_grad=True)
    with config.patch(freezing=True):
        y = compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x)
        y.sum().backward()
    wide = x.detach().double().requires_grad_()
    copy.deepcopy(model).double()(wide).sum().backward()
    assert_within_rounding(x.grad, wide.grad, roundings=6)


def test_the_freezing_option_which_does_not_freeze_does_not_pack(no_grad):
    model, x = GatedMlp(), rows(5)
    run = compiled(model, options={"freezing": True})
    _, [code] = run_and_get_code(run, x)
    assert "pack_constant" not in code
    model.down.codes.neg_()
    assert_right(model, x, run(x))


@pytest.mark.parametrize("frozen", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_grouped_torchao_weights(frozen):
    model = GatedMlp(nn.Linear, hidden=96).bfloat16()
    quantize_(model, Int8WeightOnlyConfig(granularity=PerGroup(32)))
    x = torch.randn(2, 3, K).bfloat16()
    with config.patch(freezing=frozen), torch.no_grad():
        assert_within_rounding(compiled(model)(x), model(x))
    assert statuses() == {"gate": "fused", "up": "fused", "down": "fused"}


def test_a_warm_start_compiles_nothing_and_still_reports(no_grad, monkeypatch):
    model, x = nn.Sequential(GatedMlp(), nn.Linear(K, 8).bfloat16()), rows(5)
    first = compiled(model)(x)
    report = woqgemm.report()
    assert statuses() == {"0.gate": "fused", "0.up": "fused", "0.down": "fused", "1": "declined"}

    start_afresh()
    PyCodeCache.cache_clear()
    assert woqgemm.report() == ()
    monkeypatch.setattr(CppBuilder, "build", lambda _: pytest.fail("the compiler ran"))
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    assert torch.equal(compiled(model)(x), first)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    assert woqgemm.report() == report


def test_inference_mode_and_autocast():
    model, x = GatedMlp(), torch.randn(5, K)
    layer = woqgemm.quantize_model(nn.Sequential(nn.Linear(K, 48)), "int8")

    def both(x):
        return F.linear(x, model.up.codes * model.up.scales.float()[:, None]), layer(x)

    with torch.inference_mode(), torch.autocast("cpu"):
        ours, eager = compiled(both)(x), both(x)
    assert [y.dtype for y in ours] == [torch.bfloat16] * 2
    assert_within_rounding(ours[0], copy.deepcopy(model.up).double()(x.bfloat16().double()))
    assert torch.equal(ours[1], eager[1])
    assert list(statuses().values()) == ["taken"] * 2


@pytest.mark.parametrize("kind", ["ours", pytest.param("hand_written", marks=pytest.mark.slow)])
def test_gradients_reach_x_the_bias_and_an_adapter(kind):
    model, dense = packed_mlp() if kind == "ours" else (model := GatedMlp(), copy.deepcopy(model))
    down, up = torch.randn(K, 4) / 8, torch.randn(4, K) / 2

    def gradients(step, model, dtype):
        leaves = [t.to(dtype).requires_grad_() for t in (x.clone(), down.clone(), up.clone())]
        step(model, *leaves).backward(direction.to(dtype))
        return [*(leaf.grad for leaf in leaves), model.down.bias.grad]

    def lora(model, x, down, up):
        return model(x + x @ down @ up)

    x, direction = rows(5), rows(5)
    actual = gradients(compiled(lora), model.float(), torch.float32)
    for gradient, expected in zip(
        actual, gradients(lora, dense.double(), torch.float64), strict=True
    ):
        assert_within_rounding(gradient, expected, roundings=6)
    assert [entry.status for entry in woqgemm.report()] == ["declined"] * 2 + ["fused"] * 3


@pytest.mark.slow
def test_cpp_wrapper(no_grad):
    model = GatedMlp()
    run = compiled(model, dynamic=True, options={"cpp_wrapper": True})
    for x in (rows(5), rows(70)):
        assert_right(model, x, run(x))
    assert list(statuses().values()) == ["fused"] * 3


class CountCalls(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        CountCalls.calls += 1

    def uuid(self):
        return None  # nothing is cached


def test_enable_and_the_backend_keep_the_user_s_passes(no_grad):
    model, x = GatedMlp(), rows(5)
    CountCalls.calls = 0
    with config.patch({**INDUCTOR_DEFAULTS, "joint_custom_pre_pass": CountCalls()}):
        woqgemm.enable()
        woqgemm.enable()
        assert len(config.joint_custom_pre_pass) == 2
        assert_right(model, x, torch.compile(model)(x))
    assert (CountCalls.calls, len(woqgemm.report())) == (1, 3)
    start_afresh()
    compiled(model, options={"joint_custom_pre_pass": CountCalls()})(x)
    assert (CountCalls.calls, len(woqgemm.report())) == (2, 3)


@pytest.mark.parametrize("name", ["''' #error \"\"\"\\", "*/\n#error //\\"])
def test_a_module_s_name_stays_text(no_grad, name):
    model, x = nn.Sequential(), rows(5)
    model.add_module(name, GatedMlp())
    y, [code] = run_and_get_code(compiled(model, options={"fx_graph_cache": False}), x)
    assert_right(model, x, y)
    assert "#error" not in "".join(part.partition("''')")[0] for part in code.split("r'''")[1:])
    assert "#error" in woqgemm.report()[0].name
    assert len(str(woqgemm.report()).splitlines()) == 4


def _fail_to_import(monkeypatch):
    monkeypatch.delattr(woqgemm.inductor, "lowering")
    monkeypatch.setitem(sys.modules, "woqgemm.inductor.lowering", None)


def _fail_in_code_generation(monkeypatch):
    monkeypatch.setattr(lowering, "CppTemplateKernel", lambda: None)


@pytest.mark.parametrize("unfit", [_fail_to_import, _fail_in_code_generation])
def test_on_a_torch_that_does_not_fit_the_prebuilt_operator_runs(no_grad, monkeypatch, unfit):
    monkeypatch.setattr(compiler, "_lowering", compiler._Lowering())
    unfit(monkeypatch)
    layer = HandWritten(K, 21, bias=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (rows(5), rows(1)):
            y, codes = run_and_get_code(compiled(layer, options={"fx_graph_cache": False}), x)
            assert "torch.ops.woqgemm.linear.default(" in codes[-1]
            assert_right(layer, x, y)
    assert len([w for w in caught if "woqgemm cannot generate" in str(w.message)]) == 1
    assert {entry.reason for entry in woqgemm.report()} == {"by the prebuilt operator"}


def test_max_autotune_times_once_and_remembers(no_grad, monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "cache_dir", lambda: str(tmp_path))
    monkeypatch.setattr(autotune, "last_cache_bytes", lambda: 1 << 12)
    layer, x = HandWritten(K, 48), torch.randn(5, K)
    with config.patch(fx_graph_cache=False):
        assert_right(layer, x, compiled(layer, mode="max-autotune")(x))
        [entry] = woqgemm.report()
        assert all(f"{name} " in entry.reason for name in ("woqgemm", "ATen", "oneDNN"))

        start_afresh()
        monkeypatch.setattr(autotune, "_measure", lambda _: pytest.fail("it was timed again"))
        compiled(layer, mode="max-autotune")(x)
        assert woqgemm.report() == (entry,)


@pytest.mark.parametrize(
    ("fastest", "status", "call"),
    [
        ("2", "taken", "/*candidate=*/2"),
        ("ATen", "declined", "_weight_int8pack_mm"),
        ("oneDNN", "declined", "_linear_pointwise"),
    ],
)
def test_max_autotune_keeps_the_fastest(no_grad, monkeypatch, fastest, status, call):
    seconds = dict.fromkeys(["2", "ATen", "oneDNN"], 2.0) | {fastest: 1.0}
    monkeypatch.setattr(autotune, "_remembered_timings", lambda _: seconds)
    layer, x = HandWritten(K, 48, bias=True), torch.randn(5, K)
    with config.patch(fx_graph_cache=False):
        y, [code] = run_and_get_code(compiled(layer, mode="max-autotune"), x)
    assert call in code
    assert list(statuses().values()) == [status]
    assert_right(layer, x, y)


@pytest.mark.slow
def test_the_decoder_layer_benchmark_checks_every_contender(tmp_path, capsys):
    sizes = llama_layer.Sizes(width=64, hidden=128, heads=4, kv_heads=2)
    assert decoder_layer.run(tmp_path, sizes, [1], seconds=0, min_rounds=2) == 0
    lines = capsys.readouterr().out.splitlines()
    compiling, running = (line.split() for line in lines if "woqgemm, frozen" in line)
    assert compiling[-2:] == ["4", "0"]  # a kernel for each job, and none built on the warm start
    assert 0 < float(running[-1]) < 1e-2
