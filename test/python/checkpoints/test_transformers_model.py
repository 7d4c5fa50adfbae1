"""A quantized model is an ordinary transformers model: how it loads, and what its methods give."""

import copy
import gc
import io
import json
import pickle
import sys
import weakref
from pathlib import Path

import gguf_writer
import pytest
import reference
import safetensors.torch
import tiny_models
import torch
import transformers
from tiny_models import TOKENS, VOCAB, edit_json, logits, weights_of
from transformers import AutoModelForCausalLM

import woqgemm
from woqgemm import WoqConfig, WoqLinear


@pytest.fixture(params=["loaded", "converted"])
def quantized(request, tmp_path):
    """Gives the model of a folder, quantized while loading or afterwards."""

    def quantize(format="int8", auto=AutoModelForCausalLM, dtype=None, **options):
        if request.param == "loaded":
            config = WoqConfig(format, **options)
            return auto.from_pretrained(tmp_path, quantization_config=config, dtype=dtype)
        return woqgemm.quantize_model(
            auto.from_pretrained(tmp_path, dtype=dtype), format, **options
        )

    return quantize


def assert_near(model, original, error=0.03):
    assert reference.relative_error(logits(model), logits(original).double()) < error


@pytest.mark.parametrize("format", reference.FORMATS)
def test_woq_config_gives_the_bits_of_from_pretrained(tmp_path, quantized, format):
    tiny_models.save(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    expected = woqgemm.from_pretrained(tmp_path, format, skip="k_proj")
    assert torch.equal(logits(quantized(format, skip="k_proj")), logits(expected))


def test_other_options_go_to_transformers(tmp_path):
    tiny_models.build().save_pretrained(tmp_path / "inner", variant="v2", max_shard_size="100KB")
    model, report = woqgemm.from_pretrained(
        tmp_path,
        subfolder="inner",
        variant="v2",
        dtype="bfloat16",
        device_map="cpu",
        attn_implementation="eager",
        local_files_only=True,
        use_cache=False,
        output_loading_info=True,
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert not any(report.values())
    with pytest.raises(ValueError, match="CPU only"):
        woqgemm.from_pretrained(tmp_path / "inner", variant="v2", device_map={"": "disk"})


def test_woq_config_loads_no_pickle_and_makes_nothing_up(tmp_path, monkeypatch):
    model, options = tiny_models.save(tmp_path), {"quantization_config": WoqConfig()}
    with pytest.raises(ValueError, match="score.weight is missing"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    edit_json(tmp_path / "config.json", lambda config: config.pop("dtype"))
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ValueError, match="pytorch_model.bin: pickled weights"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)


def test_a_tensor_that_is_missing_among_rearranged_ones_is_refused(tmp_path):
    tiny_models.save(tmp_path, "nomic_bert")
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del tensors[next(key for key in tensors if "Wqkv" in key)]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="q_proj.weight is missing"):
        woqgemm.from_pretrained(tmp_path)


def test_falcons_layers_are_quantized(tmp_path, quantized):
    original = tiny_models.save(tmp_path, "falcon")
    model = quantized()
    assert len(weights_of(model)) == 9
    assert_near(model, original)


def test_a_t5_uses_a_head_of_its_own(tmp_path, quantized):
    original = tiny_models.build("t5")
    original.lm_head.weight = torch.nn.Parameter(torch.randn(VOCAB, 64))
    original.save_pretrained(tmp_path)
    model = quantized(auto=transformers.AutoModelForSeq2SeqLM)
    model.tie_weights()
    assert_near(model, original)


def test_a_float16_t5_keeps_wo_in_fp32(tmp_path, quantized):
    original, auto = tiny_models.build("t5"), transformers.AutoModelForSeq2SeqLM
    for name, parameter in original.named_parameters():
        parameter.data *= 1e5 if name.endswith("wo.weight") else 1
    original.save_pretrained(tmp_path)
    expected = auto.from_pretrained(tmp_path, dtype=torch.float16)
    assert_near(quantized(auto=auto, dtype=torch.float16), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_generation_settings_in_config_json_hold(tmp_path, encoding):
    tiny_models.save(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    settings = {"num_beams": 3, "forced_bos_token_id": 7, "eos_token_id": [2, 5]}
    values = json.loads((tmp_path / "config.json").read_text()) | settings
    (tmp_path / "config.json").write_text(json.dumps(values), encoding=encoding)
    found = woqgemm.from_pretrained(tmp_path).generation_config
    assert {key: getattr(found, key) for key in settings} == settings


def test_shards_under_autogptqs_names_load(tmp_path):
    folder = tiny_models.copy_fixture("gptq_v2", tmp_path)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    stem, homes = "gptq_model-4bit-128g", {}
    for i in (0, 1):
        file = f"{stem}-0000{i + 1}-of-00002.safetensors"
        safetensors.torch.save_file(dict(list(tensors.items())[i::2]), folder / file)
        homes |= dict.fromkeys(list(tensors)[i::2], file)
    (folder / "model.safetensors").unlink()
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    expected = logits(woqgemm.from_pretrained(tiny_models.FIXTURES / "gptq_v2"))
    assert torch.equal(logits(woqgemm.from_pretrained(folder)), expected)


def test_a_stale_index_beside_a_whole_file_is_passed_over(tmp_path):
    original = tiny_models.save(tmp_path)
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_near(woqgemm.from_pretrained(tmp_path), original)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_float_gguf_with_experts_loads_in_float_when_all_is_skipped(tmp_path, kind):
    original = tiny_models.build(kind)
    gguf_writer.write(tmp_path / "m.gguf", original, "F32")
    model = woqgemm.from_pretrained(tmp_path / "m.gguf", skip="*")
    assert not weights_of(model)
    assert_near(model, original, 1e-4)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "generation_config.json"])
def test_an_unreadable_file_is_not_called_missing(tmp_path, monkeypatch, name):
    tiny_models.save(tmp_path)
    open_file = Path.open

    def refusing(path, *args, **options):  # root may read a file of any mode
        if path.name == name:
            raise PermissionError(13, "Permission denied", str(path))
        return open_file(path, *args, **options)

    monkeypatch.setattr(Path, "open", refusing)
    with pytest.raises(PermissionError, match=name):
        woqgemm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("terminal", "enabled"), [(True, True), (True, False), (False, True)], ids=str
)
def test_progress_is_shown_on_a_terminal_if_transformers_shows_its_own(
    tmp_path, monkeypatch, terminal, enabled
):
    tiny_models.save(tmp_path)
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", enabled)
    woqgemm.from_pretrained(tmp_path)
    assert bool(stream.getvalue()) == (terminal and enabled)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "mixtral"])
def test_counts_and_dequantizing(tmp_path, quantized, kind):
    original = tiny_models.save(tmp_path, kind)
    model = quantized("int4", group_size=32, precision="exact")
    for ours, theirs in ((model, original), (model.base_model, original.base_model)):
        for options in ({}, {"exclude_embeddings": True}):
            assert ours.num_parameters(**options) == theirs.num_parameters(**options)
    assert model.get_memory_footprint() < original.get_memory_footprint() / 2
    expected = logits(model)
    model.dequantize()
    assert [type(m) for m in model.modules()] == [type(m) for m in original.modules()]
    assert model.num_parameters() == original.num_parameters()
    model.save_pretrained(tmp_path / "float")
    found = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "float"))
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [40, VOCAB + 7])
@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", False), ("bert", True)])
def test_resizing_keeps_the_old_tokens(tmp_path, quantized, kind, tied, size):
    tiny_models.save(tmp_path, kind, tie_word_embeddings=tied)
    auto = transformers.BertForMaskedLM if kind == "bert" else AutoModelForCausalLM
    model = quantized(auto=auto, precision="exact")
    before = logits(model)
    model.resize_token_embeddings(size)
    after = logits(model)
    assert after.shape[-1] == model.config.vocab_size == size
    torch.testing.assert_close(after[..., :VOCAB], before[..., :size], atol=1e-5, rtol=0)
    assert model(torch.tensor([[size - 1]])).logits.isfinite().all()
    model.save_pretrained(tmp_path / "resized")
    assert torch.equal(logits(woqgemm.from_pretrained(tmp_path / "resized")), after)


@pytest.mark.parametrize("skip", [(), "embed_tokens"])
def test_methods_that_should_change_nothing(tmp_path, quantized, skip):
    tiny_models.save(tmp_path, tie_word_embeddings=True)
    model = quantized("int4", skip=skip)
    expected = logits(model)
    model.tie_weights()
    model.init_weights()
    model.set_input_embeddings(model.get_input_embeddings())
    model.set_output_embeddings(model.get_output_embeddings())
    model.resize_token_embeddings(VOCAB)
    model.requires_grad_(True).cpu().float().to("cpu").eval()
    model.load_state_dict(model.state_dict())
    tied = model.get_input_embeddings().weight is model.get_parameter("lm_head.weight")
    assert tied == (not skip)
    assert model.num_parameters() == tiny_models.build(tie_word_embeddings=True).num_parameters()
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(same), expected)
        assert same.num_parameters.module() is same
    assert logits(model.half()).dtype == model.dtype == torch.float16


def test_a_new_embedding_is_tied_to_the_head(tmp_path, quantized):
    original = tiny_models.save(tmp_path, tie_word_embeddings=True)
    model, embedding = quantized(), torch.nn.Embedding(VOCAB, 64)
    for each in (model, original):
        each.set_input_embeddings(embedding)
        each.tie_weights()
    assert isinstance(model.lm_head, WoqLinear)
    assert_near(model, original)


def test_gradients_reach_the_embeddings_with_checkpointing(tmp_path, quantized):
    original = tiny_models.save(tmp_path, tie_word_embeddings=True)
    model = quantized()
    for each in (model, original):
        each.gradient_checkpointing_enable()
        each.enable_input_require_grads()
        each.train()(TOKENS, labels=TOKENS).loss.backward()
    found, expected = (m.model.layers[0].input_layernorm.weight.grad for m in (model, original))
    assert reference.relative_error(found, expected.double()) < 0.05


def test_the_weights_are_freed_with_the_model(tmp_path, quantized):
    original = tiny_models.save(tmp_path)
    assert quantized().num_parameters() == original.num_parameters()
    model = quantized().half().train()  # of models that nothing else holds
    assert model.dtype == torch.float16 and model.num_parameters() == original.num_parameters()
    gc.collect()
    weight = weakref.ref(model.lm_head.packed)
    del model
    assert weight() is None


@pytest.mark.parametrize("kind", ["mixtral", "t5"])
def test_the_other_methods_do_as_in_the_float_model(tmp_path, quantized, kind):
    original = tiny_models.save(tmp_path, kind, tie_word_embeddings=True)
    model = quantized(auto=type(original), precision="exact")
    expected = logits(model)
    calls = {
        "add_model_tags": ["tag"],
        "can_generate": [],
        "get_correct_attn_implementation": [None],
        "get_correct_experts_implementation": [None],
        "get_expanded_tied_weights_keys": [True],
        "get_experts_implementation": [],
        "set_experts_implementation": ["eager"],
        "set_attn_implementation": ["eager"],
        "gradient_checkpointing_enable": [],
        "gradient_checkpointing_disable": [],
        "enable_input_require_grads": [],
        "disable_input_require_grads": [],
        "initialize_weights": [],
        "post_init": [],
        "is_backend_compatible": [],
        "warn_if_padding_and_no_attention_mask": [TOKENS, None],
    }
    for name, arguments in calls.items():
        assert getattr(model, name)(*arguments) == getattr(original, name)(*arguments), name
    for name in ("device", "dtype", "is_gradient_checkpointing", "supports_tp_plan"):
        assert getattr(model, name) == getattr(original, name), name
    for each in (model, original):
        each.set_decoder(each.get_decoder())
    assert type(model.get_encoder()) is type(original.get_encoder())
    assert model.retrieve_modules_from_names(["lm_head.weight"]) == [model.lm_head]
    head = model.get_parameter_or_buffer("lm_head.weight")
    assert reference.relative_error(head, original.lm_head.weight.detach().double()) < 0.01
    torch.testing.assert_close(logits(model), expected, atol=5e-5, rtol=1e-4)
    assert logits(model.bfloat16()).dtype == torch.bfloat16


def test_position_embeddings_are_resized(tmp_path, quantized):
    config = transformers.DistilBertConfig(vocab_size=VOCAB, dim=48, hidden_dim=64, n_layers=1)
    transformers.DistilBertForMaskedLM(config).save_pretrained(tmp_path)
    model = quantized(auto=transformers.DistilBertForMaskedLM)
    expected = logits(model)
    model.resize_position_embeddings(600)
    assert len(model.get_position_embeddings().weight) == 600
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_a_model_runs_at_bf16_precision_by_default_and_keeps_its_dtype(tmp_path, quantized, dtype):
    original = tiny_models.save(tmp_path, "mixtral")
    for model in (quantized(dtype=dtype), woqgemm.from_pretrained(tmp_path, dtype=dtype)):
        assert {m.precision for m in model.modules() if hasattr(m, "packed")} == {"bf16"}
        assert logits(model).dtype == model.dtype == dtype
    assert WoqLinear(woqgemm.quantize(original.lm_head.weight)).precision == "auto"


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "gpt2"])
def test_a_pickle_names_only_the_modules_and_the_config(tmp_path, quantized, kind):
    tiny_models.save(tmp_path, kind)
    model, names = quantized(), set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.update([name] if module.startswith("woqgemm") else [])
            return super().find_class(module, name)

    logits(model)
    again = Noting(io.BytesIO(pickle.dumps(model))).load()
    assert names <= {"WoqLinear", "WoqEmbedding", "WoqExperts", "WoqConfig", "bind_forward"}
    assert torch.equal(logits(again), logits(model))
    again.save_pretrained(tmp_path / "again")
    reopened = woqgemm.from_pretrained(tmp_path / "again")
    torch.testing.assert_close(weights_of(reopened), weights_of(model), atol=0, rtol=0)
