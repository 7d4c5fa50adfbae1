"""Files as people save them load; damaged ones get an error that says what is wrong, and where."""

import json
import random
import warnings

import gguf_writer
import pytest
import safetensors.torch
import tiny_models
import torch
from tiny_models import FIXTURES, copy_fixture, edit_json, logits

import woqgemm
from woqgemm.checkpoints.source import Source
from woqgemm.hf.folders import write_folder

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    tiny_models.save(tmp_path / "model", max_shard_size="100KB")
    return tmp_path / "model"


def shout(text):
    config = json.loads(text)
    settings = config.pop("quantization_config")
    config["Quantization_Config"] = {
        key.upper(): value.upper() if isinstance(value, str) else value
        for key, value in settings.items()
    }
    config["Model_Type"] = config.pop("model_type").title()
    config["Hidden_Size"] = config.pop("hidden_size")
    return json.dumps(config).encode()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        shout,
    ],
    ids=["bom_and_crlf", "utf16", "letter_case"],
)
def test_a_config_loads_as_editors_save_it(tmp_path, save):
    folder = copy_fixture("gptq_v2", tmp_path)
    text = (folder / "config.json").read_text()
    (folder / "config.json").unlink()
    (folder / "Config.JSON").write_bytes(save(text))
    expected = logits(woqgemm.from_pretrained(FIXTURES / "gptq_v2"))
    assert torch.equal(logits(woqgemm.from_pretrained(folder)), expected)


def test_a_missing_shard_names_a_tensor(sharded):
    shard = next(sharded.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=rf"\.weight: its shard {shard.name} is missing"):
        woqgemm.from_pretrained(sharded)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (-10, r"\.weight: it ends at byte \d+, but .* is truncated"),
        (20, "truncated"),
        (0, "truncated"),
    ],
)
def test_a_truncated_shard_is_refused(sharded, keep, message):
    shard = next(sharded.glob("model-00002-*"))
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(ValueError, match=message):
        woqgemm.from_pretrained(sharded)


@pytest.mark.parametrize("place", ["../{name}", "{parent}/{name}", "a/../../{name}"])
def test_an_index_cannot_lead_out_of_the_folder(sharded, place):
    shard = next(sharded.glob("model-00001-*"))
    (sharded.parent / shard.name).write_bytes(shard.read_bytes())
    file = place.format(name=shard.name, parent=sharded.parent)
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update({"lm_head.weight": file}))
    with pytest.raises(ValueError, match="^lm_head.weight: .* leads out of the model's folder"):
        woqgemm.from_pretrained(sharded)


def test_pickles_and_a_checkpoints_code_are_never_run(tmp_path, monkeypatch):
    model = tiny_models.save(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "weights")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.delattr(torch, "load")
    with pytest.raises(FileNotFoundError, match="pickled weights .* never loaded"):
        woqgemm.from_pretrained(tmp_path)
    (tmp_path / "weights").rename(tmp_path / "model.safetensors")
    custom = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    edit_json(tmp_path / "config.json", lambda config: config.update(custom))
    with pytest.raises(ValueError, match="own code is never run"):
        woqgemm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("model.norm.weight", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        (
            "lm_head.weight",
            torch.ones(96, 32),
            r"has shape \[96, 32\]; the config needs \[96, 64\]",
        ),
        ("lm_head.weight", torch.ones(96, 64, dtype=torch.int8), "has dtype torch.int8"),
        ("lm_head.weight", torch.full((96, 64), torch.inf), ""),
        ("lm_head.bias", torch.ones(96), "is not zero"),
        ("model.layers.1.block_sparse_moe.experts.2.w3.weight", None, "is missing"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, replacement, message):
    tiny_models.save(tmp_path, "mixtral")
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    tensors = {k: v for k, v in (tensors | {name: replacement}).items() if v is not None}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    name = name.replace("block_sparse_moe", "mlp").replace("w3", "up_proj")
    with pytest.raises(ValueError, match=f"^{name}.*{message}"):
        woqgemm.from_pretrained(tmp_path)


def test_a_config_with_too_few_layers_is_refused(sharded):
    edit_json(sharded / "config.json", lambda config: config.update(num_hidden_layers=1))
    with pytest.raises(ValueError, match=r"^model\.layers\.1\..*the config has only 1"):
        woqgemm.from_pretrained(sharded)


ODD_VALUES = [None, True, -1, 0, 3, 2**40, 1.5, "", "x", [], [1], {}, {"a": 1}]


def mutate_json(value, rng):
    """Replaces or removes one value, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.85:
        mutate_json(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(ODD_VALUES)


def mutate_scheme(data, rng):
    config = json.loads(data)
    config["quantization_config"].pop("meta", None)
    mutate_json(config["quantization_config"], rng)
    return json.dumps(config).encode()


def mutate_document(data, rng):
    value = json.loads(data)
    mutate_json(value, rng)
    return json.dumps(value).encode()


def mutate_safetensors_header(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutate_document(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


def mutate_gguf_header(data, rng):
    changed = bytearray(data)
    changed[rng.randrange(data.rindex(b"output.weight") + 40)] = rng.choice([0, 1, 9, 127, 255])
    return changed


def prepare_target(name, tmp_path):
    """A model's folder, the file to damage, and how."""
    if name in ("gptq_v2", "awq"):
        folder = copy_fixture(name, tmp_path)
        return folder, folder / "config.json", mutate_scheme
    folder = tmp_path / "model"
    if name == "gguf":
        folder.mkdir()
        model = tiny_models.build("mixtral", num_hidden_layers=1, vocab_size=32)
        gguf_writer.write(folder / "m.gguf", model, "Q4_1")
        return folder, folder / "m.gguf", mutate_gguf_header
    tiny_models.save(folder, num_hidden_layers=1, max_shard_size="100KB")
    if name in ("config.json", INDEX):
        return folder, folder / name, mutate_document
    write_folder(Source(folder), tmp_path / "out", "int4", symmetric=False)
    if name == "compressed":
        return tmp_path / "out", tmp_path / "out" / "config.json", mutate_scheme
    return tmp_path / "out", tmp_path / "out" / "model.safetensors", mutate_safetensors_header


@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", ["gptq_v2", "awq", "compressed", "safetensors", "gguf", "config.json", INDEX]
)
def test_mutated_metadata_is_refused_or_leaves_the_weights_alone(tmp_path, name, rounds):
    folder, path, mutate = prepare_target(name, tmp_path)
    clean, expected = path.read_bytes(), tiny_models.weights_of(woqgemm.from_pretrained(folder))
    refused = 0
    for seed in range(rounds):
        path.write_bytes(mutate(clean, random.Random(seed)))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = woqgemm.from_pretrained(folder)
        except (ValueError, FileNotFoundError):
            refused += 1
            continue
        for layer, values in tiny_models.weights_of(model).items():
            assert torch.equal(values, expected[layer]), (seed, layer)
    assert refused > rounds // 10
