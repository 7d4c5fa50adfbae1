"""What stored/make_models.py saved with an earlier release: every format, and whole models."""

import copy
import io
import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from packaging.version import Version
from tiny_models import logits

import woqgemm
from woqgemm.models.experts import WoqExperts

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(path.parent for path in STORED.glob("*/models-expected.safetensors"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def unpickle(path):
    return torch.load(path, weights_only=False)


def unpickle_model(path):
    """It holds transformers' own objects, which an earlier release of that library may lack."""
    written = json.loads((path.parent / "saved-llama/config.json").read_text())[
        "transformers_version"
    ]
    if Version(transformers.__version__) < Version(written):
        pytest.skip(f"transformers {written} pickled it")
    return unpickle(path)


def stored(folder, name):
    return safetensors.torch.load_file(folder / "models-expected.safetensors")[name]


def assert_outputs(folder, run):
    inputs, expected = torch.load(folder / "layers-expected.pt")
    assert len(expected) > 20
    for name, values in expected.items():
        found = run(name, inputs if name == "experts" else inputs[:1])
        torch.testing.assert_close(found.double(), values, rtol=1e-5, atol=1e-5)


def assert_logits(folder, name, model):
    torch.testing.assert_close(logits(model).double(), stored(folder, name), atol=5e-5, rtol=1e-4)


def test_there_are_samples():
    assert "78b911b" in [folder.name for folder in RELEASES]


def test_pickled_layers_of_every_format(folder):
    layers = unpickle(folder / "layers.pt")
    assert_outputs(folder, lambda name, inputs: layers[name](*inputs))


@pytest.mark.parametrize("file", ["state_dict.pt", "state_dict.safetensors"])
def test_a_state_dict_of_every_format(folder, file):
    state, layers = torch.load(folder / file), torch.nn.ModuleDict()
    for name in {key.partition(".")[0] for key in state} - {"experts"}:
        layers[name] = woqgemm.WoqLinear(woqgemm.quantize(torch.ones(3, 64), name), torch.ones(3))
    shapes = [(16, 64), (16, 64), (64, 16)]
    layers["experts"] = WoqExperts([woqgemm.quantize(torch.ones(s), "nf4").pack() for s in shapes])
    layers.load_state_dict(state)
    assert_outputs(folder, lambda name, inputs: layers[name](*inputs))


def test_an_exported_program_of_every_format(folder):
    inputs, _ = torch.load(folder / "layers-expected.pt")
    outputs = torch.export.load(folder / "program.pt2").module()(*inputs)
    assert_outputs(folder, lambda name, _: outputs[name])


@pytest.mark.parametrize("name", ["saved-llama", "saved-gpt_oss", "command-llama"])
def test_a_checkpoint(folder, name):
    assert_logits(folder, name, woqgemm.from_pretrained(folder / name, precision="exact"))


# gemma2 was loaded with compile=True.
@pytest.mark.parametrize(
    "name", ["llama", "mixtral", "gpt2", pytest.param("gemma2", marks=pytest.mark.slow)]
)
def test_a_pickled_model_runs_generates_and_saves(folder, name, tmp_path):
    model, tokens = unpickle_model(folder / f"{name}.pt"), stored(folder, f"{name}.tokens")
    assert_logits(folder, name, model)
    assert torch.equal(model.generate(tokens[:, :5], max_new_tokens=4), tokens)
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    reopened = woqgemm.from_pretrained(tmp_path, precision="exact")
    for same in (unpickle(io.BytesIO(file.getvalue())), copy.deepcopy(model), reopened):
        assert_logits(folder, name, same)
        assert same.num_parameters() == model.num_parameters()
    assert_logits(folder, name, model.dequantize())


def test_a_models_state_dict_with_experts(folder):
    config = unpickle_model(folder / "mixtral.pt").config
    del config.quantization_config
    blank = type(unpickle_model(folder / "mixtral.pt"))(config).eval()
    model = woqgemm.quantize_model(blank, "int4", precision="exact")
    model.load_state_dict(torch.load(folder / "mixtral-state_dict.pt"))
    assert_logits(folder, "mixtral", model)


def test_a_pickled_cache_continues_its_text(folder):
    model, tokens = unpickle_model(folder / "llama.pt"), stored(folder, "llama.tokens")
    cache = unpickle(folder / "llama-cache.pt")
    assert cache.get_seq_length() == tokens.shape[1] - 1
    with torch.no_grad():
        found = model(tokens[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(found, model(tokens).logits[:, -1:], atol=5e-5, rtol=1e-4)
    cache = unpickle(folder / "llama-cache.pt")
    longer = model.generate(tokens, past_key_values=cache, max_new_tokens=3)
    assert torch.equal(longer, model.generate(tokens, max_new_tokens=3))


def test_an_adapter_whose_whole_modules_were_saved_quantized(folder):

    model = peft.PeftModel.from_pretrained(unpickle_model(folder / "llama.pt"), folder / "adapter")
    expected = safetensors.torch.load_file(folder / "adapter/expected.safetensors")["logits"]
    assert not torch.allclose(expected.double(), stored(folder, "llama"), atol=1e-2)
    torch.testing.assert_close(logits(model), expected, atol=5e-5, rtol=1e-4)
