"""compressed-tensors: we read what its own package writes, and transformers reads what we write."""

import json

import gguf_writer
import pytest
import reference
import small_configs
import tiny_models
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from tiny_models import edit_json, float_weight, logits, weights_of

import woqgemm
from woqgemm.cli.main import main
from woqgemm.hf import export

GROUPS = {"strategy": "group", "group_size": 32}
MXFP4 = {"num_bits": 4, "type": "float", "scale_dtype": torch.uint8, **GROUPS}


def save_with_the_tool(folder, groups):
    """Returns the model with the tool's own dequantization of what it saved."""
    model = tiny_models.build()
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            args = layer.quantization_scheme.weights
            grouped = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(grouped.amin(-1), grouped.amax(-1), args)
            layer.weight_scale.data.copy_(scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def assert_same_weights(model, float_model, count):
    found = weights_of(model)
    assert len(found) == count
    for name, values in found.items():
        assert torch.equal(values.float(), float_weight(float_model, name).float()), name


@pytest.mark.parametrize("layout", ["pack-quantized", "naive-quantized"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("scales", [GROUPS, {"strategy": "channel"}, {"strategy": "tensor"}])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_weights_are_the_tools_own(tmp_path, bits, scales, symmetric, layout):
    weights = {"num_bits": bits, "symmetric": symmetric, **scales}
    group = {"targets": ["Linear"], "weights": weights, "format": layout}
    expected = save_with_the_tool(tmp_path, {"all": group})
    model = woqgemm.from_pretrained(tmp_path)
    assert_same_weights(model, expected, 14)
    assert type(model.lm_head) is torch.nn.Linear


def test_each_layer_finds_its_own_config_group(tmp_path):
    groups = {
        "a": {"targets": ["re:.*[qk]_proj"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "b": {"targets": ["re:.*[vo]_proj"], "weights": {"num_bits": 4, **GROUPS}},
        "c": {"targets": ["re:.*mlp.*_proj"], "weights": MXFP4},
    }
    expected = save_with_the_tool(tmp_path, groups)
    model = woqgemm.from_pretrained(tmp_path)
    assert_same_weights(model, expected, 14)
    layer = model.model.layers[1]
    formats = layer.self_attn.q_proj.format, layer.self_attn.o_proj.format, layer.mlp.up_proj.format
    assert formats == ("int8", "int4", "mxfp4")


def test_quantized_activations_get_a_notice(tmp_path):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "strategy": "channel"},
        "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
    }
    expected = save_with_the_tool(tmp_path, {"all": group})
    with pytest.warns(UserWarning, match="quantizes activations too"):
        assert_same_weights(woqgemm.from_pretrained(tmp_path), expected, 14)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 3])
def test_low_bit_weights_are_the_tools_own(tmp_path, bits, symmetric):
    weights = {"num_bits": bits, "symmetric": symmetric, **GROUPS}
    group = {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}
    expected = save_with_the_tool(tmp_path, {"all": group})
    model = woqgemm.from_pretrained(tmp_path)
    assert_same_weights(model, expected, 14)
    assert model.model.layers[0].mlp.up_proj.format == f"int{bits}"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "transform_config"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("moe_sparsity_config", {"method": "novice"}, "moe_sparsity_config"),
        ("config_groups", {"a": {"weights": {"num_bits": 6}}}, "int6 weights"),
        (
            "config_groups",
            {"a": {"weights": MXFP4 | {"scale_dtype": None, "symmetric": False}}},
            "zero points",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, key, value, message):
    weights = {"num_bits": 8, "strategy": "channel"}
    save_with_the_tool(tmp_path, {"all": {"targets": ["Linear"], "weights": weights}})
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update({key: value}))
    with pytest.raises(ValueError, match=rf"_proj\.weight_scale: .*{message}"):
        woqgemm.from_pretrained(tmp_path)


def test_a_quantized_cache_alone_gets_a_notice(tmp_path):
    tiny_models.save(tmp_path)
    settings = {"quant_method": "compressed-tensors", "config_groups": {}}
    settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    edit_json(tmp_path / "config.json", lambda c: c.update(quantization_config=settings))
    with pytest.warns(UserWarning, match="quantizes activations too"):
        assert woqgemm.from_pretrained(tmp_path).lm_head.format == "int8"


def quantize_command(folder, *options):
    folders = [str(folder / "float"), str(folder / "out")]
    return main(["quantize", *folders, "--export", "compressed-tensors", *options])


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("llama", "--format int8", 15),
        ("llama", "--format int8 --asymmetric --group-size 16", 15),
        ("llama", "--format int4 --skip lm_head --skip layers.0", 7),
        ("llama", "--format int4 --asymmetric", 15),
        ("llama", "--format mxfp4", 15),
        ("gemma2", "--format int4", 14),  # its head is tied
        ("mixtral", "--format int4", 33),
        ("qwen3_moe", "--format int8", 39),
        ("gpt_oss", "--format int4", 9),
    ],
)
def test_transformers_opens_what_we_write(tmp_path, kind, options, count):
    original = tiny_models.save(tmp_path / "float", kind)
    assert quantize_command(tmp_path, *options.split()) == 0
    ours = woqgemm.from_pretrained(tmp_path / "out", precision="exact")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = logits(theirs)  # their first call dequantizes the weights
    # They round MXFP4 models, and experts with bf16 scales, to bf16.
    if "mxfp4" in options or kind == "mixtral":
        for name, values in weights_of(ours).items():
            assert torch.equal(values.bfloat16(), float_weight(theirs, name).bfloat16()), name
        assert reference.relative_error(logits(ours), expected.double()) < 0.02
    else:
        assert_same_weights(ours, theirs, count)
        torch.testing.assert_close(logits(ours), expected, atol=5e-5, rtol=1e-4)
    assert len(weights_of(ours)) == count
    for name, values in weights_of(ours).items():
        wanted = float_weight(original, name)
        assert (values - wanted).norm() < (0.01 if "int8" in options else 0.13) * wanted.norm()


def test_a_large_model_is_written_in_shards_with_its_tokenizer(tmp_path, monkeypatch):
    tiny_models.save(tmp_path / "float")
    tiny_models.save_tokenizer(tmp_path / "float")
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    assert quantize_command(tmp_path) == 0
    assert len(list((tmp_path / "out").glob("model-0000?-of-0000?.safetensors"))) > 2
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    direct = woqgemm.from_pretrained(tmp_path / "float", precision="exact")
    torch.testing.assert_close(logits(direct), logits(theirs), atol=5e-5, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("w5 w7") == [5, 7]


def test_another_class_opens_it_too(tmp_path):
    model = transformers.BertForPreTraining(tiny_models.build("bert").config).eval()
    model.save_pretrained(tmp_path / "float")
    edit_json(tmp_path / "float/config.json", lambda c: c.update(architectures=["BertForMaskedLM"]))
    assert quantize_command(tmp_path) == 0
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "out")
    assert torch.equal(theirs.pooler.dense.weight, model.bert.pooler.dense.weight)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"format": "int4", "group_size": 32, "symmetric": False, "skip": "layers.0"}),
        ("llama", {"symmetric": False}),
        ("gemma2", {}),
        ("qwen3_moe", {}),
        ("gpt_oss", {}),
        ("nomic_bert", {}),
    ],
)
def test_a_saved_model_is_exported_with_its_values(tmp_path, capsys, kind, options):
    model = woqgemm.quantize_model(tiny_models.build(kind), precision="exact", **options)
    model.save_pretrained(tmp_path / "float")
    assert quantize_command(tmp_path) == 0
    assert "rounded again" not in capsys.readouterr().err
    theirs = type(model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(theirs), logits(model), atol=5e-5, rtol=1e-4)
    assert_same_weights(model, theirs, len(weights_of(model)))


@pytest.mark.parametrize(("kind", "is_exact"), [("Q4_0", True), ("Q5_1", False)])
def test_a_gguf_is_exported(tmp_path, capsys, monkeypatch, kind, is_exact):
    (tmp_path / "float").mkdir()
    gguf_writer.write(tmp_path / "float" / "m.gguf", tiny_models.build(), kind)
    # The test's file has no vocabulary.
    monkeypatch.setattr("woqgemm.hf.folders._write_side_files", lambda *_: None)
    assert quantize_command(tmp_path) == 0
    assert ("weights are rounded again, to int8" not in capsys.readouterr().err) == is_exact
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = logits(woqgemm.from_pretrained(tmp_path / "float", precision="exact")).double()
    assert reference.relative_error(logits(theirs), expected) < (1e-5 if is_exact else 0.03)


@pytest.mark.parametrize(
    ("kind", "options", "notes"),
    [
        ("llama", "", []),
        ("gemma2", "--format int4", ["lm_head stays in float", "groups have 32 weights"]),
        ("gpt_oss", "--format mxfp4", ["2 modules of experts stay in float", "becomes bfloat16"]),
    ],
)
def test_an_export_says_what_it_changed(tmp_path, capsys, kind, options, notes):
    tiny_models.save(tmp_path / "float", kind)
    assert quantize_command(tmp_path, *options.split()) == 0
    said = [line for line in capsys.readouterr().err.splitlines() if "woqgemm: note" in line]
    assert all(note in line for note, line in zip(notes, said, strict=True))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("gpt2", "", "c_attn is a Conv1D"),
        ("llama", "--format nf4", "the format is nf4"),
        ("llama", "--format int4 --group-size 64", "do not divide a row of 96"),
        ("qwen3_moe", "--asymmetric", "no experts with zero points"),
        ("qwen3_moe", "--skip layers.0", "layers.0.mlp.experts would stay in float"),
        ("nomic_bert", "", "rearrange"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_cause(tmp_path, capsys, kind, options, cause):
    tiny_models.save(tmp_path / "float", kind)
    assert quantize_command(tmp_path, *options.split()) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_skipped_layer_is_ignored_under_the_models_name_and_the_files(tmp_path):
    small_configs.save_small_model("llava", tmp_path / "float")
    assert quantize_command(tmp_path, "--skip", "lm_head", "--skip", "linear_1") == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    names = {"lm_head", "language_model.lm_head", "model.multi_modal_projector.linear_1"}
    assert {*names, "multi_modal_projector.linear_1"} <= set(config["ignore"])
