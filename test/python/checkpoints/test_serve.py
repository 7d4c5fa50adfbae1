"""`woqgemm serve`, as a process of its own on the loopback address, and the real client."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
import pytest
import tiny_models
import torch

import woqgemm
from woqgemm.cli.main import main
from woqgemm.serving.app import Server
from woqgemm.serving.sampling import Bias

TEMPLATE = (
    "{% if messages[-1].role != 'user' %}{{ raise_exception('the user must speak last') }}"
    "{% endif %}w3 {% for m in messages %}{{ m.content }} {% endfor %}w4"
)
CHAT = [{"role": "user", "content": "w7 w8"}]
KEY = "sesame"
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
            yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)
        finally:
            server.send_signal(signal.SIGINT)
            try:
                errors = server.communicate(timeout=60)[1]
            finally:
                server.kill()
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
    options = [f"--context={CONTEXT}", f"--api-key={KEY}", "--allow-host=proxy.example"]
    with serving(folder, "--slots=2", "--threads=1", "--precision=exact", *options) as client:
        yield client


@pytest.fixture(scope="module")
def answer(folder):
    model = woqgemm.from_pretrained(folder, precision="exact")

    def answer(prompt, count, seed=0, **options):
        torch.manual_seed(seed)
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)
        return " ".join(f"w{token}" for token in tokens[0, len(prompt) :])

    return answer


def chat(client, **options):
    return client.chat.completions.create(**{"model": "any", "messages": CHAT} | options)


def send(client, method, path, body=None, kind="application/json", headers=()):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    usual = {"Content-Type": kind, "Authorization": f"Bearer {KEY}"}
    connection.request(method, path, body, usual | dict(headers))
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
    assert last.usage.total_tokens == 10
    assert last.usage.prompt_tokens_details.cached_tokens == 3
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
        ({"prompt": ["w5", 6]}, 400, "prompt"),
        ({"prompt": [5] * CONTEXT}, 400, f"has {CONTEXT} tokens; it must have 1 to 99999"),
        ({"prompt": "w" * 33 * CONTEXT}, 413, "more than 3200000 bytes"),
        ({"prompt": "w5", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "w5", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "w5", "stop": [""]}, 400, "stop"),
        ({"prompt": "w5", "n": 19}, 400, "19 choices; the limit is 18"),
        ({"prompt": "w5", "echo": True}, 400, "echo is not supported"),
        ({"prompt": "w5", "dry_multiplier": 0.8}, 400, "dry_multiplier is not supported"),
        ({"prompt": "w5", "logit_bias": {"96": 1}}, 400, "logit_bias names token 96"),
        ({"prompt": "w5", "json_schema": {}}, 400, "json_schema: "),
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
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    unread = {
        "tools": {"tools": [{"type": "function", "function": {"name": "f"}}]},
        "tool_calls": {"messages": [{"role": "assistant", "tool_calls": [call]}, *CHAT]},
        "reasoning_effort": {"reasoning_effort": "low"},
        "enable_thinking": {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        "chat_template": {"extra_body": {"chat_template_kwargs": {"chat_template": "w5"}}},
        "tool_choice": {"tool_choice": "required"},
    }
    for name, options in unread.items():
        with pytest.raises(openai.BadRequestError, match=name):
            chat(client, **options)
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
        ("--api-key=", "is empty"),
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


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Proxy.Example", "Origin": "https://proxy.example"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": ""}, 401),
    ],
    ids=str,
)
def test_only_its_own_names_and_its_key_are_answered(client, headers, status):
    assert reply_of(send(client, "GET", "/v1/models", headers=headers))[0] == status


def test_an_idle_server_ends_whichever_thread_gets_the_signal():
    server = Server("any", SimpleNamespace(slots=1, context=1))
    gives_up = threading.Timer(30, server.stop)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gives_up.start()
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            server.work()
        assert gives_up.is_alive()
    finally:
        gives_up.cancel()
        signal.signal(signal.SIGINT, previous)


def test_several_prompts_and_choices(client, answer):
    reply = client.completions.create(model="any", prompt=[[1, 2], [5]], max_tokens=3, n=2)
    expected = [f" {answer(prompt, 3)}" for prompt in ([1, 2], [1, 2], [5], [5])]
    assert [choice.text for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    options = {"max_tokens": 8, "temperature": 1}
    found = [choice.message.content for choice in chat(client, n=3, seed=4, **options).choices]
    assert found == [answer([3, 7, 8, 4], 8, seed, do_sample=True) for seed in (4, 5, 6)]


def test_logprobs_are_the_models_own(client, folder):
    model = woqgemm.from_pretrained(folder, precision="exact")
    tokens = model.generate(torch.tensor([[3, 7, 8, 4]]), max_new_tokens=3)
    top = model(tokens).logits[0, 3:-1].log_softmax(1).topk(2)
    names = [[f" w{token}" for token in row] for row in top.indices]
    options = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    chunks = [chunk.choices[0].logprobs for chunk in chat(client, stream=True, **options)]
    streamed = [entry for chunk in chunks if chunk for entry in chunk.content]
    for entries in (chat(client, **options).choices[0].logprobs.content, streamed):
        assert [[t.token for t in entry.top_logprobs] for entry in entries] == names
        assert [bytes(entry.bytes).decode() for entry in entries] == [row[0] for row in names]
        found = torch.tensor([[t.logprob for t in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(found, top.values, atol=1e-4, rtol=0)
    reply = client.completions.create(model="any", prompt=[3, 7, 8, 4], max_tokens=3, logprobs=2)
    old = reply.choices[0].logprobs
    assert [list(row) for row in old.top_logprobs] == names
    assert old.token_logprobs == pytest.approx(top.values[:, 0].tolist(), abs=1e-4)


def test_biases_penalties_and_min_p(client, answer):
    def text(**options):
        return chat(client, max_tokens=6, **options).choices[0].message.content

    assert text(logit_bias={"9": 100}) == "w9 w9 w9 w9 w9 w9"
    expected = answer([3, 7, 8, 4], 6, 1, do_sample=True, min_p=0.6)
    assert text(seed=1, extra_body={"min_p": 0.6}) == expected != text(seed=1, temperature=1)
    bias, ids = Bias({3: -9.0}, frequency=0.5, presence=0.25), torch.tensor([[0, 1, 2, 1]])
    assert bias(ids[:, :1], torch.zeros(1, 5)).tolist() == [[0, 0, 0, -9, 0]]
    assert bias(ids, torch.zeros(1, 5)).tolist() == [[0, -1.25, -0.75, -9, 0]]


@pytest.mark.slow
def test_a_hub_model_answers_and_stops_by_itself():
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct") as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = chat(client, messages=question, temperature=0).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
