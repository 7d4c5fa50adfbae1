"""`save_pretrained`: we read the same bits back, and transformers reads them or stops."""

import json
import random
import subprocess
import sys
from pathlib import Path

import gguf_writer
import pytest
import reference
import safetensors.torch
import tiny_models
import torch
import transformers
from tiny_models import FIXTURES, edit_json, logits, weights_of
from transformers import AutoModelForCausalLM
from transformers.quantizers import auto

import woqgemm

STORED = Path(__file__).parents[1] / "stored"


def method_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


def assert_reloads(model, folder):
    again = woqgemm.from_pretrained(folder)
    found, expected = weights_of(again), weights_of(model)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"format": "int4", "group_size": 32, "symmetric": False, "skip": "layers.0"}),
        ("gemma2", {"skip": "lm_head"}),
        ("mixtral", {}),
    ],
)
def test_what_compressed_tensors_can_hold_opens_in_transformers(tmp_path, kind, options):
    model = woqgemm.quantize_model(tiny_models.build(kind), **options)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert method_of(tmp_path) == "compressed-tensors"
    assert_reloads(model, tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert reference.relative_error(logits(theirs), logits(model).double()) < 0.02


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {}),
        ("gemma2", {"skip": "embed_tokens"}),
        ("gpt2", {"format": "int4"}),
        ("falcon", {"skip": "lm_head"}),
        ("llama", {"format": "nf4"}),
        ("mixtral", {"skip": "layers.0"}),
        ("qwen2_moe", {"format": "int4", "symmetric": False}),
        ("gpt_oss", {"skip": ["self_attn", "lm_head"]}),
        ("nomic_bert", {"skip": "k_proj"}),
        ("t5", {}),
    ],
)
def test_the_rest_is_in_our_format_which_fails_without_us(tmp_path, monkeypatch, kind, options):
    model = woqgemm.quantize_model(tiny_models.build(kind), **options)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert method_of(tmp_path) == "woqgemm"
    assert_reloads(model, tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "woqgemm")
    with pytest.raises(RuntimeError, match="mismatched|conversion"):
        type(model).from_pretrained(tmp_path)


def test_layers_of_mixed_formats_and_another_methods_weights(tmp_path):
    model = woqgemm.from_pretrained(FIXTURES / "gptq_v1_act_order")
    woqgemm.quantize_model(model, "nf4")
    assert {m.format for m in model.modules() if hasattr(m, "format")} == {"int4", "nf4"}
    model.save_pretrained(tmp_path / "once")
    assert_reloads(model, tmp_path / "once")
    woqgemm.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "twice")
    first, second = (tmp_path / name / "model.safetensors" for name in ("once", "twice"))
    assert first.read_bytes() == second.read_bytes()


def test_a_gguf_is_saved_under_its_architectures_names(tmp_path):
    original = tiny_models.save(tmp_path / "float", "mixtral")
    gguf_writer.write(tmp_path / "m.gguf", original, "Q4_0")
    model = woqgemm.from_pretrained(tmp_path / "m.gguf")
    model.save_pretrained(tmp_path / "out")
    assert_reloads(model, tmp_path / "out")
    ours, theirs = (
        {key.rpartition(".")[0] for key in safetensors.torch.load_file(path)}
        for path in (tmp_path / "out/model.safetensors", tmp_path / "float/model.safetensors")
    )
    assert ours == theirs


def test_a_model_without_its_head_finds_the_tied_embedding(tmp_path):
    model = woqgemm.quantize_model(tiny_models.build("gemma2"))
    expected = model.model(tiny_models.TOKENS).last_hidden_state
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "body")
    transformers.AutoModel.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "again")
    for name in ("whole", "body", "again"):
        body = transformers.AutoModel.from_pretrained(tmp_path / name)
        assert torch.equal(body(tiny_models.TOKENS).last_hidden_state, expected)


def test_a_later_version_is_refused(tmp_path):
    woqgemm.quantize_model(tiny_models.build("gpt2")).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(version=2))
    for load in (woqgemm.from_pretrained, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match="version 2"):
            load(tmp_path)


@pytest.mark.parametrize("rounds", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_damaged_bytes_are_refused_by_name_or_stay_in_their_layer(tmp_path, rounds):
    woqgemm.from_pretrained(FIXTURES / "gptq_v1_act_order").save_pretrained(tmp_path)
    clean = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    keys = sorted(key for key, tensor in clean.items() if tensor.dtype == torch.uint8)
    shape, refused = logits(woqgemm.from_pretrained(tmp_path)).shape, 0
    for seed in range(rounds):
        rng = random.Random(seed)
        data = clean[key := rng.choice(keys)].clone()
        for _ in range(20):
            data[rng.randrange(rng.choice([32, len(data)]) if seed % 2 else len(data))] ^= 0xFF
        safetensors.torch.save_file(clean | {key: data}, tmp_path / "model.safetensors")
        try:
            model = woqgemm.from_pretrained(tmp_path)
        except ValueError as error:
            assert key in str(error)
            refused += 1
        else:
            assert logits(model).shape == shape
    assert 0 < refused < rounds


def test_the_stored_sample_of_version_1_opens():
    folder = STORED / "checkpoint-1"
    expected = safetensors.torch.load_file(folder / "expected" / "logits.safetensors")["logits"]
    found = logits(woqgemm.from_pretrained(folder, precision="exact"))
    torch.testing.assert_close(found.double(), expected, atol=5e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports", ["woqgemm, transformers", "transformers.modeling_utils, woqgemm"]
)
def test_importing_us_is_enough_for_transformers(imports):
    load = f"transformers.AutoModel.from_pretrained({str(STORED / 'checkpoint-1')!r})"
    code = f"import {imports}; print(type({load}.hf_quantizer).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"WoqQuantizer"]
