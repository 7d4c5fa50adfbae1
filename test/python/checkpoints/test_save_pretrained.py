"""`save_pretrained`: we read the same bits back, and transformers reads them or stops."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gguf_writer
import pytest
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
        ("mixtral", {}),
        ("gemma2", {"skip": "lm_head"}),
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
def test_a_model_is_saved_in_our_format_which_fails_without_us(
    tmp_path, monkeypatch, kind, options
):
    model = woqgemm.quantize_model(tiny_models.build(kind), **options)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert method_of(tmp_path) == "woqgemm"
    assert_reloads(model, tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "woqgemm")
    with pytest.raises(RuntimeError, match="mismatched|conversion"):
        type(model).from_pretrained(tmp_path)


@torch.no_grad()
def test_auto_classes_and_pipelines_reopen_an_encoder(tmp_path):
    model, ids = woqgemm.quantize_model(tiny_models.build("bert")), torch.tensor([[5, 7]])
    model.save_pretrained(tmp_path)
    tiny_models.save_tokenizer(tmp_path)
    expected = model.bert(ids).last_hidden_state
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert body.pooler is None and len(weights_of(body)) == 13
    assert torch.equal(body(ids).last_hidden_state, expected)
    features = transformers.pipeline("feature-extraction", str(tmp_path))
    assert torch.equal(features("w5 w7", return_tensors=True), expected)


def test_a_pipeline_reopens_an_untied_decoder(tmp_path):
    model = woqgemm.quantize_model(tiny_models.build())
    model.save_pretrained(tmp_path)
    tiny_models.save_tokenizer(tmp_path)
    writer = transformers.pipeline("text-generation", str(tmp_path))
    assert torch.equal(logits(writer.model), logits(model)) and len(weights_of(writer.model)) == 15
    assert writer("w5 w7", max_new_tokens=2)[0]["generated_text"].startswith("w5 w7")


def options_of(model):
    modules = [module for module in model.modules() if hasattr(module, "packed")]
    return [(module.precision, module.batch_invariant) for module in modules]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_layer_comes_back_with_its_precision(tmp_path, kind):
    model = woqgemm.quantize_model(tiny_models.build(kind), precision="int8", skip="layers.1")
    woqgemm.quantize_model(model, precision="exact", batch_invariant=True)
    model.save_pretrained(tmp_path)
    for again in (woqgemm.from_pretrained(tmp_path), type(model).from_pretrained(tmp_path)):
        assert options_of(again) == options_of(model)
        assert torch.equal(logits(again), logits(model))
    asked = woqgemm.from_pretrained(tmp_path, precision="bf16", batch_invariant=False)
    assert set(options_of(asked)) == {("bf16", False)}
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(precision="fp4"))
    with pytest.raises(ValueError, match="precision in quantization_config is 'fp4'"):
        woqgemm.from_pretrained(tmp_path)


def two_models():
    """Of one shape, so that a mixture of their files would load."""
    first, second = tiny_models.build(), tiny_models.build(rms_norm_eps=0.1)
    for parameter in second.parameters():
        parameter.data *= -1.5
    return woqgemm.quantize_model(first), woqgemm.quantize_model(second)


@pytest.mark.parametrize("variant", [None, "v2"])
@pytest.mark.parametrize("sizes", [("1GB", "40KB"), ("40KB", "1GB"), ("30KB", "60KB")])
def test_a_save_replaces_an_earlier_one_and_nothing_else(tmp_path, sizes, variant):
    others = ["notes.txt", "model.other.safetensors", "head.safetensors"]
    for name in others:
        (tmp_path / name).write_text("mine")
    for model, size in zip(two_models(), sizes, strict=True):
        model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
    for load in (woqgemm.from_pretrained, AutoModelForCausalLM.from_pretrained):
        assert torch.equal(logits(load(tmp_path, variant=variant)), logits(model))
    found = set(os.listdir(tmp_path))
    model.save_pretrained(tmp_path / "new", max_shard_size=size, variant=variant)
    assert found == {*os.listdir(tmp_path / "new"), *others}


def save_and_get_killed(model, folder, size, step):
    """At the `step`th call that opens, renames or removes a file. Returns whether it came."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def audit(event, arguments):
            is_step = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.chmod")
            if is_step and str(folder) in str(arguments[0]) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            torch.set_num_threads(1)  # OpenMP's threads are the parent's
            sys.addaudithook(audit)
            model.save_pretrained(folder, max_shard_size=size)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize(
    "sizes",
    [
        ("80KB", "80KB"),
        *(
            pytest.param(sizes, marks=pytest.mark.slow)
            for sizes in [("1GB", "1GB"), ("1GB", "40KB"), ("40KB", "1GB")]
        ),
    ],
)
def test_a_killed_save_leaves_one_whole_model_or_an_error(tmp_path, sizes):
    (first, second), out, seen = two_models(), tmp_path / "out", []
    wanted = {"first": logits(first), "second": logits(second)}
    first.save_pretrained(tmp_path / "first", max_shard_size=sizes[0])

    def loaded():
        found = logits(AutoModelForCausalLM.from_pretrained(out))
        return next(name for name, expected in wanted.items() if torch.equal(found, expected))

    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "first", out)
        if not save_and_get_killed(second, out, sizes[1], step):
            break
        if (out / "config.json").exists():
            seen.append(loaded())
            continue
        with pytest.raises(ValueError, match="model_type"):
            loaded()
        with pytest.raises(FileNotFoundError, match="cut short"):
            woqgemm.from_pretrained(out)
        second.save_pretrained(out, max_shard_size=sizes[1])
        seen.append(f"an error, then {loaded()}")
    assert list(dict.fromkeys(seen)) == ["first", "an error, then second", "second"]


def test_a_save_that_fails_leaves_the_earlier_one(tmp_path, monkeypatch):
    first, second = two_models()
    first.save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(*_, **__):
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fail)
    with pytest.raises(OSError, match=f"cannot write in {tmp_path}: No space"):
        second.save_pretrained(tmp_path)
    second.save_pretrained(tmp_path, is_main_process=False)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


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
