import io
import os
import re

import gguf_writer
import pytest
import tiny_models
import torch
from tiny_models import edit_json

import woqgemm
from woqgemm.cli.main import main

SPEED = r"prompt: (\d+) tokens, first token after [\d.]+ s; answer: (\d+) tokens at [\d.]+ tokens/s"


@pytest.fixture
def folder(tmp_path):
    tiny_models.save(tmp_path, eos_token_id=None)
    tiny_models.save_tokenizer(tmp_path, chat_template="w3 {{ messages[0].content }} w4")
    return tmp_path


@pytest.mark.parametrize(("options", "prompt"), [([], [3, 7, 8, 4]), (["--raw"], [7, 8])])
def test_the_answer_is_the_models_own(folder, capsys, options, prompt):
    for name in ("tokenizer_config.json", "generation_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig")
    assert main(["generate", str(folder), "-p", "w7 w8", "-n", "6", "--format=INT4", *options]) == 0
    out, err = capsys.readouterr()
    model = woqgemm.from_pretrained(folder, "int4")
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
    assert out.split() == [f"w{token}" for token in tokens]
    assert re.search(SPEED, err).groups() == (str(len(prompt)), "6")


@pytest.mark.parametrize("key", ["eos_token_id", "eos_token", "stop_strings", "max_new_tokens"])
def test_the_models_own_settings_end_the_answer(folder, capsys, key):
    main(["generate", str(folder), "-p", "w7", "-n", "12"])
    words = capsys.readouterr().out.split()
    end = next(word for word in words if word != words[0])
    value = {"eos_token_id": int(end[1:]), "max_new_tokens": words.index(end)}.get(key, end)
    name = "tokenizer_config.json" if key == "eos_token" else "generation_config.json"
    edit_json(folder / name, lambda config: config.update({key: value}))
    main(["generate", str(folder), "-p", "w7"])
    assert capsys.readouterr().out.split() == words[: words.index(end)]


def test_a_model_that_samples_gives_generates_tokens_with_any_draft(folder, capsys):
    edit_json(folder / "generation_config.json", lambda c: c.update(do_sample=True, top_k=3))
    model = woqgemm.from_pretrained(folder, precision="exact")
    torch.manual_seed(5)
    tokens = model.generate(torch.tensor([[3, 7, 4]]), max_new_tokens=30)[0, 3:]
    for draft in ("none", "context", str(folder)):
        options = ["-p", "w7", "-n", "30", "--seed=5", "--precision=exact", "--draft", draft]
        assert main(["generate", str(folder), *options]) == 0
        assert capsys.readouterr().out.split() == [f"w{token}" for token in tokens]


def test_a_draft_model_must_have_the_same_tokens(folder, capsys):
    gguf_writer.write(folder / "m.gguf", tiny_models.build(), "Q8_0")
    assert main(["generate", str(folder), "--draft", str(folder / "m.gguf")]) == 2
    assert "has other tokens than" in capsys.readouterr().err


def test_a_chat_keeps_its_messages_and_its_cache(folder, capsys, monkeypatch):
    template = "{% for m in messages %}w3 {{ m.content }} {% endfor %}"
    tiny_models.save_tokenizer(folder, template + "{{ 'w3' if add_generation_prompt }}")
    monkeypatch.setattr("sys.stdin", io.StringIO("w7\\\nw8\n\nw9\n/clear\nw7 w8\n/exit\nw5\n"))
    assert main(["chat", str(folder), "--system=w6", "-n", "4", "--precision=exact"]) == 0
    out, err = capsys.readouterr()
    model = woqgemm.from_pretrained(folder, precision="exact")
    first = model.generate(torch.tensor([[3, 6, 3, 7, 8, 3]]), max_new_tokens=4)[0].tolist()
    second = model.generate(torch.tensor([[*first, 3, 9, 3]]), max_new_tokens=4)[0].tolist()
    answers = [" ".join(f"w{token}" for token in tokens[-4:]) for tokens in (first, second, first)]
    assert out.splitlines() == answers
    assert "prompt: 13 tokens (9 cached)" in err


def test_any_temperature_gives_an_answer_and_the_coldest_are_greedy(folder, capsys):
    def words(temperature):
        assert main(["generate", str(folder), "-n", "6", "--temperature", temperature]) == 0
        return capsys.readouterr().out.split()

    assert words("0") == words("1e-40") == words("1e-5") != words("1e300")
    assert len(words("1e300")) == 6


def test_a_gguf_file_brings_its_own_tokenizer(tmp_path, capsys):
    gguf_writer.write(tmp_path / "m.gguf", tiny_models.build(), "Q8_0")
    assert main(["generate", str(tmp_path / "m.gguf"), "-p", "abc", "-n", "3"]) == 0
    assert re.search(SPEED, capsys.readouterr().err).groups() == ("2", "3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--raw", "-p", ""], "the prompt has 0 tokens"),
        (["--raw", "-p", "w5 " * 128], "the prompt has 128 tokens; it must have 1 to 127"),
        (["-n", "0"], "--max-new-tokens is 0"),
        (["--temperature", "-1"], "--temperature is -1"),
        (["--temperature", "nan"], "--temperature is nan"),
        (["-p", os.fsdecode(b"caf\xe9")], "--prompt is not UTF-8, from character 4 on"),
    ],
)
def test_a_bad_request_gets_one_line(folder, capsys, options, message):
    assert main(["generate", str(folder), *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "message"), [("bert", "cannot answer"), ("llama", "no tokenizer")]
)
def test_a_model_that_cannot_answer_is_refused(tmp_path, capsys, kind, message):
    tiny_models.save(tmp_path, kind)
    assert main(["generate", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_hub_model_answers(capsys):
    question = "What is the capital of France?"
    assert (
        main(["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", question, "-n", "12"]) == 0
    )
    assert "Paris" in capsys.readouterr().out
