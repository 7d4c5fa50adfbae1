"""Files that the `gguf` package writes, against its own dequantization."""

import gguf
import gguf_writer
import pytest
import reference
import tiny_models
import torch
from tiny_models import float_weight, logits, weights_of

import woqgemm
from woqgemm.checkpoints.gguf import blocks


def assert_is_the_model(path, expected):
    model = woqgemm.from_pretrained(path, precision="exact")
    assert type(model) is type(expected)
    for name, values in weights_of(model).items():
        assert torch.equal(values.float(), float_weight(expected, name)), name
    assert all(
        p.dim() < 2 or "gate" in n or "router" in n or "bias" in n
        for n, p in model.named_parameters()
    )
    torch.testing.assert_close(logits(model), logits(expected), atol=5e-5, rtol=1e-4)
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "MXFP4"])
def test_no_bit_is_lost(tmp_path, kind, tied):
    expected = tiny_models.build(tie_word_embeddings=tied)
    gguf_writer.write(tmp_path / "m.gguf", expected, kind)
    model = assert_is_the_model(tmp_path / "m.gguf", expected)
    assert model.lm_head.format == kind.lower()
    assert (model.model.embed_tokens.linear is model.lm_head) == tied


@pytest.mark.parametrize("kind", [kind for kind in gguf_writer.ARCHITECTURES if kind != "llama"])
def test_each_architecture_computes_as_its_float_model(tmp_path, kind):
    expected = tiny_models.build(kind)
    gguf_writer.write(tmp_path / "m.gguf", expected, "MXFP4" if kind == "gpt_oss" else "Q4_0")
    assert_is_the_model(tmp_path, expected)


def test_a_file_in_parts_loads_and_a_missing_part_is_named(tmp_path):
    expected = tiny_models.build()
    gguf_writer.write(tmp_path / "m.gguf", expected, "Q8_0", split_max_tensors=8)
    assert_is_the_model(tmp_path, expected)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(FileNotFoundError, match="m-00002-of-00003.gguf is missing"):
        woqgemm.from_pretrained(tmp_path / "m-00001-of-00003.gguf")


WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 1,
}


@pytest.mark.parametrize(
    "kind", ["Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "NVFP4"]
)
def test_blocks_are_held_at_their_own_size(tmp_path, kind, recwarn):
    expected = tiny_models.build(**WHOLE_BLOCKS, tie_word_embeddings=True)
    gguf_writer.write(tmp_path / "m.gguf", expected, kind)
    model = woqgemm.from_pretrained(tmp_path / "m.gguf", precision="exact")
    assert not [warning for warning in recwarn if "GGUF" in str(warning.message)]
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    for name, layer in model.named_modules():
        if isinstance(layer, woqgemm.WoqLinear):
            weight = layer.packed_weight
            assert torch.equal(weight.dequantize(), float_weight(expected, name)), name
            assert weight.format == kind.lower()
            assert weight.data.nbytes <= 1.08 * weight.shape.numel() / size * block_bytes, name
    assert reference.relative_error(logits(model), logits(expected).double()) < 1e-4


@pytest.mark.parametrize(
    "kind", ["F16", "Q4_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "NVFP4"]
)
def test_heads_change_places_without_loss_even_within_a_block(kind):
    """Qwen3.5's output projection has heads of 128 columns in another order than transformers'."""
    kind, order = gguf.GGMLQuantizationType[kind], torch.tensor([0, 3, 1, 4, 2, 5])
    data = gguf_writer.encode(torch.randn(40, 768).numpy(), kind, seed=0)
    expected = torch.from_numpy(gguf.dequantize(data, kind)).view(40, 6, 128)[:, order].flatten(1)
    found = blocks.decode_in_order(torch.from_numpy(data).view(torch.uint8), kind, None, order)
    found = found.float() if kind.name == "F16" else found.pack().dequantize()
    assert torch.equal(found, expected)


def test_a_state_dict_that_holds_blocks_as_int8_still_loads(tmp_path, monkeypatch):
    """0.1.0 widened K-quants as it read them, so the states that it saved have int8 codes."""
    floats = tiny_models.build("mixtral", **WHOLE_BLOCKS, tie_word_embeddings=True)
    gguf_writer.write(tmp_path / "m.gguf", floats, "Q4_K")
    model = woqgemm.from_pretrained(tmp_path / "m.gguf")
    monkeypatch.setattr(blocks, "_AS_BLOCKS", {})
    with pytest.warns(UserWarning, match="held as int8"):
        released = woqgemm.from_pretrained(tmp_path / "m.gguf")
    model.load_state_dict(released.state_dict())
    assert torch.equal(logits(model), logits(released))


@pytest.mark.parametrize("kind", ["NVFP4", "F16"])
def test_a_tensors_own_scale_is_applied(tmp_path, kind):
    expected = tiny_models.build("mixtral", intermediate_size=64)
    scales = {"blk.0.attn_q.scale": [0.25], "blk.1.ffn_down_exps.scale": [1, 2, 4, 8]}
    gguf_writer.write(tmp_path / "m.gguf", expected, kind, extra=scales)
    expected.model.layers[0].self_attn.q_proj.weight.data *= 0.25
    expected.model.layers[1].mlp.experts.down_proj.data *= 2 ** torch.arange(4).view(4, 1, 1)
    model = woqgemm.from_pretrained(tmp_path / "m.gguf", skip="*", precision="exact")
    torch.testing.assert_close(logits(model), logits(expected), atol=5e-5, rtol=1e-4)


def test_other_types_become_int8_with_a_notice_of_the_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_SLAB_WEIGHTS", 10_000)
    expected = tiny_models.build(**WHOLE_BLOCKS)
    gguf_writer.write(tmp_path / "m.gguf", expected, "IQ3_S")
    with pytest.warns(UserWarning, match="held as int8.* 2.6 times their 0.2 MB: 9 of type IQ3_S"):
        model = woqgemm.from_pretrained(tmp_path / "m.gguf")
    assert model.lm_head.format == "int8"
    for name, values in weights_of(model).items():
        assert reference.relative_error(values, float_weight(expected, name)) < 0.007, name


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_a_float_file_is_quantized_while_loading(tmp_path, kind):
    expected = tiny_models.build()
    gguf_writer.write(tmp_path / "m.gguf", expected, kind)
    model = woqgemm.from_pretrained(tmp_path / "m.gguf", "int8")
    assert torch.equal(logits(model), logits(woqgemm.quantize_model(expected, "int8")))


def test_a_truncated_file_names_the_tensor(tmp_path):
    path = tmp_path / "m.gguf"
    gguf_writer.write(path, tiny_models.build(), "Q4_0")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"^output\.weight: it ends at byte \d+, .* truncated"):
        woqgemm.from_pretrained(path)
