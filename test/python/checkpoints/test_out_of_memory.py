"""What does not fit in memory is a MemoryError, or one line, that names it and its option."""

import contextlib
import os
import resource
from pathlib import Path

import pytest
import tiny_models
import torch
from transformers import AutoModelForCausalLM

import woqgemm
from woqgemm.cli.main import main


@contextlib.contextmanager
def little_memory(megabytes):
    """As `ulimit -v`, with this much more than the process has now."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + (megabytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """With an embedding of 128 MB. A small model has been through the same code."""
    folder = tmp_path_factory.mktemp("large")
    tiny_models.save(folder / "small")
    assert main(["quantize", str(folder / "small"), str(folder / "out")]) == 0
    model = tiny_models.build(tie_word_embeddings=True)
    model.config.vocab_size = 1 << 19
    model.lm_head.weight = model.model.embed_tokens.weight = torch.nn.Parameter(
        torch.zeros(1 << 19, 64)
    )
    model.save_pretrained(folder / "float")
    tiny_models.save_tokenizer(folder / "float")
    return folder / "float"


def test_loading(large):
    with pytest.raises(MemoryError, match="model .* did not fit.*--format"), little_memory(100):
        woqgemm.from_pretrained(large)
    config = woqgemm.WoqConfig()
    with pytest.raises(MemoryError, match="did not fit.*--format"), little_memory(100):
        AutoModelForCausalLM.from_pretrained(large, quantization_config=config)


@pytest.mark.parametrize(
    "command", ["quantize OUT", "quantize OUT --export compressed-tensors", "generate"]
)
def test_a_command(large, tmp_path, capsys, command):
    name, *options = command.replace("OUT", str(tmp_path / "out")).split()
    with little_memory(100):
        assert main([name, str(large), *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "the model" in line and "did not fit in memory" in line and not os.listdir(tmp_path)


def test_quantizing_a_model():
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(1, 1)})
    model.head.weight = torch.nn.Parameter(torch.ones(1, 1).expand(1 << 24, 1 << 24))
    with pytest.raises(MemoryError, match="weight of head did not fit.*--format"):
        woqgemm.quantize_model(model)


def test_a_long_prompt():
    sizes = {"max_position_embeddings": 1 << 24, "hidden_size": 1024}
    model = woqgemm.quantize_model(tiny_models.build(**sizes))
    prompt = torch.ones(1, 1 << 20, dtype=torch.int64)
    model.generate(prompt[:, :40], max_new_tokens=2)
    message = "a prompt of 1 x 1048576 tokens and its answer did not fit.*max_new_tokens"
    with pytest.raises(MemoryError, match=message), little_memory(500):
        model.generate(prompt, max_new_tokens=2)
    with pytest.raises(MemoryError, match="call did not fit.*shorter"), little_memory(500):
        model(prompt)


def test_a_long_prompt_for_the_command(tmp_path, capsys, monkeypatch):
    tiny_models.save(tmp_path)
    tiny_models.save_tokenizer(tmp_path)
    look_up = torch.nn.Embedding.forward

    def greedy(module, ids):  # the command reads a prompt in chunks, so it would take minutes
        return look_up(module, ids) if ids.numel() < 50 else torch.empty(1 << 50)

    monkeypatch.setattr(torch.nn.Embedding, "forward", greedy)
    assert main(["generate", str(tmp_path), "-p", "w5 " * 60]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert "a prompt of 60 tokens and its answer did not fit" in line
