"""Checkpoints that GPTQModel, AutoAWQ and auto-round wrote, against those tools' own values."""

import json

import numpy as np
import pytest
import reference
import safetensors.torch
import tiny_models
import torch
import transformers
from tiny_models import FIXTURES, copy_fixture, edit_json, weights_of

import woqgemm
from woqgemm.checkpoints import gptq
from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.settings import Settings

NAMES = ["gptq_v1_act_order", "gptq_v2", "gptq_v1_8bit", "gptq_v1_2bit", "gptq_v1_3bit", "awq"]
NAMES += ["auto_round_v1", "auto_round_v2", "auto_round_awq"]


def assert_has_the_tools_weights(model, name):
    expected, found = np.load(FIXTURES / name / "expected.npz"), weights_of(model)
    assert sorted(found) == sorted(expected) and len(found) == 7
    for layer, values in found.items():
        # The tools round the exact product once, to fp16.
        assert torch.equal(values.half(), torch.from_numpy(expected[layer])), layer


@pytest.mark.parametrize("name", NAMES)
def test_every_weight_is_the_tools_own(name):
    model = woqgemm.from_pretrained(FIXTURES / name, dtype=torch.float32, precision="exact")
    assert_has_the_tools_weights(model, name)

    stored = safetensors.torch.load_file(FIXTURES / name / "model.safetensors")
    float_model = transformers.LlamaForCausalLM(model.config).eval()
    float_model.load_state_dict(stored, strict=False)
    tiny_models.assert_computes_as(model, float_model)


def test_the_fixtures_hold_the_hard_cases():
    layer = woqgemm.from_pretrained(FIXTURES / NAMES[0]).model.layers[0].self_attn.v_proj
    weight = layer.packed_weight.unpack()
    assert (weight.zeros == 0).any()
    assert (weight.g_idx.flatten().diff() < 0).any()


def read_layer(layout, stored_zero, code, scales, g_idx):
    def filled(nibble, *shape):
        return torch.full((*shape, 4), nibble * 17, dtype=torch.uint8).view(torch.int32)[..., 0]

    tensors = {
        "l.qweight": filled(code, len(g_idx) // 8, 8),
        "l.qzeros": filled(stored_zero, len(scales), 1),
        "l.scales": torch.tensor(scales).half()[:, None].expand(-1, 8),
        "l.g_idx": g_idx.int(),
    }
    entries = {n: Entry(tuple(t.shape), t.dtype, lambda t=t: t) for n, t in tensors.items()}
    gptq.read_gptq(entries, Settings("config", {"bits": 4, "group_size": 32, "format": layout}))
    return entries["l.weight"].read()


@pytest.mark.parametrize(("layout", "stored_zero"), [("gptq", 7), ("gptq_v2", 8)])
def test_v1_stores_its_zero_points_less_one(layout, stored_zero):
    weight = read_layer(layout, stored_zero, 8, [1.0], torch.zeros(32))
    assert woqgemm.woq_linear(torch.ones(1, 32).bfloat16(), weight).tolist() == [[0] * 8]


def test_act_order_picks_the_scale():
    weight = read_layer("gptq_v2", 8, 9, [1.0, 2.0], torch.arange(64) % 2)
    assert woqgemm.woq_linear(torch.eye(64)[1:2].bfloat16(), weight).tolist() == [[2] * 8]


def test_autogptqs_old_layout_loads(tmp_path):
    folder = copy_fixture(NAMES[0], tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    settings = {"bits": 4, "group_size": 32, "desc_act": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(128).half()
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, folder / "gptq_model-4bit-32g.safetensors")
    assert_has_the_tools_weights(woqgemm.from_pretrained(folder), NAMES[0])


def test_layers_with_settings_of_their_own_are_read_by_their_tensors(tmp_path):
    folder = copy_fixture("gptq_v1_8bit", tmp_path)
    changes = {"bits": 4, "group_size": 128, "dynamic": {"+:.*": {"bits": 8, "group_size": 32}}}
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(changes))
    assert_has_the_tools_weights(woqgemm.from_pretrained(folder), "gptq_v1_8bit")


def test_low_bit_layers_keep_their_own_size():
    block = woqgemm.from_pretrained(FIXTURES / "auto_round_v1").model.layers[0]
    layers = (
        block.mlp.down_proj,
        block.self_attn.k_proj,
        block.mlp.up_proj,
        block.self_attn.q_proj,
    )
    assert [layer.format for layer in layers] == ["int2", "int3", "int4", "int8"]


def test_what_only_gptqmodels_own_file_says_holds(tmp_path):
    folder = copy_fixture("gptq_v2", tmp_path)
    bare = {"quant_method": "gptq", "bits": 4, "group_size": 32, "rotation": None}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=bare))
    assert_has_the_tools_weights(woqgemm.from_pretrained(folder), "gptq_v2")
    edit_json(folder / "quantize_config.json", lambda own: own.update(rotation="hadamard"))
    with pytest.raises(ValueError, match="rotation"):
        woqgemm.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "changes"), [("gptq_v2", {"activation": "fp8"}), ("auto_round_v2", {"act_bits": 8})]
)
def test_quantized_activations_get_a_notice(tmp_path, name, changes):
    folder = copy_fixture(name, tmp_path)
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(changes))
    with pytest.warns(UserWarning, match="quantizes activations too"):
        assert_has_the_tools_weights(woqgemm.from_pretrained(folder), name)


def test_another_format_rounds_again_and_says_so():
    own = weights_of(woqgemm.from_pretrained(FIXTURES / "awq"))
    with pytest.warns(UserWarning, match="6 quantized weights were rounded again"):
        model = woqgemm.from_pretrained(FIXTURES / "awq", "int8", skip="q_proj")
    assert model.lm_head.format == "int8"
    assert model.model.layers[0].self_attn.q_proj.format == "int4"
    found = weights_of(model)
    assert all(reference.relative_error(found[name], own[name]) < 0.01 for name in own)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq_v2", {"bits": 5}, "5 bits is not supported"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "both gptq and gptq_v2"),
        ("gptq_v2", {"rotation": "hadamard"}, "rotation in quantization_config is 'hadamard'"),
        ("gptq_v2", {"adapter": {"name": "lora"}}, "adapter in quantization_config"),
        ("gptq_v2", {"dynamic": {".*": {"rotation": "random"}}}, "rotation in .*dynamic"),
        ("gptq_v2", {"pack_dtype": "int16"}, "pack_dtype in quantization_config"),
        ("awq", {"rotation": "hadamard"}, "rotation in quantization_config"),
        ("auto_round_v1", {"rotation_config": {"block_size": 32}}, "rotation_config in"),
        ("auto_round_v1", {"packing_format": "auto_round:mlx"}, "packing_format in"),
        ("auto_round_v1", {"data_type": "mx_int"}, "data_type in"),
        ("gptq_v2", {"bits": 8}, "columns of 8 bits, but g_idx has"),
        ("gptq_v2", {"bits": "four"}, "bits in quantization_config is 'four'"),
        ("gptq_v2", {"group_size": 16}, r"scales has shape \[\d+, \d+\]"),
        ("gptq_v2", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq_v2", {"quant_method": "hqq"}, "scheme 'hqq' is unknown"),
        ("gptq_v2", {"quant_method": "awq"}, "AWQ 'gptq_v2'"),
        ("awq", {"version": "GEMV"}, "AWQ 'gemv' with 4 bits is not supported"),
        ("awq", {"quant_method": "gptq"}, "scales has shape"),
    ],
)
def test_a_wrong_scheme_names_the_tensor_and_the_cause(tmp_path, name, changes, cause):
    folder = copy_fixture(name, tmp_path)
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(changes))
    with pytest.raises(ValueError, match=rf"^model\.layers\.0\.\w+\.\w+_proj\.\w+: .*{cause}"):
        woqgemm.from_pretrained(folder)


def test_quantized_tensors_without_a_scheme_are_refused(tmp_path):
    folder = copy_fixture("awq", tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match=r"_proj\.qweight: .* has no quantization_config"):
        woqgemm.from_pretrained(folder)
