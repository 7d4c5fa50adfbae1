"""PEFT's adapters on quantized models: loaded, trained and merged."""

import copy
import subprocess
import sys
import weakref

import peft
import pytest
import reference
import tiny_models
import torch
from tiny_models import TOKENS, logits, weights_of
from transformers import AutoModelForCausalLM

import woqgemm

TARGETS = {
    "llama": ["q_proj", "v_proj", "down_proj"],
    "gpt2": ["c_attn", "c_proj"],
    "qwen3_moe": [],
}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def tuned(folder, kind="llama", **options):
    """A float model with an adapter that changes its logits by much more than int8 does."""
    base = tiny_models.save(folder / "base", kind, tie_word_embeddings=True)
    base.name_or_path = str(folder / "base")
    before, options = logits(base), {"target_modules": TARGETS[kind]} | options
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options)).eval()
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    assert reference.relative_error(before, logits(model).double()) > 0.2
    return model


def assert_near(model, expected):
    assert reference.relative_error(logits(model), logits(expected).double()) < 0.04


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "up_proj"]}),
    ],
)
def test_an_adapter_loads_merges_and_saves(tmp_path, kind, options):
    expected = tuned(tmp_path, kind, **options)
    base = woqgemm.from_pretrained(tmp_path / "base")
    layers = weights_of(base).keys()
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_near(model, expected)
    merged = model.merge_and_unload(safe_merge=kind == "gpt2")
    assert weights_of(merged).keys() == layers
    assert_near(merged, expected.merge_and_unload())
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(woqgemm.from_pretrained(tmp_path / "merged")), logits(merged))


def test_merging_into_4_bits_keeps_the_change(tmp_path):
    tuned(tmp_path)
    base = woqgemm.from_pretrained(tmp_path / "base", "4bit")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    expected = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="becomes int8"):
        assert_near(model.merge_and_unload(), expected)


def test_transformers_own_methods_for_adapters(tmp_path):
    expected = tuned(tmp_path)
    model = woqgemm.from_pretrained(tmp_path / "base")
    plain = logits(model)
    model.load_adapter(str(tmp_path / "adapter"))
    assert_near(model, expected)
    model.save_pretrained(tmp_path / "again")
    model.disable_adapters()
    assert torch.equal(logits(model), plain)
    model.enable_adapters()
    config = woqgemm.WoqConfig()
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again", quantization_config=config)
    assert torch.equal(logits(again), logits(model))
    model.add_adapter(peft.LoraConfig(target_modules=["k_proj"]), "new")
    model.set_adapter("new")
    assert model.active_adapters() == ["new"] and len(model.get_adapter_state_dict()) == 4
    model.delete_adapter(["default", "new"])
    assert torch.equal(logits(model), plain)


def test_quantize_model_leaves_adapters_in_float(tmp_path):
    expected = tuned(tmp_path)
    model = woqgemm.quantize_model(copy.deepcopy(expected))
    assert model.get_nb_trainable_parameters()[0] == expected.get_nb_trainable_parameters()[0]
    assert len(weights_of(model)) == 15 and not any("lora" in name for name in weights_of(model))
    assert_near(model, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_lowers_the_loss_and_leaves_the_base_quantized(tmp_path, dtype):
    tiny_models.save(tmp_path, tie_word_embeddings=True)
    base = woqgemm.from_pretrained(tmp_path, "int4", dtype=dtype)
    before = list(weights_of(base).values())
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert all(torch.equal(*pair) for pair in zip(weights_of(model).values(), before, strict=True))


@pytest.mark.filterwarnings("ignore:.*becomes int8")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int8", {}),
        ("4bit", {}),
        ("int8", {"use_dora": True}),
        ("int4", {"target_modules": ["embed_tokens"]}),
    ],
)
def test_unmerging_gives_back_the_bytes_that_were_there(tmp_path, format, options, dtype):
    tuned(tmp_path, **options)
    base = woqgemm.from_pretrained(tmp_path / "base", format, dtype=dtype)
    layers = [layer for layer in base.modules() if isinstance(layer, woqgemm.WoqLinear)]
    before = [layer.packed.clone() for layer in layers]
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    for safe in (False, True, False):
        model.merge_adapter(safe_merge=safe)
        assert not all(map(torch.equal, before, (layer.packed for layer in layers)))
        model.unmerge_adapter()
        assert all(map(torch.equal, before, (layer.packed for layer in layers)))


def test_unloading_frees_the_weights_from_before_the_merge(tmp_path):
    tuned(tmp_path)
    base = woqgemm.from_pretrained(tmp_path / "base")
    earlier = weakref.ref(base.model.layers[0].self_attn.q_proj.packed)
    peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    assert earlier() is None


def test_a_module_to_save_is_trained_whole(tmp_path):
    tiny_models.save(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "mlp"])
    model = peft.get_peft_model(woqgemm.from_pretrained(tmp_path), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.lm_head.modules_to_save.default.weight.grad.any()
    assert model.get_decoder().layers[0].mlp.modules_to_save.default.up_proj.weight.grad.any()


@pytest.mark.filterwarnings("ignore:.*tie", "ignore:.*held in float")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        (
            "qwen3_moe",
            {"lora_alpha": 16, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_what_an_adapter_holds_by_parameter_is_loaded(tmp_path, kind, options):
    expected = tuned(tmp_path, kind, **options)
    base = woqgemm.from_pretrained(tmp_path / "base", skip="self_attn")  # or a routing may change
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_near(model, expected)
    merged = model.merge_and_unload()
    assert_near(merged, expected)
    has_embedding = any(key.startswith("model.embed_tokens.") for key in merged.state_dict())
    assert has_embedding == (kind == "llama")  # which is no longer tied
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(woqgemm.from_pretrained(tmp_path / "merged")), logits(merged))


def test_a_model_saved_over_an_adapter_loads_without_it(tmp_path):
    tuned(tmp_path)
    base = woqgemm.from_pretrained(tmp_path / "base")
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(tmp_path / "adapter")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(again), logits(merged))
    assert (tmp_path / "adapter" / "adapter_config.json.old").exists()


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["woqgemm, peft", "peft, woqgemm"])
def test_either_may_be_imported_first(imports):
    code = f"import {imports}; peft.utils.ModulesToSaveWrapper.update.__wrapped__"
    subprocess.run([sys.executable, "-c", code], check=True)
