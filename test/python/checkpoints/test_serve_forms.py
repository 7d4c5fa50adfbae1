"""Text, reasoning, tools, grammars and embeddings, through the real client.

The server runs in this process, on the loopback address. Its model is random; a test makes it say a
text through the generation config's `sequence_bias`.
"""

import argparse
import json
import socket
import threading
from contextlib import contextmanager
from typing import Literal
from unittest import mock

import llama_oracle
import openai
import pydantic
import pytest
import tiny_models
import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers

import woqgemm
from woqgemm.cli import serve
from woqgemm.serving import access
from woqgemm.serving.app import Server, listening
from woqgemm.serving.prompts import Prompts, TooLong
from woqgemm.serving.scheduler import Scheduler
from woqgemm.serving.text import AnswerText

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|other|>", "<|start|>", "<|channel|>", "<|message|>"]
SPECIAL += ["<|constrain|>", "<|end|>", "<|return|>", "<|call|>"]
SPECIAL += ["<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|turn>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def chatml(call, opening=""):
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '"
        + opening
        + "' }}{% endif %}"
    )


TEMPLATES = {
    "qwen3": chatml('<tool_call>{"arguments": {{ c.function.arguments | tojson }}}</tool_call>'),
    "qwen3.5": chatml(
        "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
        "<parameter={{ k }}>{{ v }}{% endfor %}</tool_call>",
        "<think>\n",
    ),
    "gpt-oss": (
        "Reasoning: {{ reasoning_effort }}{{ tools | tojson }}{% for m in messages %}"
        "{{ raise_exception('a channel in the content') if '<|channel|>' in m.content }}"
        "<|start|>{{ m.role }}<|message|>{{ m.thinking }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<|end|>"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "llama3": (
        '"parameters" {{ tools | tojson }}{% for m in messages %}{{ m.content }}'
        "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
        "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"
    ),
}
ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALLS = {
    "qwen3": "<think>\nHm.\n</think>\n\n<tool_call>\n"
    f'{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>',
    "qwen3.5": "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n"
    "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "llama3": f'{{"name": "weather", "parameters": {ARGUMENTS}}}<|im_end|>',
    "gemma4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|><|im_end|>',
}
ANSWERS = {
    "qwen3": "<think>\nSo.\n</think>\n\nTEXT<|im_end|>",
    "qwen3.5": "So.\n</think>\n\nTEXT<|im_end|>",
    "gpt-oss": "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final"
    "<|message|>TEXT<|return|>",
    "llama3": "TEXT<|im_end|>",
    "gemma4": "TEXT<|im_end|>",
}
USER = [{"role": "user", "content": "Rain?"}]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    days: Literal[1, 2]


TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Forecasts.",
        "parameters": Weather.model_json_schema(),
    },
}
OTHER = {"type": "function", "function": {"name": "time"}}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ADDED)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


@contextmanager
def serving(engine):
    server = Server("tiny", engine)
    worker = threading.Thread(target=server.work)
    with socket.create_server(("127.0.0.1", 0)) as listener, listening(server.app, listener):
        worker.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.stop()
            worker.join()


class Puppet:
    def __init__(self):
        self.tokenizer = byte_tokenizer()
        ends = self.tokenizer.convert_tokens_to_ids(["<|return|>", "<|call|>"])
        sizes = {"vocab_size": 288, "num_hidden_layers": 1, "max_position_embeddings": 4096}
        self.model = woqgemm.quantize_model(tiny_models.build(eos_token_id=ends, **sizes))
        self.scheduler = Scheduler(self.model, self.tokenizer, slots=2, context=4096)
        self.model.generate = mock.Mock(wraps=self.model.generate)

    def will_say(self, text, form="qwen3", after=None):
        self.tokenizer.chat_template = TEMPLATES[form]
        after = after or self.tokenizer.apply_chat_template(
            USER, add_generation_prompt=True, tokenize=False
        )
        start, tokens = self.tokenizer(after).input_ids[-4:], self.tokenizer(text).input_ids
        script = [[start + tokens[: at + 1], 100.0 * (at + 1)] for at in range(len(tokens))]
        self.model.generation_config.sequence_bias = script or None

    def chat(self, **options):
        """The whole answer, which must be what the client puts together from a stream."""
        options = {"model": "any", "messages": USER, "max_tokens": 200} | options
        (whole,) = self.client.chat.completions.create(**options).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
        return whole

    def last_prompt(self):
        return self.tokenizer.decode(self.model.generate.call_args.args[0][0])


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, calls, choice.finish_reason


@pytest.fixture(scope="module")
def puppet():
    puppet = Puppet()
    with serving(puppet.scheduler) as puppet.client:
        yield puppet


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_tool_is_called_and_its_result_is_read_in_the_next_turn(puppet, form):
    puppet.will_say(CALLS[form], form)
    first = puppet.chat(tools=[TOOL])
    hm, so = ("Hm.", "So.") if form != "llama3" else (None, None)
    assert summary(first) == (hm, None, [("weather", json.loads(ARGUMENTS))], "tool_calls")
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "wet"}
    puppet.will_say(ANSWERS[form].replace("TEXT", "Yes, 雨."), form)
    second = puppet.chat(messages=[*USER, first.message, result], tools=[TOOL])
    assert summary(second) == (so, "Yes, 雨.", [], "stop")
    assert "Oslo" in puppet.last_prompt().partition("Rain?")[2].partition("wet")[0]
    third = puppet.chat(messages=[*USER, second.message.model_dump(), *USER])
    assert summary(third) == summary(second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("qwen3", "Qwen-Qwen3-0.6B"),
        ("qwen3.5", "Qwen3.5-4B"),
        ("gpt-oss", "openai-gpt-oss-120b"),
        ("llama3", "meta-llama-Llama-3.2-3B-Instruct"),
        ("gemma4", "google-gemma-4-31B-it"),
    ],
)
def test_the_models_real_templates(puppet, monkeypatch, form, name):
    if not (path := llama_oracle.SOURCE / f"models/templates/{name}.jinja").exists():
        pytest.skip("llama.cpp's source is not here: run `make peers`")
    monkeypatch.setitem(TEMPLATES, form, path.read_text())
    puppet.will_say(CALLS[form], form)
    first = puppet.chat(tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
    assert summary(first)[1:] == (None, [("weather", json.loads(ARGUMENTS))], "tool_calls")
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "wet"}
    messages = [*USER, first.message, result]
    puppet.chat(messages=messages, tools=[TOOL], max_tokens=1)
    assert "Oslo" in puppet.last_prompt().partition("Rain?")[2].partition("wet")[0]
    puppet.will_say(ANSWERS[form].replace("TEXT", "Yes."), form)
    answer = puppet.chat().message
    assert puppet.chat(messages=[*USER, answer, *USER]).message.content == answer.content == "Yes."


def test_several_calls_or_one_or_none(puppet):
    call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    puppet.will_say(f"Wait.\n{call}\n{call}<|im_end|>")
    assert summary(puppet.chat(tools=[OTHER])) == (None, "Wait.", [("time", {})] * 2, "tool_calls")
    assert summary(puppet.chat(tools=[OTHER], parallel_tool_calls=False))[2] == [("time", {})]
    assert summary(puppet.chat(tools=[OTHER], tool_choice="none"))[2:] == ([], "stop")


def test_a_malformed_or_unfinished_call_is_not_lost(puppet):
    puppet.will_say("Wait. <tool_call>{oh}</tool_call> no<|im_end|>")
    assert summary(puppet.chat(tools=[TOOL])) == (
        None,
        "Wait. <tool_call>{oh}</tool_call> no",
        [],
        "stop",
    )
    assert summary(puppet.chat(tools=[TOOL], max_tokens=9)) == (
        None,
        "Wait. <tool_call>{o",
        [],
        "length",
    )


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_chosen_tool_is_called_with_valid_arguments_whatever_the_model_would_say(puppet, form):
    puppet.will_say(ANSWERS[form].replace("TEXT", "No."), form)
    choice = {"type": "function", "function": {"name": "weather"}}
    for options in (
        {"tools": [OTHER, TOOL], "tool_choice": choice},
        {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    ):
        reasoning, content, [(name, arguments)], reason = summary(puppet.chat(**options))
        assert (content, name, reason) == (None, "weather", "tool_calls")
        assert reasoning == (None if form == "llama3" else "So.")
        Weather.model_validate(arguments, strict=True)


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_strict_tool_gets_valid_arguments_and_need_not_be_called(puppet, form):
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    puppet.will_say(CALLS[form].replace("Oslo", "Ostia"), form)
    assert summary(puppet.chat(tools=tools, parallel_tool_calls=False))[2][0][1]["city"] == "Oslo"
    puppet.will_say(ANSWERS[form].replace("TEXT", "No."), form)
    assert summary(puppet.chat(tools=tools))[1:] == ("No.", [], "stop")


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_schema_holds_the_content_and_leaves_the_reasoning_free(puppet, form):
    puppet.will_say(ANSWERS[form].replace("TEXT", "No."), form)
    options = {"model": "any", "messages": USER, "response_format": Weather, "temperature": 1}
    for choice in puppet.client.chat.completions.parse(n=2, **options).choices:
        assert isinstance(choice.message.parsed, Weather)
        assert summary(choice)[0] == (None if form == "llama3" else "So.")


def test_json_objects_and_llama_cpps_fields(puppet):
    puppet.will_say('{"a": [1]} and so on')
    assert puppet.chat(response_format={"type": "json_object"}).message.content == '{"a": [1]}'
    assert puppet.chat(extra_body={"json_schema": {"const": "é"}}).message.content == '"é"'
    assert puppet.chat(extra_body={"grammar": 'root ::= "a" "b"{2}'}).message.content == "abb"
    for name, value in (("grammar", "root ::= ("), ("json_schema", {"type": "colour"})):
        with pytest.raises(openai.BadRequestError, match=f"{name}: "):
            puppet.chat(extra_body={name: value})


def test_a_template_gets_its_variables(puppet):
    puppet.will_say("", "gpt-oss")
    puppet.chat(reasoning_effort="high", max_tokens=1)
    assert puppet.last_prompt().startswith("Reasoning: high")
    puppet.will_say("Yes.<|im_end|>", "qwen3.5", after="\n</think>\n\n")
    kwargs = {"chat_template_kwargs": {"enable_thinking": False}}
    for options in ({"extra_body": kwargs}, {"reasoning_effort": "none"}):
        assert summary(puppet.chat(**options)) == (None, "Yes.", [], "stop")


def test_a_template_that_loops_over_absent_tools_works_and_a_broken_one_is_named(puppet):
    puppet.will_say("Yes.<|im_end|>", after="Rain?")
    puppet.tokenizer.chat_template = (
        "{% for t in tools %}{{ t }}{% endfor %}{{ messages[0].content }}"
    )
    assert puppet.chat().message.content == "Yes."
    puppet.tokenizer.chat_template = "{{ 1 / 0 }}"
    with pytest.raises(openai.BadRequestError, match="chat template .* division by zero"):
        puppet.chat()


def test_a_special_token_is_hidden_but_can_be_a_stop_and_the_tokenizers_end_ends(puppet):
    puppet.will_say("a<|other|>b<|im_end|>c")
    assert summary(puppet.chat())[1:] == ("ab", [], "stop")
    assert summary(puppet.chat(stop="<|other|>"))[1:] == ("a", [], "stop")


def test_logprobs_give_the_bytes_of_part_of_a_character(puppet):
    puppet.will_say("a 雨<|im_end|>")
    entries = puppet.chat(logprobs=True).logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in "a 雨".encode()]


def test_a_character_is_held_back_until_its_last_byte():
    tokenizer = byte_tokenizer()
    text = AnswerText(tokenizer, tokenizer("€€").input_ids, ["ab"])
    pieces = [text.add(token) for token in tokenizer("é€aca").input_ids]
    assert [*pieces, text.finish()] == ["", "é", "", "", "€", "", "ac", "", "a"]


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("🙂\n".encode(), "한b".encode(), "한b"),
        ("b🙂".encode(), " 한🙂".encode(), " 한🙂"),
        ("🙂".encode()[:2], b"b", "b"),
        (b"\n", b"\xedb \n", "\ufffdb \n"),
        (b"b", b"b\xed", "b\ufffd"),
    ],
)
def test_a_tokenizer_that_falls_back_to_bytes(prompt, answer, expected):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"b": 256, "▁": 257}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    prompt, answer = ([{98: 256, 32: 257}.get(b, b) for b in text] for text in (prompt, answer))
    text = AnswerText(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), prompt, [])
    assert "".join(map(text.add, answer)) + text.finish() == expected


def test_a_huge_prompt_is_refused_after_its_first_piece():
    tokenizer, lengths = byte_tokenizer(), []

    def encode(text, **options):
        lengths.append(len(text))
        return tokenizer(text, **options)

    with pytest.raises(TooLong, match="more than"):
        Prompts(encode, 288, 4096).text("a" * 1_000_000)
    assert sum(lengths) < 20_000
    assert len(Prompts(encode, 288, 4096).text("<|other|>" * 4095)) == 4095


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /hea",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
        b"Content-Type: application/json\r\n\r\n{",
    ],
)
def test_an_idle_connection_is_closed(puppet, monkeypatch, sent):
    monkeypatch.setattr(access, "IDLE_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", puppet.client.base_url.port), timeout=20) as idle:
        idle.sendall(sent)
        assert idle.recv(1) == b""


@pytest.mark.parametrize("pooling", [None, "cls"])
def test_an_encoder_or_a_sentence_transformers_folder_embeds(tmp_path, pooling):
    body = tiny_models.save(tmp_path, "bert").bert
    tiny_models.save_tokenizer(tmp_path)
    tiny_models.edit_json(tmp_path / "tokenizer_config.json", lambda c: c.update(pad_token="w0"))
    if pooling:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [
            {
                "idx": at,
                "name": str(at),
                "path": path,
                "type": f"sentence_transformers.models.{kind}",
            }
            for at, (path, kind) in enumerate(kinds.items())
        ]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        (tmp_path / "1_Pooling").mkdir()
        options = {"word_embedding_dimension": 64, "pooling_mode": pooling}
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps(options))
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([str(tmp_path), "--precision=exact"])
    model = woqgemm.quantize_model(body, precision="exact")
    states = [model(torch.tensor([ids]))[0][0].detach() for ids in ([5, 6, 7], [8])]
    expected = torch.stack([state[0] if pooling else state.mean(0) for state in states])
    with serving(serve._engine(args)) as client:
        for options in (
            {"input": ["w5 w6 w7", "w8"]},
            {"input": [[5, 6, 7], [8]], "encoding_format": "float", "dimensions": 8},
        ):
            reply = client.embeddings.create(model="any", **options)
            found = torch.tensor([item.embedding for item in reply.data])
            unit = torch.nn.functional.normalize(expected[:, : options.get("dimensions")])
            torch.testing.assert_close(found, unit, atol=1e-5, rtol=0)
            assert reply.usage.prompt_tokens == 4
        with pytest.raises(openai.BadRequestError, match="129 tokens; it must have 1 to 128"):
            client.embeddings.create(model="any", input="w5 " * 129)
        with pytest.raises(openai.NotFoundError, match="only embeds"):
            client.completions.create(model="any", prompt="w5")
