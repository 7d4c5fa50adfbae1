"""Saves every format, and whole models: `python make_models.py FOLDER`. A sample never changes.

Run it with test/python and test/python/checkpoints on PYTHONPATH. Expected values are float64
products of the quantized values, or the float model's logits when it is given those values.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import reference
import safetensors.torch
import tiny_models
import torch
from torch import nn

import woqgemm
from woqgemm.cli.main import main as command
from woqgemm.codegen import FORMATS
from woqgemm.models.experts import WoqExperts

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 32, "intermediate_size": 32}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TIED = SMALL | {"tie_word_embeddings": True}
GPT2 = {"vocab_size": 32, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_inner": 32}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
# The kind of model, its sizes, and the options of from_pretrained.
PICKLES = {
    "llama": ("llama", TIED, {"format": "int8"}),
    "mixtral": ("mixtral", SMALL | {"num_local_experts": 2}, {"format": "int4"}),
    "gemma2": ("gemma2", SMALL, {"format": "nf4", "compile": True}),
    "gpt2": ("gpt2", GPT2, {"format": "q8_0"}),
}
FOLDERS = {
    "saved-llama": ("llama", SMALL, {"format": "int8"}),
    "saved-gpt_oss": ("gpt_oss", TIED | {"num_local_experts": 2}, {"format": "q4_0"}),
    "command-llama": ("llama", TIED, {"format": "int4"}),
}


class Layers(nn.ModuleDict):
    def forward(self, x, index, scores):
        ys = {name: self[name](x) for name in FORMATS}
        return ys | {"experts": self["experts"](x, index, scores)}


def save_layers(folder):
    torch.manual_seed(0)
    weights = {name: woqgemm.quantize(torch.randn(3, 64) / 8, name) for name in FORMATS}
    layers = nn.ModuleDict({n: woqgemm.WoqLinear(w, torch.randn(3)) for n, w in weights.items()})
    parts = [woqgemm.quantize(torch.randn(s) / 8, "nf4") for s in [(16, 64), (16, 64), (64, 16)]]
    layers["experts"] = WoqExperts([part.pack() for part in parts])
    x, _, scores = inputs = torch.randn(3, 64), torch.zeros(3, 1).long(), torch.rand(3, 1)
    expected = {name: reference.linear(x, w, layers[name].bias) for name, w in weights.items()}
    hidden = nn.functional.silu(reference.linear(x, parts[0])) * reference.linear(x, parts[1])
    expected["experts"] = reference.linear(hidden, parts[2]) * scores

    torch.save((inputs, expected), folder / "layers-expected.pt")
    torch.save(layers, folder / "layers.pt")
    torch.save(layers.state_dict(), folder / "state_dict.pt")
    safetensors.torch.save_file(layers.state_dict(), folder / "state_dict.safetensors")
    program = torch.export.export(Layers(layers), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    torch.export.save(program, folder / "program.pt2")


def float64_logits(model, original):
    original.double().set_experts_implementation("eager")
    for name, values in tiny_models.weights_of(model).items():
        tiny_models.float_weight(original, name).copy_(values)
    return tiny_models.logits(original).double()


def save_models(folder):
    expected = {}
    for name, (kind, sizes, options) in (PICKLES | FOLDERS).items():
        original = tiny_models.save(name, kind, **sizes)
        model = woqgemm.from_pretrained(name, **options)
        if name.startswith("command"):
            command(["quantize", name, str(folder / name), "--format", options["format"]])
            model = woqgemm.from_pretrained(folder / name)
        elif name in FOLDERS:
            model.save_pretrained(folder / name)
        else:
            prompt = tiny_models.TOKENS[:1, :5]
            result = model.generate(prompt, max_new_tokens=4, return_dict_in_generate=True)
            expected[f"{name}.tokens"] = result.sequences
            torch.save(model, folder / f"{name}.pt")
            if name == "llama":
                torch.save(result.past_key_values, folder / "llama-cache.pt")
            if name == "mixtral":
                torch.save(model.state_dict(), folder / "mixtral-state_dict.pt")
        expected[name] = float64_logits(model, original)
    safetensors.torch.save_file(expected, folder / "models-expected.safetensors")


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir()
    save_layers(out)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        save_models(out)
