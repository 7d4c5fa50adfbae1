"""FP8 and NVFP4 checkpoints, against compressed-tensors' and transformers' own dequantization."""

import pytest
import safetensors.torch
import small_configs
import tiny_models
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from tiny_models import edit_json, float_weight, logits
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import woqgemm

E4M3 = torch.float8_e4m3fn
FP8 = {"num_bits": 8, "type": "float"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
ACTIVATIONS = pytest.mark.filterwarnings("ignore:this checkpoint quantizes activations")


def save_with_the_tool(folder, weights, **group):
    """Scales are random, so that one in the wrong place shows."""
    model = tiny_models.build()
    groups = {"all": {"targets": ["Linear"], "weights": weights, **group}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data.fill_(512)
            layer.weight_scale.data.copy_(torch.randint(16, 64, layer.weight_scale.shape).to(E4M3))
        elif hasattr(layer, "weight_scale"):
            layer.weight_scale.data.copy_(2.0 ** -torch.randint(5, 10, layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def assert_same_weights(model, expected, format, count=14):
    layers = {n: m for n, m in model.named_modules() if isinstance(m, woqgemm.WoqLinear)}
    assert [layer.format for layer in layers.values()] == [format] * count
    for name, layer in layers.items():
        assert torch.equal(layer.packed_weight.dequantize(), float_weight(expected, name).float())


@pytest.mark.parametrize(
    "scales",
    [
        {"strategy": "tensor"},
        {"strategy": "channel"},
        {"strategy": "group", "group_size": 16},
        {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},  # MXFP8
        {"strategy": "block", "block_structure": [16, 32]},
        {"strategy": "block", "block_structure": [64, 64]},  # the last blocks are short
    ],
)
def test_compressed_fp8_is_the_tools_own(tmp_path, scales):
    expected = save_with_the_tool(tmp_path, FP8 | scales)
    assert_same_weights(woqgemm.from_pretrained(tmp_path), expected, "fp8")


@ACTIVATIONS
@pytest.mark.parametrize("group", [{}, {"input_activations": NVFP4 | {"dynamic": "local"}}])
def test_compressed_nvfp4_is_the_tools_own(tmp_path, group):
    expected = save_with_the_tool(tmp_path, NVFP4 | {"scale_dtype": E4M3}, **group)
    assert_same_weights(woqgemm.from_pretrained(tmp_path), expected, "nvfp4")


def save_fp8(folder, block, settings, *, kind="llama", suffix="_scale_inv", store=lambda s: s):
    """Returns the model with the products of its codes and scales."""
    model = tiny_models.save(folder, kind)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        n, k = tensors[name].shape
        rows, columns = block[0] or n, block[1] or k
        scales = 2.0 ** -torch.randint(5, 10, (-(-n // rows), -(-k // columns)))
        each = scales[torch.arange(n) // rows][:, torch.arange(k) // columns]
        codes = (tensors[name] / each).to(E4M3)
        values = float_weight(model, name.removesuffix(".weight")).copy_(codes.float() * each)
        if n % rows == k % columns == 0:
            assert torch.equal(values, Fp8Dequantize(None)._dequantize_one(codes, scales).float())
        tensors |= {name: codes, name + suffix: store(scales).contiguous()}
        tensors[name.replace(".weight", ".input_scale")] = torch.ones(())
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    stated = {"quant_method": "fp8"} | settings
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=stated))
    return model


def exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


@ACTIVATIONS
@pytest.mark.parametrize(
    ("block", "settings", "options"),
    [
        ((16, 32), {"weight_block_size": [16, 32]}, {}),
        ((16, 32), {"weight_block_size": [16, 32]}, {"kind": "qwen3_moe"}),
        ((64, 64), {"weight_block_size": [64, 64]}, {"store": torch.Tensor.bfloat16}),
        ((128, 128), {}, {}),
        ((1, 32), {"quant_method": "mxfp8"}, {"store": exponents}),
        (
            (16, 32),
            {"weight_block_size": [16, 32]},
            {"store": lambda s: s.to(torch.float8_e8m0fnu)},
        ),
        ((0, 0), {"weight_block_size": None}, {"store": torch.squeeze}),
        ((0, 0), {}, {"suffix": "_scale", "store": torch.flatten}),
        ((1, 0), {"quant_method": "fbgemm_fp8"}, {"suffix": "_scale"}),
        ((1, 0), {"weight_scale_semantics": "inverse"}, {"store": lambda s: 1 / s.flatten()}),
    ],
)
def test_fp8_computes_as_its_products(tmp_path, block, settings, options):
    expected = save_fp8(tmp_path, block, settings, **options)
    model = woqgemm.from_pretrained(tmp_path, precision="exact")
    assert_same_weights(model, expected, "fp8", 8 if "kind" in options else 14)
    torch.testing.assert_close(logits(model), logits(expected), atol=5e-5, rtol=1e-4)


def test_fp8_says_that_activations_stay_in_float(tmp_path):
    save_fp8(tmp_path, (128, 128), {"activation_scheme": "dynamic"})
    with pytest.warns(UserWarning, match="quantizes activations too"):
        woqgemm.from_pretrained(tmp_path)


@ACTIVATIONS
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_block_size": [32, 32]}, r"weight_scale_inv has shape \[4, 3\]"),
        ({"weight_block_size": [16, 0]}, "weight_block_size in quantization_config"),
        ({"weight_block_size": [16, 32], "expert_dtype": "fp4"}, "expert_dtype"),
    ],
)
def test_fp8_that_disagrees_with_its_config_is_refused(tmp_path, settings, message):
    save_fp8(tmp_path, (16, 32), settings)
    with pytest.raises(ValueError, match=message):
        woqgemm.from_pretrained(tmp_path)


def save_stacked_fp8(folder, kind, block):
    """Returns the float model that transformers makes of the products of codes and scales."""
    if kind == "qwen3_vl_moe":
        model, _ = small_configs.save_small_model(kind, folder)
    else:
        model = tiny_models.build(kind)
    model.save_pretrained(folder, save_original_format=False)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    quantized = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        if kind == "qwen3_vl_moe":  # as its published files have them
            tensors[name] = tensors[name].mT.contiguous()
        count, n, k = tensors[name].shape
        rows, columns = block or (n // 2 if name.endswith("up_proj") else n, k)
        scales = 2.0 ** -torch.randint(5, 10, (count, -(-n // rows), -(-k // columns)))
        each = scales[:, torch.arange(n) // rows][..., torch.arange(k) // columns]
        quantized |= {name: (tensors[name] / each).to(E4M3), f"{name}_scale_inv": scales}
        tensors[name] = quantized[name].float() * each
        if n % rows == k % columns == 0:
            theirs = Fp8Dequantize(None)._dequantize_one(quantized[name], scales)
            assert torch.equal(tensors[name], theirs.float())
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    expected = type(model).from_pretrained(folder)
    safetensors.torch.save_file(tensors | quantized, folder / "model.safetensors")
    stated = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=stated))
    return expected


@ACTIVATIONS
@pytest.mark.parametrize(
    ("kind", "block"),
    [
        ("qwen3_moe", [16, 32]),
        ("qwen3_moe", [48, 48]),  # a block has rows of both gate and up, and the last is short
        ("mixtral", None),
        ("gpt_oss", [16, 32]),
        ("qwen3_vl_moe", [16, 16]),
    ],
)
def test_stacked_fp8_experts_keep_their_codes(tmp_path, kind, block):
    expected = save_stacked_fp8(tmp_path, kind, block)
    model = woqgemm.from_pretrained(tmp_path, precision="exact")
    blocks = [module for module in model.modules() if hasattr(module, "extents")]
    assert {weight.format for module in blocks for _, weight in module.weights()} == {"fp8"}
    torch.testing.assert_close(logits(model), logits(expected), atol=5e-5, rtol=1e-4)
    found = model.dequantize().state_dict()
    torch.testing.assert_close(found, expected.state_dict(), atol=0, rtol=0)


@ACTIVATIONS
def test_stacked_fp8_experts_with_a_gate_that_the_kernels_lack_load_in_float(tmp_path):
    expected = save_stacked_fp8(tmp_path, "qwen3_moe", [16, 32])
    model = woqgemm.from_pretrained(tmp_path, skip="*", hidden_act="relu")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


@ACTIVATIONS
def test_stacked_fp8_that_disagrees_with_its_config_is_refused(tmp_path):
    save_stacked_fp8(tmp_path, "qwen3_moe", [16, 16])
    change = {"weight_block_size": [32, 32]}
    edit_json(tmp_path / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(ValueError, match="_proj_scale_inv has shape .* fits no tile size"):
        woqgemm.from_pretrained(tmp_path)
