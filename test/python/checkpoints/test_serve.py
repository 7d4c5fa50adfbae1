"""`woqgemm serve`, as a process of its own on the loopback address, and the real client."""

import json
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import openai
import pytest
import tiny_models
import tokenizers
import torch
import transformers

import woqgemm
from woqgemm.cli.main import main
from woqgemm.integrations.serving.sampling import Sampler
from woqgemm.integrations.serving.text import AnswerText

TEMPLATE = (
    "{% if messages[-1].role != 'user' %}{{ raise_exception('the user must speak last') }}"
    "{% endif %}w3 {% for m in messages %}{{ m.content }} {% endfor %}w4"
)
CHAT = [{"role": "user", "content": "w7 w8"}]
CONTEXT = 100_000  # an answer this long outlasts any test


@contextmanager
def serving(model, *options):
    command = [sys.executable, "-m", "woqgemm", "serve", str(model), "--port=0", *options]
    # A shell's background job ignores SIGINT, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as server:
        try:
            lines = []
            while not lines or not lines[-1].startswith("Serving"):
                lines.append(server.stderr.readline())
                assert lines[-1], "".join(lines)
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", lines[-1])[0]
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)
        finally:
            server.send_signal(signal.SIGINT)
            errors = server.communicate(timeout=60)[1]
        assert "Traceback" not in errors
        assert server.returncode == 130


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny_models.save(folder, eos_token_id=None, max_position_embeddings=CONTEXT)
    tiny_models.save_tokenizer(folder, chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--slots=2", f"--context={CONTEXT}", "--threads=1") as client:
        yield client


@pytest.fixture(scope="module")
def answer(folder):
    model = woqgemm.from_pretrained(folder)

    def answer(prompt, count, **options):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)
        return " ".join(f"w{token}" for token in tokens[0, len(prompt) :])

    return answer


def chat(client, **options):
    return client.chat.completions.create(**{"model": "any", "messages": CHAT} | options)


def send(client, method, path, body=None, kind="application/json"):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    connection.request(method, path, body, {"Content-Type": kind})
    return connection


def reply_of(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for_load(client, running, waiting):
    for _ in range(3000):
        if reply_of(send(client, "GET", "/health"))[1] == {"running": running, "waiting": waiting}:
            return
        time.sleep(0.02)
    pytest.fail(f"the server never had {running} running and {waiting} waiting")


def test_a_chat_gets_the_models_own_answer_whole_or_streamed(client, answer, folder):
    expected = answer([3, 7, 8, 4], 6)
    whole = chat(client, max_tokens=6)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 6)
    parts = [{"role": "user", "content": [{"type": "text", "text": "w7 w8"}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(client, messages=parts, max_completion_tokens=6, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 7 + ["length"]
    assert last.usage == whole.usage
    assert [model.id for model in client.models.list()] == [str(folder)]


def test_more_clients_than_slots_each_get_their_own_answer(client, answer):
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (1, 600, 9, 70, 3)]

    def ask(prompt):
        return client.completions.create(model="any", prompt=prompt, max_tokens=8).choices[0].text

    with ThreadPoolExecutor(5) as clients:
        assert list(clients.map(ask, prompts)) == [f" {answer(prompt, 8)}" for prompt in prompts]


def test_a_stop_string_ends_the_answer_and_is_left_out(client, answer):
    expected = answer([3, 7, 8, 4], 8)
    stop = " ".join(expected.split()[3:5])[1:]
    chunks = list(chat(client, stop=["never", stop], stream=True))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, chunks[-1].choices[0].finish_reason) == (expected.partition(stop)[0], "stop")


def test_each_request_has_its_own_sampling(client, answer):
    def text(**options):
        return chat(client, max_tokens=12, **options).choices[0].message.content

    asked = [{"temperature": 1.5, "seed": seed} for seed in (1, 1, 2)]
    asked += [{"temperature": 1e-40}, {"temperature": 2, "top_p": 0}]
    with ThreadPoolExecutor(5) as clients:
        first, again, other, cold, narrow = clients.map(lambda options: text(**options), asked)
    assert first == again != other
    assert cold == narrow == answer([3, 7, 8, 4], 12)
    penalty = {"repetition_penalty": 3.0}
    assert text(extra_body=penalty) == answer([3, 7, 8, 4], 12, **penalty) != cold


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[]", 400, "should be an object"),
        (b'{"prompt": "\xff"}', 400, "Invalid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        (b'{"prompt": "w5", "temperature": NaN}', 400, "temperature"),
        ({}, 400, "prompt: Field required"),
        ({"prompt": ""}, 400, "the prompt has 0 tokens"),
        ({"prompt": [96]}, 400, "holds token 96; the model has 0 to 95"),
        ({"prompt": [-1]}, 400, "holds token -1"),
        ({"prompt": ["w5", "w6"]}, 400, "prompt"),
        ({"prompt": [5] * CONTEXT}, 400, f"has {CONTEXT} tokens; this server takes 1 to 99999"),
        ({"prompt": "w" * 33 * CONTEXT}, 413, "more than 3200000 bytes"),
        ({"prompt": "w5", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "w5", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "w5", "stop": [""]}, 400, "stop"),
        ({"prompt": "w5", "n": 2}, 400, "n is not supported"),
        ({"prompt": "w5", "logprobs": 0}, 400, "logprobs is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(client, body, status, message):
    body = body if isinstance(body, bytes) else json.dumps(body)
    found, reply = reply_of(send(client, "POST", "/v1/completions", body))
    assert found == status
    assert message in reply["error"]["message"]


def test_other_refusals_reach_the_client(client):
    with pytest.raises(openai.BadRequestError, match="the user must speak last"):
        chat(client, messages=[{"role": "assistant", "content": "w5"}])
    with pytest.raises(openai.BadRequestError, match="tools is not supported"):
        chat(client, tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings"):
        client.embeddings.create(model="any", input="w5")
    assert reply_of(send(client, "POST", "/v1/completions", "{}", "text/plain"))[0] == 415


def test_a_full_queue_is_refused_and_hanging_up_frees_slots(client, answer):
    bodies = (json.dumps({"prompt": "w5", "stream": i % 2 == 0}) for i in range(18))
    endless = [send(client, "POST", "/v1/completions", body) for body in bodies]
    wait_for_load(client, 2, 16)
    with pytest.raises(openai.RateLimitError, match="18 requests are running or waiting"):
        chat(client)
    for connection in endless[1:]:
        connection.close()
    wait_for_load(client, 1, 0)
    assert chat(client, max_tokens=4).choices[0].message.content == answer([3, 7, 8, 4], 4)
    endless[0].close()
    wait_for_load(client, 0, 0)
    with ThreadPoolExecutor(2) as clients:  # the batch has both its places back too
        streams = list(clients.map(lambda _: chat(client, stream=True), range(2)))
    for stream in streams:
        assert [next(stream) for _ in range(2)][1].choices[0].delta.content
    for stream in streams:
        stream.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--slots=0", "--slots is 0"),
        ("--port=70000", "--port is 70000"),
        ("--port=0 --context=100001", "the model takes 100000"),
        ("--port={taken}", "Address already in use"),
    ],
)
def test_a_bad_command_gets_one_line(folder, capsys, options, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = options.format(taken=taken.getsockname()[1]).split()
        assert main(["serve", str(folder), *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (0, 0.99), (400, 0.5)])
def test_tokens_are_drawn_as_often_as_transformers_filters_say(top_k, top_p):
    scores = torch.randn(1, 600)
    expected = transformers.TemperatureLogitsWarper(0.7)(None, scores)
    expected = transformers.TopKLogitsWarper(top_k or 600)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected)[0].softmax(0)
    draws, evenly = random.Random(), (torch.arange(500) + 0.5) / 500
    draws.random = iter(evenly.tolist()).__next__
    sampler, counts = Sampler([1], 0.7, top_k, top_p, draws=draws), torch.zeros(600)
    for _ in evenly:
        sampler.choose(row := scores[0].clone(), [])
        counts[row.argmax()] += 1
    assert (counts - 500 * expected).abs().max() <= 1
    assert not counts[expected == 0].any()


def test_penalties_count_the_answers_tokens():
    sampler = Sampler([0], 0, frequency_penalty=0.5, presence_penalty=0.25, suppressed=[3])
    sampler.choose(scores := torch.zeros(5), [1, 2, 1])
    assert scores.tolist() == [0, -1.25, -0.75, -torch.inf, 0]


def test_a_character_is_held_back_until_its_last_byte():
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    text = AnswerText(tokenizer, tokenizer("€€").input_ids, ["ab"])
    pieces = [text.add(token) for token in tokenizer("é€aca").input_ids]
    assert [*pieces, text.finish()] == ["", "é", "", "", "€", "", "ac", "", "a"]


@pytest.mark.slow
def test_a_hub_model_answers_and_stops_by_itself():
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct") as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = chat(client, messages=question, temperature=0).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"), [("gpt2", {}), ("mistral", {"sliding_window": 5}), ("qwen3_moe", {})]
)
def test_other_kinds_of_model(tmp_path, kind, changes):
    tiny_models.save(tmp_path, kind, eos_token_id=None, **changes)
    tiny_models.save_tokenizer(tmp_path)
    prompt = tiny_models.TOKENS[:1]
    expected = woqgemm.from_pretrained(tmp_path).generate(prompt, max_new_tokens=9)[0, 9:]
    with serving(tmp_path) as client:
        reply = client.completions.create(model="any", prompt=prompt[0].tolist(), max_tokens=9)
        with pytest.raises(openai.BadRequestError, match="has no chat template"):
            chat(client)
    assert reply.choices[0].text.split() == [f"w{token}" for token in expected]
