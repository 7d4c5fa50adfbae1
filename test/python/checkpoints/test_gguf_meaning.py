"""Each key and tensor of a GGUF file is applied as its makers mean it, or refused by name."""

import math

import gguf_writer
import llama_oracle
import numpy as np
import pytest
import tiny_models
import torch
from tiny_models import TOKENS, logits

import woqgemm

THETA = 500.0
PLAIN = THETA ** -(torch.arange(0, 16, 2) / 16)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ODD = [1.0, 1.5, 2.0, 1.25, 3.0, 4.0, 5.0, 8.0]
TYPE, FACTOR = "{arch}.rope.scaling.type", "{arch}.rope.scaling.factor"


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": THETA} | parameters}


def divisors(expected):
    return {"rope_freqs.weight": (PLAIN / expected.model.rotary_emb.inv_freq).numpy()}


def fuse(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{letter}.")) for letter in "qkv"]
        fused = np.concatenate([data for data, _ in parts])
        tensors[name.replace("_q.", "_qkv.")] = fused, parts[0][1]


def drop_output_biases(expected):
    for block in expected.model.layers:
        block.self_attn.o_proj.bias.data.zero_()
    return {"edit": lambda tensors: [tensors.pop(f"blk.{i}.attn_output.bias") for i in (0, 1)]}


def divide_frequencies(expected):
    expected.model.rotary_emb.inv_freq /= torch.tensor(ODD)
    return {"extra": {"rope_freqs.weight": ODD}}


def amplify(expected):
    expected.model.rotary_emb.attention_scaling *= 1.5
    return {"keys": {"{arch}.rope.scaling.attn_factor": 1.5}}


def keys(values):
    return lambda expected: {"keys": values}


# The float model's kind and config, and what its file has beside the usual.
MEANINGS = {
    "linear": ("llama", rope(rope_type="linear", factor=4.0), keys({})),
    "a factor with no type": ("llama", rope(rope_type="linear", factor=4.0), keys({TYPE: None})),
    "the old key for a factor": (
        "qwen2",
        rope(rope_type="linear", factor=4.0),
        keys({TYPE: None, FACTOR: None, "{arch}.rope.scale_linear": 4.0}),
    ),
    "a factor of type none": ("llama", rope(), keys({TYPE: "none", FACTOR: 4.0})),
    "a factor of 0": ("llama", rope(), keys({TYPE: "linear", FACTOR: 0.0})),
    "yarn": ("llama", rope(**YARN), keys({})),
    "yarn over the whole context": (
        "qwen3",
        rope(**YARN | {"original_max_position_embeddings": 128}),
        keys({"{arch}.rope.scaling.original_context_length": None}),
    ),
    "a gain on yarn": ("llama", rope(**YARN), amplify),
    "a gain on linear": ("llama", rope(rope_type="linear", factor=2.0), amplify),
    "a gain alone": ("llama", rope(), amplify),
    "llama 3.1": (
        "llama",
        rope(**LLAMA3, original_max_position_embeddings=8192) | {"max_position_embeddings": 65536},
        lambda expected: {"extra": divisors(expected)},
    ),
    "any divisors": ("llama", rope(), divide_frequencies),
    "divisors on yarn": ("llama", rope(**YARN), divide_frequencies),
    "longrope": (
        "llama",
        rope(
            rope_type="longrope",
            short_factor=ODD,
            long_factor=ODD[::-1],
            attention_factor=1.25,
            original_max_position_embeddings=512,
        )
        | {"max_position_embeddings": 1024},
        lambda expected: {
            "extra": {"rope_factors_short.weight": ODD, "rope_factors_long.weight": ODD[::-1]},
            "keys": {
                TYPE: "longrope",
                "{arch}.rope.scaling.attn_factor": 1.25,
                "{arch}.rope.scaling.original_context_length": 512,
            },
        },
    ),
    "not causal": ("llama", {"is_causal": False}, keys({"{arch}.attention.causal": False})),
    "fused q, k and v": ("llama", {"attention_bias": True}, lambda expected: {"edit": fuse}),
    "fused in qwen2": ("qwen2", {}, lambda expected: {"edit": fuse}),
    "biases on q, k and v alone": ("llama", {"attention_bias": True}, drop_output_biases),
    "biases in the MLP": ("llama", {"mlp_bias": True}, keys({})),
    "a count for each block": ("llama", {}, keys({"{arch}.attention.head_count_kv": [2, 2]})),
    "a key that llama.cpp passes over": ("llama", {}, keys({"{arch}.attention.sliding_window": 2})),
}
# llama.cpp's converter writes these from the model's config, and its runtime passes them over.
CONVERTED = {
    "yarn's own keys": (
        "llama",
        rope(**YARN, attention_factor=1.5, beta_fast=4.0, beta_slow=0.5, truncate=False),
        keys(
            {
                "{arch}.rope.scaling.yarn_attn_factor": 1.5,
                "{arch}.rope.scaling.yarn_beta_fast": 4.0,
                "{arch}.rope.scaling.yarn_beta_slow": 0.5,
                "{arch}.rope.scaling.yarn_truncate": False,
            }
        ),
    ),
}


def write(path, case, type_name):
    kind, config, additions = (MEANINGS | CONVERTED)[case]
    expected = tiny_models.build(kind, **config)
    gguf_writer.write(path, expected, type_name, **additions(expected))
    return expected


@pytest.mark.parametrize("case", MEANINGS | CONVERTED)
def test_the_file_gives_the_model_that_it_describes(tmp_path, case):
    expected = write(tmp_path / "m.gguf", case, "Q8_0")
    model = woqgemm.from_pretrained(tmp_path / "m.gguf", precision="exact")
    torch.testing.assert_close(logits(model), logits(expected), atol=5e-5, rtol=1e-4)


def test_llama3s_divisors_become_its_own_scaling(tmp_path):
    expected = write(tmp_path / "m.gguf", "llama 3.1", "Q8_0").config.rope_parameters
    found = woqgemm.from_pretrained(tmp_path / "m.gguf").config.rope_parameters
    assert found == expected | {"factor": found["factor"]}


def assert_agrees_with_llama_cpp(path):
    theirs = llama_oracle.last_logits(path, TOKENS[0].tolist(), tiny_models.VOCAB)
    ours = logits(woqgemm.from_pretrained(path, skip="*"))[0, -1]
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", MEANINGS)
def test_llama_cpp_reads_each_key_the_same_way(tmp_path, case):
    write(tmp_path / "m.gguf", case, "F32")
    assert_agrees_with_llama_cpp(tmp_path / "m.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("kind", gguf_writer.ARCHITECTURES)
def test_llama_cpp_computes_each_architecture_the_same_way(tmp_path, kind):
    gguf_writer.write(tmp_path / "m.gguf", tiny_models.build(kind, **rope()), "F32")
    assert_agrees_with_llama_cpp(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "rope.dimension_count", 8),
        ("llama", "attention.value_length", 8),
        ("llama", "attention.head_count_kv", [2, 1]),
        ("llama", "nextn_predict_layers", 1),
        ("llama", "rope.scaling.type", "dynamic"),
        ("llama", "rope.scaling.factor", math.nan),
        ("llama", "prism.hadamard.version", 1),
        ("qwen3", "embedding_length_out", 32),
        ("qwen3_moe", "expert_group_count", 5),
        ("gpt_oss", "rope.freq_base_swa", 100.0),
        ("gpt_oss", "rope.scaling.yarn_ext_factor", 0.5),
        ("gpt_oss", "rope.scaling.yarn_log_multiplier", 0.1),
    ],
)
def test_a_key_that_the_model_cannot_follow_is_refused(tmp_path, kind, key, value):
    stored = key if key.startswith("prism") else "{arch}." + key
    gguf_writer.write(tmp_path / "m.gguf", tiny_models.build(kind), "Q8_0", keys={stored: value})
    with pytest.raises(ValueError, match=key):
        woqgemm.from_pretrained(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("kind", "name", "size"),
    [
        ("llama", "rope_factors_long.weight", 8),
        ("llama", "blk.0.attn_q_norm.weight", 16),
        ("llama", "blk.0.attn_norm.bias", 64),
        ("llama", "blk.2.attn_norm.weight", 64),
        ("llama", "blk.0.post_attention_norm.weight", 64),
        ("llama", "blk.0.attn_q.scale", 1),
        ("mixtral", "blk.0.attn_q.bias", 64),
        ("qwen2", "output.bias", 96),
        ("qwen2", "blk.0.attn_output.bias", 64),
    ],
)
def test_a_tensor_with_no_place_is_refused(tmp_path, kind, name, size):
    extra = {name: np.ones(size)}
    gguf_writer.write(tmp_path / "m.gguf", tiny_models.build(kind), "Q8_0", extra=extra)
    with pytest.raises(ValueError, match=f"{name}: "):
        woqgemm.from_pretrained(tmp_path / "m.gguf")


def test_a_bias_that_one_block_lacks_is_missing(tmp_path):
    model = tiny_models.build("qwen2")
    gguf_writer.write(tmp_path / "m.gguf", model, "Q8_0", edit=lambda t: t.pop("blk.1.attn_k.bias"))
    with pytest.raises(ValueError, match="layers.1.self_attn.k_proj.bias.* is missing"):
        woqgemm.from_pretrained(tmp_path / "m.gguf")


def test_pooling_gets_a_notice(tmp_path):
    model = tiny_models.build("qwen3")
    gguf_writer.write(tmp_path / "m.gguf", model, "Q8_0", keys={"{arch}.pooling_type": 3})
    with pytest.warns(UserWarning, match="qwen3.pooling_type"):
        woqgemm.from_pretrained(tmp_path / "m.gguf")
