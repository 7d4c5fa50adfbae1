"""`woqgemm quantize`: it writes what `save_pretrained` does, whole or not at all."""

import json
import os
import signal
from pathlib import Path

import pytest
import tiny_models
import torch
from tiny_models import logits

import woqgemm
from woqgemm.checkpoints import staging
from woqgemm.cli.main import main


def quantize_command(folder, *options):
    return main(["quantize", str(folder / "float"), str(folder / "out"), *options])


@pytest.mark.parametrize(
    ("kind", "flags", "options"),
    [
        ("llama", "", {}),
        ("gemma2", "--format int4", {"format": "int4"}),
        ("gpt_oss", "", {}),
        ("gpt2", "", {}),
        ("llama", "--format nf4", {"format": "nf4"}),
        ("llama", "--format int4 --group-size 64", {"format": "int4", "group_size": 64}),
        ("qwen3_moe", "--asymmetric --skip layers.0", {"symmetric": False, "skip": "layers.0"}),
    ],
)
def test_it_writes_what_save_pretrained_does(tmp_path, kind, flags, options):
    model = woqgemm.quantize_model(tiny_models.save(tmp_path / "float", kind), **options)
    model.save_pretrained(tmp_path / "saved")
    assert quantize_command(tmp_path, *flags.split()) == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["quantization_config"] == {"quant_method": "woqgemm", "version": 1}
    expected = logits(woqgemm.from_pretrained(tmp_path / "float", **options))
    assert torch.equal(logits(woqgemm.from_pretrained(tmp_path / "out")), expected)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "saved" / name).read_bytes()
    modes = {path.stat().st_mode for path in (tmp_path / "out").iterdir()}
    assert len(modes) == 1


def test_a_quantized_checkpoint_keeps_its_weights(tmp_path):
    folder = tiny_models.FIXTURES / "gptq_v1_act_order"
    assert main(["quantize", str(folder), str(tmp_path / "out")]) == 0
    expected = logits(woqgemm.from_pretrained(folder))
    assert torch.equal(logits(woqgemm.from_pretrained(tmp_path / "out")), expected)


def test_the_other_files_of_a_model_come_along(tmp_path):
    tiny_models.save(tmp_path / "float", "bert")
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]
    files = {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": "{}",
        "2_Dense/config.json": "{}",
        "2_Dense/model.safetensors": "weights",
        "sentence_bert_config.json": "{}",
        "video_preprocessor_config.json": "{}",
    }
    for name, text in files.items():
        (tmp_path / "float" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "float" / name).write_text(text)
    assert quantize_command(tmp_path) == 0
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files


def test_a_module_cannot_lead_out_of_the_folder(tmp_path, capsys):
    tiny_models.save(tmp_path / "float")
    (tmp_path / "float" / "modules.json").write_text('[{"path": "../other"}]')
    assert quantize_command(tmp_path) == 2
    assert "leads out of the model's folder" in capsys.readouterr().err


def test_an_empty_folder_is_kept_and_gets_its_config_last(tmp_path, monkeypatch):
    tiny_models.save(tmp_path / "float")
    out, moved, rename = tmp_path / "out", [], Path.rename
    out.mkdir(mode=0o750)
    before = out.stat()
    monkeypatch.chdir(out)
    monkeypatch.setattr(Path, "rename", lambda path, to: moved.append(rename(path, to).name))
    assert main(["quantize", "../float", "."]) == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(os.listdir()) == ["config.json", "generation_config.json", "model.safetensors"]
    assert moved[-1] == "config.json"


def write_and_die(out, flushes):
    """In a child that ends at a flush with no clean-up, as a killed one would."""
    if (child := os.fork()) == 0:
        left = iter(range(flushes))
        staging._flush = lambda path: next(left, None) is None and os._exit(9)
        try:
            with staging.staged(out) as folder:
                for name in ("config.json", "stale-00001-of-00002.safetensors"):
                    (folder / name).write_text("")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.parametrize(("exists", "flushes"), [(False, 1), (True, 1), (True, 3)])
def test_a_killed_run_neither_blocks_nor_misleads_the_next(tmp_path, exists, flushes):
    tiny_models.save(tmp_path / "float")
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    write_and_die(out, flushes)
    assert not (out / "config.json").exists()
    assert quantize_command(tmp_path) == 0
    assert sorted(os.listdir(tmp_path)) == ["float", "out"]
    assert sorted(os.listdir(out)) == ["config.json", "generation_config.json", "model.safetensors"]


def test_two_runs_cannot_write_one_folder(tmp_path, capsys):
    tiny_models.save(tmp_path / "float")
    with staging.staged(tmp_path / "out") as folder:
        (folder / "config.json").write_text("{}")
        assert quantize_command(tmp_path) == 2
    assert "another process is writing" in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == ["config.json"]


def test_a_failure_leaves_nothing_behind(tmp_path, capsys):
    model = tiny_models.build()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    model.save_pretrained(tmp_path / "float")
    assert quantize_command(tmp_path) == 2
    assert "error: model.layers.1.mlp.up_proj.weight: " in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["float"]


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, capsys):
    model = tiny_models.build()
    del model.model.norm.weight
    model.save_pretrained(tmp_path / "float")
    assert quantize_command(tmp_path) == 2
    assert "model.norm.weight is missing" in capsys.readouterr().err


def test_termination_leaves_nothing_behind(tmp_path, monkeypatch):
    tiny_models.save(tmp_path / "float")
    monkeypatch.setattr(staging, "_flush", lambda path: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        quantize_command(tmp_path)
    assert os.listdir(tmp_path) == ["float"]


def test_an_existing_folder_is_never_replaced(tmp_path, capsys):
    tiny_models.save(tmp_path / "float")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert quantize_command(tmp_path) == 2
    assert "exists already" in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == ["notes.txt"]


@pytest.mark.parametrize(
    ("pattern", "message"), [("nothing", "names no module"), ("*", "no layer left to quantize")]
)
def test_a_skip_that_leaves_all_or_nothing_is_refused(tmp_path, capsys, pattern, message):
    tiny_models.save(tmp_path / "float")
    assert quantize_command(tmp_path, "--skip", pattern) == 2
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["float"]
