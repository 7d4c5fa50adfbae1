"""Two ranks on loopback against one."""

import os
import subprocess
import sys
from pathlib import Path

import gguf_writer
import pytest
import reference
import tiny_models
import torch
import two_ranks

import woqgemm
from woqgemm.cli.main import main
from woqgemm.models import slices

UNEVEN = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "intermediate_size": 150,
}
# A name ends in the format and the group size to load with.
MODELS = {
    "llama@int8": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "uneven@int4-64": ("llama", UNEVEN),  # heads end inside a group, and the last group is short
    "uneven@int8": ("llama", UNEVEN),
    "qwen3@mxfp4": ("qwen3", {"tie_word_embeddings": True}),
    "qwen2_moe@nf4-32": ("qwen2_moe", {}),
    "one_head@int4-32": ("llama", {"num_key_value_heads": 1}),
    "gpt_oss@mxfp4": ("gpt_oss", {}),
}
# The weights that both ranks hold.
REPLICATED = {
    "one_head@int4-32": 2 * 10240,  # attention with one key-value head
    "gpt_oss@mxfp4": 2 * 12288,  # attention with sinks
    "qwen2_moe@nf4-32": 2 * (12288 + 64),  # the shared expert, which the model's plan leaves whole
}


def torchrun(*arguments):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    return subprocess.check_output([*command, *arguments], env=environment, text=True, timeout=900)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, (kind, changes) in MODELS.items():
        tiny_models.save(root / name, kind, **changes)
    tiny_models.copy_fixture("gptq_v1_act_order", root)
    (root / "gguf").mkdir()
    gguf_writer.write(root / "gguf" / "m.gguf", tiny_models.build(), "Q4_1")
    torchrun(two_ranks.__file__, root)
    return root


@pytest.mark.parametrize("name", [*MODELS, "gptq_v1_act_order", "gguf"])
def test_two_ranks_compute_what_one_does_with_a_share_each(root, name):
    one = two_ranks.observe(root / name)
    ranks = [torch.load(root / f"rank{rank}.pt")[name] for rank in range(2)]
    whole, shares = one.pop("weights"), [rank.pop("weights") for rank in ranks]
    replicated = REPLICATED.get(name, 0)
    assert sum(shares) == whole + replicated
    assert max(shares) - replicated < 0.7 * (whole - replicated)
    torch.testing.assert_close(ranks[0], ranks[1], atol=0, rtol=0)
    if "bf16" in one:
        assert reference.relative_error(ranks[0].pop("bf16"), one.pop("bf16")) < 0.01
    torch.testing.assert_close(ranks[0], one, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_generate_runs_under_torchrun(tmp_path, capsys):
    tiny_models.save(tmp_path)
    tiny_models.save_tokenizer(tmp_path)
    arguments = ["generate", str(tmp_path), "-p", "w5 w6", "-n", "8", "--temperature", "0.8"]
    assert main(arguments) == 0
    assert torchrun("-m", "woqgemm", *arguments) == capsys.readouterr().out


@pytest.mark.parametrize("g_idx", [False, True])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_slices_keep_every_value(format, g_idx):
    fields = reference.random_fields(
        format, 9, 101, group_size=32, zeros="int", offsets=True, g_idx=g_idx
    )
    weight = woqgemm.QuantizedWeight(**fields)
    values, rows = reference.dequantize(weight), torch.tensor([7, 0, 3])
    assert torch.equal(reference.dequantize(slices.take_rows(weight, rows)), values[rows])
    taken = []
    for start, stop in [(0, 32), (32, 96), (96, 101)]:
        columns = slices.columns_of(weight, start, stop)
        part = slices.take_groups(weight, start, stop)
        assert torch.equal(reference.dequantize(part), values[:, columns])
        taken += columns.tolist()
    assert sorted(taken) == list(range(101))
