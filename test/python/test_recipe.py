"""The `4bit` recipe. The `gguf` package decodes the blocks that its search writes."""

import gguf
import pytest
import torch
import transformers

import woqgemm
from woqgemm.quantization import input_mean_squares, quantize_4bit

LAYERS = {"q4_k": "mlp.gate_proj", "q5_k": "mlp.down_proj", "q6_k": "self_attn.v_proj"}


def decode(weight):
    kind = gguf.GGMLQuantizationType[weight.format.upper()]
    values = torch.from_numpy(gguf.dequantize(weight.codes.numpy(), kind))
    return values[:, : weight.in_features].double()


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def error(weight, name, **options):
    return decode(quantize_4bit(weight, name, **options)) - weight


def rounding_error(weight, bits):
    """Of a step and an offset in float64 that span each 32 values."""
    groups = weight.double().view(-1, 32)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return ((groups - low) / step).round() * step + low - groups


@pytest.mark.parametrize("format", LAYERS)
def test_the_search_beats_rounding(format):
    weight = normal(64, 512) / 50
    quantized = quantize_4bit(weight, LAYERS[format])
    assert quantized.format == format
    assert torch.equal(quantized.pack().dequantize(), decode(quantized).float())
    assert (decode(quantized) - weight).norm() < 0.95 * rounding_error(
        weight, int(format[1])
    ).norm()


@pytest.mark.parametrize("format", LAYERS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 33), (17, 576), (300, 1000), (0, 64), (4, 0)])
def test_every_shape_is_within_a_step(format, shape):
    weight = normal(*shape).bfloat16().T.contiguous().T
    quantized = quantize_4bit(weight, LAYERS[format])
    assert quantized.shape == shape
    if weight.numel():
        step = 2 * weight.abs().amax(1, keepdim=True) / 2 ** int(format[1])
        assert ((decode(quantized) - weight).abs() <= 1.5 * step).all()


@pytest.mark.parametrize("format", LAYERS)
def test_rows_of_any_size_and_sign_keep_their_values(format):
    row = normal(256)
    rows = (row * 1e-5, row * 1e6, row.abs() + 1, -row.abs() - 1, row * 0 + 3, row * 0 - 3)
    weight = torch.stack((row * 0, *rows))
    wrong = error(weight, LAYERS[format])
    assert not wrong[0].any()
    assert (wrong[1:].norm(dim=1) < 0.12 * weight[1:].norm(dim=1)).all()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_a_value_out_of_reach_is_located(value):
    weight = normal(600, 256)
    weight[555, 7] = value
    with pytest.raises(ValueError, match=r"weight\[555, 7\] is"):
        quantize_4bit(weight, "layer")


@pytest.mark.parametrize("format", LAYERS)
def test_calibration_moves_the_error_to_quiet_inputs(format):
    weight, squares = normal(64, 512), torch.ones(512)
    squares[::32], squares[1::32] = 1000.0, 0.0
    plain = error(weight, LAYERS[format])
    calibrated = error(weight, LAYERS[format], mean_squares=squares)
    assert (calibrated.square() * squares).sum() < 0.5 * (plain.square() * squares).sum()
    assert calibrated.norm() < 2 * plain.norm()


def test_a_head_keeps_its_nearly_constant_columns_without_calibration():
    weight = normal(600, 256)
    weight[:, 5] = 0.5 + weight[:, 5] / 200

    def errors(**options):
        found = quantize_4bit(weight, "mlp.down_proj", **options).dequantize()
        return (found - weight).square().mean(0).sqrt()

    head, plain = errors(is_head=True), errors()
    assert head[5] < plain[5] / 2 and head.mean() < 1.1 * plain.mean()


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_head_of_one_value_keeps_it(value):
    found = quantize_4bit(torch.full((4, 64), value), "lm_head", is_head=True).dequantize()
    torch.testing.assert_close(found, torch.full((4, 64), value), rtol=1e-3, atol=0)


def test_inputs_that_were_all_zero_weight_nothing():
    weight = normal(8, 256)
    assert torch.equal(error(weight, "a", mean_squares=torch.zeros(256)), error(weight, "a"))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("model.layers.3.self_attn.q_proj", "q4_k"),
        ("model.layers.3.self_attn.k_proj", "q5_k"),
        ("model.layers.3.self_attn.qkv_proj", "q5_k"),
        ("model.layers.3.mlp.up_proj", "q4_k"),
        ("model.layers.3.mlp.experts.2.up_proj", "q4_k"),
        ("transformer.h.0.attn.c_proj", "q4_k"),
        ("transformer.h.0.mlp.c_proj", "q5_k"),
        ("encoder.layer.1.attention.self.value", "q6_k"),
        ("encoder.layer.1.attention.output.dense", "q4_k"),
        ("encoder.layer.1.output.dense", "q5_k"),
    ],
)
def test_a_layers_name_picks_its_bits(name, format):
    assert quantize_4bit(normal(1, 32), name).format == format
    assert quantize_4bit(normal(1, 32), name, is_head=True).format == "q5_k"


def build(kind, **sizes):
    torch.manual_seed(0)
    sizes |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("quantized", [False, True])
def test_mean_squares_are_those_of_each_input(quantized):
    model = build("mixtral", num_key_value_heads=2, intermediate_size=64, num_local_experts=2)
    tokens = torch.arange(700) % 50
    block = model.model.layers[0]
    expected = block.input_layernorm(model.model.embed_tokens(tokens)).square().mean(0)
    if quantized:
        woqgemm.quantize_model(model)
    found = input_mean_squares(model.train(), tokens)
    torch.testing.assert_close(found["model.layers.0.self_attn.v_proj"], expected.detach())
    assert found["model.layers.0.mlp.experts.1.up_proj"].shape == found["lm_head"].shape == (32,)
    assert model.training and not model.lm_head._forward_pre_hooks


def test_a_text_longer_than_the_context_is_taken_in_windows():
    found = input_mean_squares(build("gpt2", n_positions=16), torch.arange(50))
    assert found["transformer.h.0.mlp.c_proj"].shape == (128,)


def test_a_text_of_no_tokens_is_refused():
    with pytest.raises(ValueError, match="no tokens"):
        input_mean_squares(build("gpt2"), torch.arange(0))
