"""A file past a limit of docs/checkpoints.md is refused before it is read."""

import os
import struct

import pytest
import tiny_models
from tiny_models import edit_json

import woqgemm

TEBIBYTE = 1 << 40  # of holes: reading it would never end


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_huge_json_file(tmp_path, name):
    tiny_models.save(tmp_path, max_shard_size="100KB")
    os.truncate(tmp_path / name, TEBIBYTE)
    with pytest.raises(ValueError, match=f"{name} is too large: the limit is 256 MiB"):
        woqgemm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_hidden_layers": 1025}, "num_hidden_layers is 1025; the limit is 1024"),
        ({"model_type": "gpt2", "n_layer": 10**9}, "n_layer is 1000000000; the limit is 1024"),
        ({"text_config": {"num_local_experts": 16385}}, "experts is 16385; the limit is 16384"),
    ],
)
def test_too_many_layers_or_experts(tmp_path, values, message):
    tiny_models.save(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(values))
    with pytest.raises(ValueError, match=message):
        woqgemm.from_pretrained(tmp_path)


STRING, ARRAY = 8, 9


@pytest.mark.parametrize(
    ("tensors", "keys", "value", "message"),
    [
        (2**18 + 1, 0, b"", "262145 tensors, of at most 262144"),
        (0, 2**16 + 1, b"", "65537 keys, of at most 65536"),
        (0, 1, struct.pack("<IIQ", ARRAY, STRING, 2**22 + 1), "strings in arrays, of at most"),
        (0, 1, struct.pack("<IQ", STRING, 2**39), "the limit is 256 MiB"),
    ],
    ids=["tensors", "keys", "strings", "bytes"],
)
def test_a_huge_gguf_header(tmp_path, tensors, keys, value, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, tensors, keys, 1) + b"k" + value)
    os.truncate(path, TEBIBYTE)
    with pytest.raises(ValueError, match=message):
        woqgemm.from_pretrained(path)
