import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from checkpoints import tiny_models

from woqgemm.bench.model import llama_cpp, race, seeded, torch_models, worker
from woqgemm.bench.model.request import SHAPES, TOKENS_A_TURN, TURNS, Request
from woqgemm.cli.main import main
from woqgemm.measuring.timing import Unavailable

PEERS_DIR = Path(os.environ.get("WOQGEMM_PEERS_DIR", ".deps/peers"))
TINY = Request(
    model="tiny",
    config=SHAPES["tiny"],
    is_seeded=True,
    gguf=None,
    format=None,
    group_size="auto",
    dtype="float32",
    precision="auto",
    threads=torch.get_num_threads(),
    prompt_tokens=8,
    peers_dir=PEERS_DIR,
)
TINY_EXPERTS = SHAPES["qwen3-moe-3b"] | SHAPES["tiny"] | {"model_type": "qwen3_moe"}
TINY_EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def weight_count(shape):
    return sum(np.prod(size) for _, size in seeded.matrices(SHAPES[shape]))


def test_the_seeded_shapes_have_the_weights_that_they_are_named_for():
    assert weight_count("llama-3.2-1b") + 33 * 2048 == 1_235_814_400
    assert round(weight_count("qwen3-moe-3b") / 1e9) == 3


@pytest.mark.parametrize(
    ("file_type", "kinds"),
    [("q8_0", {"Q8_0": 15}), ("q4_0", {"Q4_0": 15}), ("q4_k", {"Q4_K": 12, "Q6_K": 3})],
)
def test_a_seeded_file_has_its_types_and_keeps_the_size_of_x(tmp_path, file_type, kinds):
    seeded.write_gguf(tmp_path / "m.gguf", TINY.config, file_type)
    matrices = [t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if len(t.shape) == 2]
    assert Counter(t.tensor_type.name for t in matrices) == kinds
    for t in matrices[1:]:
        variance = np.square(gguf.dequantize(t.data, t.tensor_type)).sum(-1).mean()
        assert variance == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("config", "read"), [(TINY.config, 3), (TINY_EXPERTS, 2 * 3)], ids=["dense", "experts"]
)
def test_a_turn_decodes_one_token_a_step_behind_the_prompt(tmp_path, config, read):
    seeded.write_gguf(path := tmp_path / "m.gguf", config, "q8_0")
    ours, lengths = torch_models.Ours(replace(TINY, model=str(path), config=config), False), []
    embedding = ours._model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1]))
    assert min(ours.prefill([[5, 9, 2]]), ours.decode([7]), ours.decode([8])) > 0
    assert lengths == [3] + [1] * 2 * (1 + TOKENS_A_TURN)
    weights = 256 * (512 + 2 * (256 + 64 + 64 + 256 + read * 256))
    assert ours.token_bytes == pytest.approx(weights * 34 / 32, rel=0.03)


def test_a_peer_that_cannot_run_says_why(tmp_path):
    with pytest.raises(Unavailable, match="`make peers` builds it"):
        llama_cpp.LlamaCpp(replace(TINY, peers_dir=tmp_path), True, True)
    with pytest.raises(Unavailable, match="per-channel int8 only"):
        torch_models.Torchao(replace(TINY, format="int4"))


class Scripted(race.Entrant):
    def call(self, function):
        self.processes.append((self.name, function))
        seconds = {worker.prefill: 2.0, worker.decode: 0.01}.get(function)
        return [5e8 if seconds is None else seconds * (1 if self.is_ours else 4)]


def test_contenders_take_turns_within_their_capacity():
    log = []
    entrants = [Scripted(name, "", TINY, processes=log) for name in ("woqgemm", "peer")]
    entrants[0].token_bytes = 90
    race.race(entrants, 2)
    prefills = [name for name, function in log if function is worker.prefill]
    assert prefills == ["woqgemm", "peer", "peer", "woqgemm"]
    assert sum(name == "woqgemm" for name, _ in log) == 2 * (1 + TURNS)
    assert TINY.capacity == 8 + 1 + TURNS * (1 + TOKENS_A_TURN)
    ours, peer = (" ".join(line.split()) for line in race.describe(entrants, 10_000)[1:])
    assert ours == "woqgemm 4.0 ±0% 4.00x 100.0 ±0% 4.00x 90% 500 MB"
    assert peer == "peer 1.0 ±0% 1.00x 25.0 ±0% 1.00x 500 MB"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model tiny --layers 0", "--layers is 0"),
        ("--model tiny --prompt-tokens -1", "--prompt-tokens is -1"),
        ("--model tiny --prompt-tokens 2040", "the model takes 2048"),
        ("--model some/name --layers 2", "--layers is for the seeded models"),
        ("--model tiny 64x64", "cannot be combined with shapes"),
        ("--model tiny --peers aten", "aten runs no whole model"),
        ("--model tiny --clients 1", "--clients is 1"),
        ("--model tiny --ranks 3 --threads 2", "only 2 threads to share"),
        ("--layers 2", "need --model"),
    ],
)
def test_a_bad_request_is_refused_at_once(capsys, options, message):
    assert main(["bench", *options.split()]) == 2
    assert message in capsys.readouterr().err


def rows_of(capsys, options):
    assert main(["bench", "--prompt-tokens=8", "--min-rounds=1", *options.split()]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_a_whole_race(capsys):
    out = rows_of(capsys, "--model tiny --peers ggml,dense --ranks 2 --threads 2")
    for name in ("woqgemm, eager", "woqgemm, compile=True", "woqgemm, 2 ranks", "float32, eager"):
        assert re.search(rf"{name}  .*x .*x .* MB", out), out
    built = (PEERS_DIR / "libwoq_peer_llama.so").exists()
    assert re.search(r"llama.cpp .* seeded-q8_0.gguf" if built else "MISSING llama.cpp", out)


@pytest.mark.slow
def test_a_race_of_clients(capsys):
    out = rows_of(capsys, "--model tiny --format q4_k --peers none --clients 3")
    assert re.search(r"woqgemm, 1 client .*±.*±.*\n *woqgemm, 3 clients .*±.*±", out), out


@pytest.mark.slow
def test_a_race_of_encoders(capsys, tmp_path):
    tiny_models.save(tmp_path, "bert")
    out = rows_of(capsys, f"--model {tmp_path} --peers dense")
    assert "32 x 8 tokens" in out
    assert re.search(r"woqgemm, compile=True .*x", out), out
