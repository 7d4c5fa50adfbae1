"""The tutorial and the page of other tools, with the published models that they name."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import requests
import torch
import transformers
from test_docs import ROOT, blocks, run_python

import woqgemm
from woqgemm.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tutorial():
    page = ROOT / "docs/tutorial.md"
    shutil.copy(ROOT / "LICENSE", ".")
    names = run_python(page)
    assert names["divergence"] < 0.1
    _, quantize, serve, curl = (shlex.split(b.replace("\\\n", "")) for b in blocks(page, "sh"))
    saved = Path("smol-4bit").rename("from-python")
    assert main(quantize[1:]) == 0
    assert (
        Path("smol-4bit/model.safetensors").read_bytes()
        == (saved / "model.safetensors").read_bytes()
    )

    command = [sys.executable, "-m", *serve[:-1], "0"]  # any free port
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            url = re.sub(r".*/v1", line.split()[-1], curl[1])
            answer = requests.post(url, json=json.loads(curl[-1]), timeout=120).json()
        finally:
            server.terminate()
    assert "Paris" in answer["choices"][0]["message"]["content"]


def is_quantized(model):
    return any(isinstance(module, woqgemm.WoqLinear) for module in model.modules())


def test_the_other_tools():
    from sentence_transformers import SentenceTransformer

    data = Path("EleutherAI/lambada_openai")  # a folder of this name stands in for the data set
    data.mkdir(parents=True)
    (data / "test.jsonl").write_text('{"text": "One, two, three, four, five, six"}\n')
    names = run_python(ROOT / "docs/tools.md")
    writer, whisper, encoder = names["writer"], names["whisper"], names["encoder"]
    assert all(map(is_quantized, (writer.model, whisper.model, encoder, names["merged"])))
    assert "Paris" in names["story"][0]["generated_text"]
    assert names["scores"]["results"]["lambada_openai"]["acc,none"] == 1

    encoder.save("saved")
    assert main(["quantize", "sentence-transformers/all-MiniLM-L6-v2", "written"]) == 0
    for again in map(SentenceTransformer, ("saved", "written")):
        assert is_quantized(again)
        assert (again.encode(["A cat sleeps.", "Prices rose."]) == names["vectors"]).all()

    original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    expected = original.encode(["A cat sleeps.", "Prices rose."])
    assert ((names["vectors"] * expected).sum(1) > 0.995).all()

    original = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    sound, start = torch.randn(1, 80, 3000) / 4, torch.tensor([[50258, 50259, 50359]])
    ids = names["ids"]
    with torch.no_grad():
        found, expected = (
            m(sound, decoder_input_ids=start).logits for m in (whisper.model, original)
        )
        models = (writer.model, names["tuned"], names["merged"])
        before, tuned, merged = (m(ids, labels=ids).loss for m in models)
    assert reference.relative_error(found, expected.double()) < 0.1
    assert abs(merged - tuned) < 0.25 * (before - tuned)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google/flan-t5-small"])
def test_the_command_writes_models_of_other_shapes(name):
    assert main(["quantize", name, "out"]) == 0
    model, tokenizer = (
        woqgemm.from_pretrained("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    original = type(model).from_pretrained(name)
    ids = tokenizer("Translate to German: the house is small.", return_tensors="pt").input_ids
    with torch.no_grad():
        p, q = (m(ids, labels=ids).logits.log_softmax(-1) for m in (original, model))
    assert is_quantized(model) and model.num_parameters() == original.num_parameters()
    assert (p.exp() * (p - q)).sum(-1).mean() < 0.1
