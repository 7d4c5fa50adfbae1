"""Float checkpoints, quantized while they load."""

import copy
import subprocess
import sys

import pytest
import reference
import safetensors.torch
import small_configs
import tiny_models
import torch
import transformers
from tiny_models import TOKENS, edit_json, float_weight, logits, weights_of
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import woqgemm
from woqgemm import WoqLinear


@pytest.mark.parametrize(
    "kind",
    ["llama", "gemma2", "gpt2", "bert", "whisper", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"],
)
def test_a_model_agrees_with_its_float_model(tmp_path, kind):
    original = tiny_models.save(tmp_path, kind, max_shard_size="60KB")
    model = woqgemm.from_pretrained(tmp_path, precision="exact")
    assert type(model) is type(original) and not model.training
    assert not any(type(m).__name__ in ("Linear", "Conv1D") for m in model.modules())
    assert not any(p.dim() == 3 and "experts" in name for name, p in model.named_parameters())
    for name, values in weights_of(model).items():
        assert reference.relative_error(values, float_weight(original, name)) < 0.01, name
    if not hasattr(original.config, "num_experts_per_tok"):  # rounding may change a routing
        assert reference.relative_error(logits(model), logits(original)) < 0.03
    tiny_models.assert_computes_as(model, original)


@pytest.mark.parametrize("format", reference.FORMATS)
def test_loading_gives_the_bits_of_quantize_model(tmp_path, format):
    tiny_models.build().bfloat16().save_pretrained(tmp_path)
    options = {"group_size": 32, "skip": ["layers.0.mlp", "k_proj"], "precision": "exact"}
    model = woqgemm.from_pretrained(tmp_path, format, **options)
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = woqgemm.quantize_model(original, format, **options)
    assert model.dtype == torch.bfloat16
    assert len(weights_of(model)) == 10
    assert torch.equal(logits(model), logits(expected))


def test_tied_embeddings_are_held_once(tmp_path):
    tiny_models.save(tmp_path, tie_word_embeddings=True)
    model = woqgemm.from_pretrained(tmp_path, "int4")
    assert model.model.embed_tokens.linear is model.lm_head
    assert all(parameter.dim() == 1 for parameter in model.parameters())


@pytest.mark.parametrize("skip", ["lm_head", "embed_tokens"])
def test_a_skipped_tied_module_has_the_float_weight(tmp_path, skip):
    original = tiny_models.save(tmp_path, tie_word_embeddings=True)
    model = woqgemm.from_pretrained(tmp_path, skip=skip)
    assert torch.equal(model.model.embed_tokens.weight, original.lm_head.weight)
    assert isinstance(model.lm_head, WoqLinear) == (skip != "lm_head")


@pytest.mark.parametrize("same", [True, False])
def test_a_head_stored_beside_its_embedding_is_tied_only_if_equal(tmp_path, same):
    original = tiny_models.build()
    if same:
        original.lm_head.weight.data.copy_(original.model.embed_tokens.weight)
    original.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    model = woqgemm.from_pretrained(tmp_path)
    assert hasattr(model.model.embed_tokens, "linear") == same
    assert reference.relative_error(logits(model), logits(original)) < 0.03


def test_skipped_experts_stay_in_float(tmp_path):
    original = tiny_models.save(tmp_path, "mixtral")
    model = woqgemm.from_pretrained(tmp_path, skip="layers.1.mlp", precision="exact")
    assert model.model.layers[1].mlp.experts.down_proj.shape == (4, 64, 96)
    tiny_models.assert_computes_as(model, original)


def test_a_weight_that_transformers_splits_while_loading_is_quantized(tmp_path):
    original = tiny_models.save(tmp_path, "nomic_bert")
    assert any("Wqkv" in key for key in safetensors.torch.load_file(tmp_path / "model.safetensors"))
    model = woqgemm.from_pretrained(tmp_path)
    assert not any(type(module) is torch.nn.Linear for module in model.modules())
    assert reference.relative_error(logits(model), logits(original)) < 0.03


def test_model_class_drops_the_head(tmp_path):
    original = tiny_models.save(tmp_path)
    model = woqgemm.from_pretrained(tmp_path, model_class=transformers.AutoModel)
    assert type(model) is transformers.LlamaModel
    found, expected = model(TOKENS).last_hidden_state, original.model(TOKENS).last_hidden_state
    assert reference.relative_error(found, expected.detach()) < 0.03


def test_the_model_owns_its_memory_and_can_be_copied(tmp_path):
    tiny_models.save(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    model = woqgemm.from_pretrained(tmp_path)
    before = logits(model)
    path = tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(logits(model), before)
    assert torch.equal(logits(copy.deepcopy(model)), before)


def test_gpt_oss_mxfp4_is_transformers_own_dequantization(tmp_path):
    expected = tiny_models.save(tmp_path, "gpt_oss")
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    for name in [name for name in tensors if tensors[name].dim() == 3]:
        count, k, n = tensors.pop(name).shape
        blocks = torch.randint(0, 256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 124, (count, n, k // 32), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quantization_config": {"quant_method": "mxfp4"}}
    edit_json(tmp_path / "config.json", lambda config: config.update(scheme))

    model = woqgemm.from_pretrained(tmp_path, precision="exact")
    found = weights_of(model)
    assert len(found) == 2 * 4 * 3
    assert all(torch.equal(w.float(), float_weight(expected, name)) for name, w in found.items())
    tiny_models.assert_computes_as(model, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int7"}, "int7"),
        ({"format": "int4", "group_size": 24}, "24"),
        ({"precision": "fast"}, "fast"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
    ],
)
def test_a_bad_option_is_refused_before_any_file_is_read(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        woqgemm.from_pretrained(tmp_path / "absent", **options)


MEASURE = """
import sys, woqgemm

def memory(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) * 1024

woqgemm.from_pretrained(sys.argv[1])  # pays for the imports
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")  # resets the peak
before = memory("VmRSS")
model = woqgemm.from_pretrained(sys.argv[2], "int4")
print(memory("VmHWM") - before, sum(t.nbytes for t in (*model.parameters(), *model.buffers())))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_quantized_model_and_one_float_tensor(tmp_path):
    tiny_models.save(tmp_path / "tiny", tie_word_embeddings=True)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 8192, "head_dim": 128}
    config = tiny_models.build(tie_word_embeddings=True).config
    config.update(sizes | {"num_hidden_layers": 16, "architectures": ["LlamaForCausalLM"]})
    config.save_pretrained(tmp_path / "large")
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(config).named_parameters()
    tensors = {name: torch.ones(p.shape, dtype=torch.bfloat16) for name, p in parameters}
    safetensors.torch.save_file(tensors, tmp_path / "large" / "model.safetensors")

    command = [sys.executable, "-c", MEASURE, tmp_path / "tiny", tmp_path / "large"]
    peak, held = map(int, subprocess.check_output(command).split())
    assert held < 0.27 * sum(tensor.nbytes for tensor in tensors.values())
    assert peak <= 1.25 * held + max(tensor.nbytes for tensor in tensors.values())


@pytest.mark.slow
@torch.no_grad()
def test_real_bert_fills_in_as_its_float_model():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt")
    found = woqgemm.from_pretrained(name)(**inputs).logits
    expected = transformers.AutoModelForMaskedLM.from_pretrained(name)(**inputs).logits
    assert tokenizer.decode(found[0, -3].argmax()) == "paris"
    assert reference.relative_error(found, expected) < 0.05


@pytest.mark.slow
@torch.no_grad()
def test_real_whisper_agrees_with_its_float_model():
    name = "openai/whisper-tiny"
    audio, start = torch.randn(1, 80, 3000) / 4, torch.tensor([[50258, 50259, 50359, 50363]])
    found = woqgemm.from_pretrained(name)(audio, decoder_input_ids=start).logits
    original = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    expected = original(audio, decoder_input_ids=start).logits
    assert torch.equal(found.argmax(-1), expected.argmax(-1))
    assert reference.relative_error(found, expected) < 0.05


@pytest.mark.slow
def test_a_mixture_of_experts_compiles_as_one_graph(tmp_path):
    from woqgemm.inductor import backend

    tiny_models.save(tmp_path, "qwen3_moe", num_hidden_layers=1)
    model = woqgemm.from_pretrained(tmp_path, "int4", group_size=32, precision="exact")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(logits(compiled), logits(model), atol=5e-5, rtol=1e-4)


def test_experts_that_a_file_has_transposed_are_read_one_at_a_time(tmp_path, monkeypatch):
    original, _ = small_configs.save_small_model("qwen3_vl_moe", tmp_path)
    original.save_pretrained(tmp_path, save_original_format=False)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    stacks = {key: t.mT.contiguous() for key, t in tensors.items() if key.endswith("_proj")}
    safetensors.torch.save_file(tensors | stacks, tmp_path / "model.safetensors")
    expected = woqgemm.quantize_model(type(original).from_pretrained(tmp_path)).state_dict()
    monkeypatch.setattr(transformers.core_model_loading.Transpose, "convert", None)
    found = woqgemm.from_pretrained(tmp_path).state_dict()
    assert stacks
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
