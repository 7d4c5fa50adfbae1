"""Files that the `gguf` package writes, against its own dequantization."""

import gguf
import gguf_writer
import numpy as np
import pytest
import reference
import tiny_models
import torch
from tiny_models import float_weight, logits, weights_of

import woqgemm
from woqgemm.checkpoints import gguf_blocks


def assert_is_the_model(path, expected):
    model = woqgemm.from_pretrained(path)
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
@pytest.mark.parametrize(
    ("kind", "format"), [("Q8_0", "int8"), ("Q4_0", "int4"), ("Q4_1", "int4"), ("MXFP4", "mxfp4")]
)
def test_no_bit_is_lost(tmp_path, kind, format, tied):
    expected = tiny_models.build(tie_word_embeddings=tied)
    gguf_writer.write(tmp_path / "m.gguf", expected, kind)
    model = assert_is_the_model(tmp_path / "m.gguf", expected)
    assert model.lm_head.format == format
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


def test_other_types_become_int8_with_a_notice(tmp_path):
    expected = tiny_models.build()
    gguf_writer.write(tmp_path / "m.gguf", expected, "Q5_1")
    with pytest.warns(UserWarning, match="held as int8.*16 of type Q5_1"):
        model = woqgemm.from_pretrained(tmp_path / "m.gguf")
    assert model.lm_head.format == "int8"
    for name, values in weights_of(model).items():
        assert reference.relative_error(values, float_weight(expected, name)) < 0.007, name


def test_k_quants_become_int8_a_slab_at_a_time(monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_SLAB_WEIGHTS", 1000)
    kind = gguf.GGMLQuantizationType.Q6_K  # the package reads it, but cannot write it
    blocks = np.random.default_rng(0).integers(0, 256, (7, 2, 210), dtype=np.uint8)
    blocks[..., 208:] = np.array([0.01], dtype=np.float16).view(np.uint8)
    data = blocks.reshape(7, -1)
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    found = reference.dequantize(gguf_blocks.decode(torch.from_numpy(data), kind))
    assert reference.relative_error(found, expected) < 0.007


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
