"""Hub names, with the hub's own client talking to a folder."""

import hashlib
import importlib
import types

import gguf_writer
import huggingface_hub
import pytest
import tiny_models
import torch
import transformers
from huggingface_hub.utils import _http
from tiny_models import logits

import woqgemm
from woqgemm.checkpoints.source import Source
from woqgemm.checkpoints.tokenizer import load_tokenizer
from woqgemm.cli.main import main

httpx = importlib.import_module(type(huggingface_hub.get_session()).__module__.split(".")[0])
COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `folder` as owner/model. With a `status` it answers only that; 0 is no network."""
    state = types.SimpleNamespace(folder=tmp_path / "served", status=None, asked=[])

    def answer(request):
        _, found, rest = request.url.path.partition("/owner/model/resolve/")
        revision, _, name = rest.partition("/")
        state.asked += [(name, revision)] if found else []
        if state.status == 0:
            raise httpx.ConnectError("no network")
        if not state.status and request.url.path.startswith("/api/models/owner/model/tree/"):
            files = [
                {"type": "file", "path": p.name, "size": 1, "oid": COMMIT}
                for p in state.folder.iterdir()
            ]
            return httpx.Response(200, json=files)
        if state.status or not found or not (state.folder / name).is_file():
            return httpx.Response(state.status or 404)  # as a mirror does, with no error code
        data = (state.folder / name).read_bytes()
        etag = hashlib.sha1(data).hexdigest()
        headers = {"x-repo-commit": COMMIT, "etag": etag, "content-length": str(len(data))}
        return httpx.Response(200, headers=headers, content=data * (request.method == "GET"))

    state.folder.mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    yield state
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_a_revision_is_fetched_into_the_cache_that_is_named(hub, tmp_path):
    tiny_models.save(hub.folder, max_shard_size="100KB")
    model = woqgemm.from_pretrained("owner/model", revision="v2", cache_dir=tmp_path / "mine")
    assert torch.equal(logits(model), logits(woqgemm.from_pretrained(hub.folder)))
    assert ("model.safetensors.index.json", "v2") in hub.asked
    assert {revision for _, revision in hub.asked} <= {"v2", COMMIT}
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("status", [0, 429, 503])
def test_a_cached_model_loads_while_the_hub_fails(hub, status):
    tiny_models.save(hub.folder, max_shard_size="100KB")
    expected = logits(woqgemm.from_pretrained("owner/model"))
    hub.status, hub.asked[:] = status, []
    assert torch.equal(logits(woqgemm.from_pretrained("owner/model")), expected)
    assert {name for name, _ in hub.asked} == {"config.json", "model.safetensors"}
    config = woqgemm.WoqConfig()
    model = transformers.LlamaForCausalLM.from_pretrained("owner/model", quantization_config=config)
    assert torch.equal(logits(model), expected)


def test_local_files_only_asks_the_hub_nothing(hub):
    tiny_models.save(hub.folder)
    woqgemm.from_pretrained("owner/model")
    hub.asked.clear()
    assert woqgemm.from_pretrained("owner/model", local_files_only=True).lm_head.format == "int8"
    assert hub.asked == []


def test_a_failing_hub_is_not_taken_for_a_missing_file(hub):
    hub.status = 503
    with pytest.raises(OSError, match="the hub did not give owner/model.*503"):
        woqgemm.from_pretrained("owner/model")


def test_a_type_names_a_repositorys_file_even_while_the_hub_fails(hub, capsys):
    for kind in ("Q4_0", "Q8_0"):
        gguf_writer.write(hub.folder / f"m-{kind}.gguf", tiny_models.build(), kind)
    assert main(["generate", "owner/model:q4_0", "-p", "abc", "-n", "2"]) == 0
    assert {name for name, _ in hub.asked} == {"m-Q4_0.gguf"}
    with pytest.raises(FileNotFoundError, match="of type Q6_K; it has m-Q4_0.gguf, m-Q8_0.gguf"):
        woqgemm.from_pretrained("owner/model:Q6_K")
    hub.status = 0
    assert woqgemm.from_pretrained("owner/model:Q4_0").lm_head.format == "q4_0"
    with pytest.raises(OSError, match="did not give owner/model:Q8_0.*no network"):
        woqgemm.from_pretrained("owner/model:Q8_0")


def test_a_tokenizer_comes_from_the_hub_and_then_from_the_cache(hub):
    tiny_models.save(hub.folder)
    config = transformers.AutoConfig.from_pretrained(hub.folder)
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        load_tokenizer(Source("owner/model"), config)
    tiny_models.save_tokenizer(hub.folder)
    for hub.status in (None, 0):
        tokenizer = load_tokenizer(Source("owner/model"), config)
        assert tokenizer.encode("w7 w8", add_special_tokens=False) == [7, 8]


def test_only_the_named_gguf_file_is_fetched(hub):
    gguf_writer.write(hub.folder / "m.gguf", tiny_models.build(), "Q4_0")
    assert woqgemm.from_pretrained("owner/model/m.gguf").lm_head.format == "q4_0"
    assert woqgemm.from_pretrained("owner/model", gguf_file="m.gguf").lm_head.format == "q4_0"
    assert {name for name, _ in hub.asked} == {"m.gguf"}
