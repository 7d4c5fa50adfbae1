"""Hub names, with a folder standing in for the hub."""

import types

import gguf_writer
import huggingface_hub
import pytest
import tiny_models
import torch
from huggingface_hub import errors
from tiny_models import logits

import woqgemm


def answer(status):
    response = types.SimpleNamespace(status_code=status, headers={}, request=None)
    return errors.HfHubHTTPError(f"status {status}", response=response)


def serve(monkeypatch, folder, cause, *, cached=False):
    """A file that is absent fails as the client fails for `cause`. Returns the online requests."""
    requests = []

    def download(repository, name, *, revision, local_files_only):
        assert repository == "owner/model"
        if not local_files_only:
            requests.append((name, revision))
        if (folder / name).exists() and (cached or not local_files_only):
            return str(folder / name)
        raise errors.LocalEntryNotFoundError(name) from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return requests


def test_a_mirrors_404_for_the_index_does_not_stop_the_download(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    requests = serve(monkeypatch, tmp_path, answer(404))
    model = woqgemm.from_pretrained("owner/model", revision="v2")
    assert torch.equal(logits(model), logits(woqgemm.from_pretrained(tmp_path)))
    assert ("model.safetensors", "v2") in requests


def test_without_a_network_a_cached_model_loads_after_one_failure(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    requests = serve(monkeypatch, tmp_path, ConnectionError(), cached=True)
    assert woqgemm.from_pretrained("owner/model").lm_head.format == "int8"
    assert [name for name, _ in requests] == ["config.json", "model.safetensors.index.json"]


def test_a_failing_hub_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    serve(monkeypatch, tmp_path, answer(503))
    with pytest.raises(OSError, match="did not give config.json of owner/model: status 503"):
        woqgemm.from_pretrained("owner/model")


def test_only_the_named_gguf_file_is_fetched(tmp_path, monkeypatch):
    gguf_writer.write(tmp_path / "m.gguf", tiny_models.build(), "Q4_0")
    requests = serve(monkeypatch, tmp_path, answer(404))
    assert woqgemm.from_pretrained("owner/model/m.gguf").lm_head.format == "int4"
    assert requests == [("m.gguf", None)]
