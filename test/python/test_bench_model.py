import os
import re
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from woqgemm.bench.model import llama_cpp, race, seeded, torch_models, worker
from woqgemm.bench.model.request import TOKENS_A_TURN, TURNS, Request
from woqgemm.cli.main import main
from woqgemm.measuring.timing import Unavailable

PEERS_DIR = Path(os.environ.get("WOQGEMM_PEERS_DIR", ".deps/peers"))
TINY = Request("tiny", None, "int8", None, "float32", "auto", torch.get_num_threads(), 8, PEERS_DIR)


def config():
    return seeded.dense(TINY.shape, torch.float32).config.to_dict()


def test_the_seeded_shape_has_the_real_models_weight_count():
    shape = replace(TINY, model="Llama-3.2-1B").shape | {"head_dim": 64}
    weights = sum(n * k for n, k in llama_cpp._matrices(shape).values())
    assert weights + 33 * 2048 == 1_235_814_400
    assert replace(TINY, layers=5).shape["num_hidden_layers"] == 5


def test_the_contenders_run_the_same_seeded_model():
    ours, dense = torch_models.Ours(TINY, False), torch_models.Float(TINY, "float32")
    for call in (lambda c: c.start([5, 9, 2]), lambda c: c.step(7)):
        actual, expected = call(ours), call(dense)
        assert 0 < np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_every_product_of_a_token_is_timed():
    ours = torch_models.Ours(TINY, False)
    ours.start([1, 2])
    with ours.timing_products() as seconds:
        ours.step(3)
    ours.step(4)
    assert len(seconds) == 2 * 7 + 1


@pytest.mark.parametrize(("format", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_the_gguf_file_has_every_matrix_in_the_format(tmp_path, format, kind):
    llama_cpp.write_gguf(tmp_path / "m.gguf", config(), format)
    matrices = [t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if len(t.shape) == 2]
    assert [t.tensor_type.name for t in matrices] == [kind] * 15
    for t in matrices:
        variance = np.square(gguf.dequantize(t.data, t.tensor_type)).sum(-1).mean()
        assert variance == pytest.approx(1, abs=0.1)


def test_a_peer_that_cannot_run_says_why(tmp_path):
    with pytest.raises(Unavailable, match="`make peers` builds it"):
        llama_cpp.LlamaCpp(replace(TINY, peers_dir=tmp_path), {}, tmp_path, True)
    with pytest.raises(Unavailable, match="per-channel int8 only"):
        torch_models.Torchao(replace(TINY, format="int4"))


class Scripted(race.Entrant):
    def call(self, function):
        self.process.append((self.name, function))
        figures = {worker.prefill: 2.0, worker.decode: 0.01}
        if function in figures:
            return figures[function] * (1 if self.name == "woqgemm" else 4)
        return 0.9 if function is worker.decode_with_share else 5e8


def test_contenders_take_turns_within_their_capacity():
    log = []
    entrants = [Scripted("woqgemm", log), Scripted("peer", log)]
    race.race(entrants, 2)
    prefills = [name for name, function in log if function is worker.prefill]
    assert prefills == ["woqgemm", "peer", "peer", "woqgemm"]
    assert sum(name == "woqgemm" for name, _ in log) == 2 * (1 + TURNS)
    assert TINY.capacity == 8 + TURNS * (1 + TOKENS_A_TURN)
    ours, peer = (line.split() for line in race.describe(TINY, entrants).splitlines()[2:])
    assert " ".join(ours) == "woqgemm 100.0 ±0% 4.0 ±0% 2 s 90% 500 MB"
    assert " ".join(peer) == "peer 25.0 ±0% 4.00x 1.0 ±0% 4.00x 8 s 500 MB"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model tiny --layers 0", "--layers is 0"),
        ("--model tiny --prompt-tokens -1", "--prompt-tokens is -1"),
        ("--model some/name --layers 2", "--layers is for the seeded models"),
        ("--model tiny 64x64", "cannot be combined with shapes"),
        ("--model tiny --peers aten", "aten runs no whole model"),
        ("--layers 2", "need --model"),
    ],
)
def test_a_bad_request_is_refused_at_once(capsys, options, message):
    assert main(["bench", *options.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_race(capsys):
    options = "--model tiny --prompt-tokens 8 --min-rounds 1 --peers ggml,dense"
    assert main(["bench", *options.split()]) == 0
    out = capsys.readouterr().out
    assert re.search(r"woqgemm  .* [1-9]\d?% +\d+ MB", out)
    assert re.search(r"float32, eager .*x", out)
    built = (PEERS_DIR / "libwoq_peer_llama.so").exists()
    assert re.search(r"llama.cpp .* Q8_0" if built else "MISSING llama.cpp", out)
