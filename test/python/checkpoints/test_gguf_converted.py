"""A file from llama.cpp's converter gives the model that was converted."""

import math

import gguf
import gguf_converter
import gguf_writer
import llama_oracle
import numpy as np
import pytest
import reference
import tiny_models
import torch
from gguf_converter import CASES, FIXTURES, FOLDER, TOKENS, VOCAB, logits

import woqgemm
from woqgemm.bench.model import seeded
from woqgemm.bench.model.shapes import SHAPES
from woqgemm.checkpoints.gguf.architectures import ARCHITECTURES
from woqgemm.checkpoints.gguf.file import read_header
from woqgemm.checkpoints.reader import open_checkpoint
from woqgemm.checkpoints.source import Source

_QWEN35_OF_WHOLE_BLOCKS = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "tie_word_embeddings": False,
}


def in_float(path):
    return woqgemm.from_pretrained(path, skip="*")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_stored_file_gives_the_logits_of_its_model(name):
    expected = torch.from_numpy(np.load(FOLDER / "logits.npz")[name])
    assert_close(logits(in_float(FOLDER / f"{name}.bf16.gguf")), expected)


def assert_survives_saving(model, folder):
    model.save_pretrained(folder)
    again = woqgemm.from_pretrained(folder)
    assert type(again) is type(model)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("name", FIXTURES)
def test_a_stored_file_is_quantized_and_saved(tmp_path, name):
    assert_survives_saving(woqgemm.from_pretrained(FOLDER / f"{name}.bf16.gguf"), tmp_path)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_stored_file_decodes_as_it_reads_a_prompt(name):
    model = woqgemm.from_pretrained(FOLDER / f"{name}.bf16.gguf", precision="exact")
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(TOKENS[:, :4], max_new_tokens=6, **options)
    with torch.no_grad():
        assert_close(torch.cat(output.logits), model(output.sequences).logits[0, 3:-1])


def as_floats(path):
    """The model of a copy of the file in which the `gguf` package has dequantized every tensor."""
    floats = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    gguf_writer.rewrite(path, copy := path.with_suffix(".floats.gguf"), tensors=floats)
    return in_float(copy)


def test_gemma4s_experts_are_quantized_and_keep_their_gate():
    path = FOLDER / "gemma4_experts.bf16.gguf"
    model, expected = woqgemm.from_pretrained(path, precision="exact"), in_float(path)
    weights = tiny_models.weights_of(model)
    assert "model.layers.1.experts.2.down_proj" in weights
    for name, values in weights.items():
        tiny_models.float_weight(expected, name).copy_(values)
    assert_close(logits(model), logits(expected))


@pytest.mark.parametrize("file_type", ["q4_k", "q5_k", "q6_k"])
def test_k_quants_of_qwen35_lose_nothing_as_their_heads_change_places(tmp_path, file_type):
    config = SHAPES["tiny"].config | _QWEN35_OF_WHOLE_BLOCKS
    seeded.write_gguf(path := tmp_path / "m.gguf", config, file_type)
    expected = logits(as_floats(path)).double()
    model = woqgemm.from_pretrained(path, precision="exact")
    assert reference.relative_error(logits(model), expected) < 1e-5
    assert_survives_saving(woqgemm.from_pretrained(path), tmp_path / "saved")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    llama_oracle.require()
    folder = tmp_path_factory.mktemp("converted")
    return folder, gguf_converter.convert(CASES, folder, ["f32", "q8_0"])


def test_every_row_has_a_case():
    """The converter takes gpt-oss only as published; test_gguf_meaning.py has it."""
    tested = {case.model_type for case in CASES.values()} | {"gpt_oss"}
    assert tested == {row.model_type for row in ARCHITECTURES}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_new_file_gives_the_logits_of_its_model(converted, name):
    folder, expected = converted
    assert_close(logits(in_float(folder / f"{name}.f32.gguf")), expected[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_gives_the_same_logits(converted, name):
    path = converted[0] / f"{name}.f32.gguf"
    count = 5 if name == "phi3 with a window" else TOKENS.shape[1]  # llama.cpp has no window there
    theirs = llama_oracle.last_logits(path, TOKENS[0, :count].tolist(), VOCAB)
    ours = logits(in_float(path))[count - 1]
    if name.startswith("gemma"):  # its GELU is a table of halves
        assert reference.relative_error(ours, theirs.double()) < 3e-3
    else:
        assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_quantized_file_is_its_floats_and_is_saved(converted, tmp_path, name):
    """Quantized tensors are split and reordered as bytes, which floats need not be."""
    path = converted[0] / f"{name}.q8_0.gguf"
    model = woqgemm.from_pretrained(path, precision="exact")
    expected = logits(as_floats(path))
    assert reference.relative_error(logits(model), expected.double()) < 1e-4
    assert_survives_saving(woqgemm.from_pretrained(path), tmp_path / "saved")


def changed(tmp_path, name, **changes):
    gguf_writer.rewrite(FOLDER / f"{name}.bf16.gguf", tmp_path / "m.gguf", **changes)
    return tmp_path / "m.gguf"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "attention.causal", False),
        ("gemma3", "attention.sliding_window_pattern", [True, False]),
        ("gemma3", "rope.scaling.attn_factor", 2.0),
        ("gemma3", "rope.dimension_count", 8),
        ("gemma3", "final_logit_softcapping", -1.0),
        ("gemma4", "attention.sliding_window_pattern", [True, False, False, True]),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2]),
        ("gemma4", "feed_forward_length", [32, 64, 64, 64]),
        ("gemma4", "rope.dimension_count_swa", 4),
        ("granite", "rope.scaling.finetuned", False),
        ("lfm2", "attention.sliding_window", 4),
        ("lfm2", "decision.block_count", 1),
        ("phi3", "rope.scaling.type", "yarn"),
        ("phi3", "rope.dimension_count", 10),
        ("qwen35", "ssm.inner_size", 96),
        ("qwen35", "ssm.group_count", 4),
        ("qwen35", "rope.section_order", "xytz"),
    ],
)
def test_a_key_that_the_model_cannot_follow_is_refused(tmp_path, name, key, value):
    with pytest.raises(ValueError, match=key):
        woqgemm.from_pretrained(changed(tmp_path, name, keys={"{arch}." + key: value}))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("gemma3", "dense_2.weight"),
        ("gemma4_experts", "blk.0.attn_qkv.weight"),
        ("granite", "blk.0.ffn_gate_inp.weight"),
        ("lfm2", "blk.0.attn_q.weight"),
        ("mistral3", "blk.0.attn_output.bias"),
        ("phi3", "blk.0.ffn_gate.weight"),
        ("qwen35", "cls.output.weight"),
        ("qwen35", "blk.2.attn_norm.weight"),
    ],
)
def test_a_tensor_with_no_place_is_refused(tmp_path, name, tensor):
    path = changed(tmp_path, name, tensors={tensor: np.ones((32, 32), np.float32)})
    with pytest.raises(ValueError, match=f"{tensor}: "):
        woqgemm.from_pretrained(path)


def test_a_missing_architecture_is_refused_by_name(tmp_path):
    path = changed(tmp_path, "gemma3", keys={"general.architecture": "gemma3n"})
    with pytest.raises(ValueError, match="'gemma3n' is not supported; gemma3, gemma4, .* are"):
        woqgemm.from_pretrained(path)


@pytest.mark.parametrize(
    ("name", "keys", "initials"),
    [
        ("gemma3", {"attention.sliding_window_pattern": 2}, "sfsfsf"),
        ("gemma3", {"attention.sliding_window_pattern": [False] + [True] * 5}, "fsssss"),
        ("gemma3", {"attention.sliding_window": None}, "ffffff"),
        ("qwen35", {"attention.recurrent_layers": None, "full_attention_interval": 2}, "lf"),
    ],
)
def test_kinds_of_layers_come_from_flags_or_from_a_period(tmp_path, name, keys, initials):
    path = changed(tmp_path, name, keys={"{arch}." + key: value for key, value in keys.items()})
    assert "".join(kind[0] for kind in in_float(path).config.layer_types) == initials


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pooling_type")
@pytest.mark.parametrize("name", FIXTURES)
def test_any_value_of_a_key_is_read_or_refused(tmp_path, name):
    metadata = read_header(FOLDER / f"{name}.bf16.gguf")[0]
    outcomes = set()
    for key in [key for key in metadata if not key.startswith(("general.", "tokenizer."))]:
        for value in (None, 0, 1, 3, 2**32 - 1, -1.5, math.nan, True, "x", [0, 0], ["x"] * 6):
            try:
                open_checkpoint(Source(changed(tmp_path, name, keys={key: value})))
                outcomes.add("read")
            except ValueError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
