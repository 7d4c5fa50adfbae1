import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from checkpoints import llama_oracle, tiny_models

import woqgemm
from woqgemm.bench.model import command, llama_cpp, race, seeded, torch_models, worker
from woqgemm.bench.model.request import TOKENS_A_TURN, TURNS, Request
from woqgemm.bench.model.shapes import SHAPES
from woqgemm.cli.main import main
from woqgemm.measuring.timing import Unavailable

PEERS_DIR = Path(os.environ.get("WOQGEMM_PEERS_DIR", ".deps/peers"))
TINY = Request(
    model="tiny",
    config=SHAPES["tiny"].config,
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
TINY_EXPERTS = SHAPES["qwen3-moe-3b"].config | TINY.config | {"model_type": "qwen3_moe"}
TINY_EXPERTS |= {"tie_word_embeddings": False}
TINY_EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    ("name", "changes", "count"),
    [
        ("llama-3.2-1b", {}, 1_235_814_400),
        ("qwen3-0.6b", {}, 596_049_920),
        ("qwen3.5-0.8b", {}, 752_393_024),
        ("gemma-3-1b", {}, 999_885_952),
        ("phi-3-mini", {}, 3_821_079_552),
        ("gpt-oss", {"num_hidden_layers": 24}, 20_914_757_184),
    ],
)
def test_a_seeded_shape_has_the_weights_of_its_namesake(name, changes, count):
    places = seeded.layout_of(SHAPES[name].config | changes).places
    assert sum(np.prod(place.shape) for place in places.values()) == count


def shrunk(name):
    """With a layer of every kind."""
    config = SHAPES[name].config | TINY.config | {"num_hidden_layers": 6}
    config |= {key: SHAPES[name].config[key] for key in ("model_type", "tie_word_embeddings")}
    small = {"num_experts": 8, "num_local_experts": 4, "moe_intermediate_size": 256}
    small |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "sliding_window": 16}
    return config | {key: small[key] for key in small if key in config} | {"pad_token_id": None}


@pytest.mark.parametrize("name", SHAPES)
def test_a_seeded_file_is_its_shape_and_keeps_activations_in_range(tmp_path, name):
    seeded.write_gguf(path := tmp_path / "m.gguf", shrunk(name), SHAPES[name].file_type)
    model, dense = woqgemm.from_pretrained(path), seeded.dense(shrunk(name), torch.float32)
    assert type(model) is type(dense)
    for field in ("layer_types", "sliding_window", "tie_word_embeddings", "num_experts_per_tok"):
        assert getattr(model.config, field, None) == getattr(dense.config, field, None)
    for each in (model, dense):
        with torch.no_grad():
            states = each(tiny_models.TOKENS, output_hidden_states=True).hidden_states
        assert all(0.5 < state.std() < 30 for state in states)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SHAPES, "lfm2", "granite", "mistral", "qwen2", "mixtral"])
def test_llama_cpp_computes_the_same_seeded_model(tmp_path, name):
    """To within the 8 bits of its activations."""
    config = shrunk(name) if name in SHAPES else TINY.config | {"model_type": name}
    config |= (
        {"layer_types": ["conv", "full_attention"], "intermediate_size": 768}
        if name == "lfm2"
        else {}
    )
    file_type = SHAPES[name].file_type if name in SHAPES else "q4_0"
    seeded.write_gguf(path := tmp_path / "m.gguf", config, file_type)
    theirs = llama_oracle.last_logits(path, tiny_models.TOKENS[0].tolist(), config["vocab_size"])
    ours = tiny_models.logits(woqgemm.from_pretrained(path))[0, -1]
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_with_no_option_the_model_is_loaded_with_none(monkeypatch):
    calls = []

    def load(*arguments, **options):
        calls.append((Path(arguments[0]).name, arguments[1:], options))
        return woqgemm.from_pretrained(*arguments)

    def make_here(entrants):
        for entrant in entrants:
            torch_models.Ours(entrant.request, *entrant.arguments)
        raise ValueError("nothing is timed")

    monkeypatch.setattr(torch_models, "from_pretrained", load)
    monkeypatch.setattr(command, "prepared", make_here)
    for options in ([], ["--dtype=bf16", "--precision=int8", "--format=q4_0"]):
        main(["bench", "--model=tiny", "--peers=none", *options])
    assert calls == [
        ("seeded-q8_0.gguf", (), {}),
        ("seeded-q4_0.gguf", (), {"dtype": torch.bfloat16, "precision": "int8"}),
    ]


def test_a_seeded_file_can_be_kept(tmp_path):
    assert main(["bench", "--model=tiny", "--layers=1", f"--save={tmp_path / 'm.gguf'}"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]
    assert woqgemm.from_pretrained(tmp_path / "m.gguf").config.num_hidden_layers == 1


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
        ("--model some/name --save m.gguf", "--save is for the seeded models"),
        ("--model tiny --save no/such/m.gguf", "a folder that exists"),
        ("--model gemma-3-1b --format q4_k", "multiples of 256 long, and one has 1152"),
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
    out = rows_of(capsys, "--model tiny --peers ggml,dense --ranks 2 --threads 2 --compile")
    for name in ("woqgemm", "woqgemm, compile=True", "woqgemm, 2 ranks", "float32, eager"):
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
    out = rows_of(capsys, f"--model {tmp_path} --peers dense --compile")
    assert "32 x 8 tokens" in out
    assert re.search(r"woqgemm, compile=True .*x", out), out
