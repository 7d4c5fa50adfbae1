import pytest
import tiny_models
import torch
from torch._dynamo.utils import counters

import woqgemm
from woqgemm.models import decode, decode_llama
from woqgemm.models.decode_replay import Replayer, recording_backend

KINDS = ["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"]
PROMPT = tiny_models.TOKENS[:1]
TOKENS = torch.randint(3, 96, (1, 140), generator=torch.Generator().manual_seed(1))


def quantized(kind="llama", **changes):
    return woqgemm.quantize_model(tiny_models.build(kind, eos_token_id=None, **changes))


def logits_by_steps(decoder, tokens, prompt_length):
    rows = [decoder.start(tokens[:, :prompt_length].clone(), tokens.shape[1])]
    rows += [decoder.step(tokens[:, i : i + 1]) for i in range(prompt_length, tokens.shape[1])]
    return torch.cat(rows)


def assert_logits_are_the_models(model, decoder, length, prompt_length):
    with torch.no_grad():
        expected = model(TOKENS[:, :length]).logits[0, prompt_length - 1 :]
    actual = logits_by_steps(decoder, TOKENS[:, :length], prompt_length)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_position_has_the_models_own_logits(kind):
    model = quantized(kind)
    decoder = decode.decoder_for(model, 12)
    assert isinstance(decoder, decode_llama.LlamaDecoder)
    for length, prompt_length in [(12, 7), (12, 1), (5, 2), (12, 12)]:
        assert_logits_are_the_models(model, decoder, length, prompt_length)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_as_near_to_fp32_as_the_models_own(dtype):
    model = quantized().to(dtype)
    ours = logits_by_steps(decode.decoder_for(model, 40), TOKENS[:, :40], 8)
    theirs = logits_by_steps(decode.ForwardDecoder(model), TOKENS[:, :40], 8)
    with torch.no_grad():
        exact = model.float()(TOKENS[:, :40]).logits[0, 7:]
    assert (ours - exact).norm() < 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize("temperature", [0.0, 0.8])
@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2}, {"eos_token_id": 9}]
)
def test_the_tokens_are_those_of_generate(temperature, settings):
    model = quantized(tie_word_embeddings=True)
    model.generation_config.update(**settings)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    torch.manual_seed(3)
    expected = model.generate(PROMPT, max_new_tokens=24, **sampling)
    torch.manual_seed(3)
    decoder = decode.decoder_for(model, 33)
    actual = decode.generate(model, PROMPT, 24, temperature=temperature, decoder=decoder)
    assert actual.tolist() == expected.tolist()


def test_rotary_angles_that_change_with_the_length_are_followed():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, twin = (quantized(rope_parameters=dict(rope), max_position_embeddings=8) for _ in "ab")
    expected = logits_by_steps(decode.ForwardDecoder(twin), TOKENS[:, :14], 5)
    actual = logits_by_steps(decode.decoder_for(model, 14), TOKENS[:, :14], 5)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"), [("gpt2", {}), ("gemma2", {}), ("mistral", {"sliding_window": 11})]
)
def test_other_models_run_through_their_own_forward(kind, changes):
    model = quantized(kind, **changes)
    assert not decode_llama.fits(model, 12)
    assert_logits_are_the_models(model, decode.decoder_for(model, 12), 12, 4)


def test_a_window_that_the_sequence_does_not_outgrow_is_no_obstacle():
    model = quantized("mistral", sliding_window=12)
    assert decode_llama.fits(model, 12)
    assert_logits_are_the_models(model, decode.decoder_for(model, 12), 12, 4)


def test_a_hook_on_a_layer_is_not_bypassed():
    model = quantized()
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: -output)
    assert_logits_are_the_models(model, decode.decoder_for(model, 8), 8, 4)


def test_a_full_cache_is_an_error():
    decoder = decode.decoder_for(quantized(), 9)
    decoder.start(PROMPT, 9)
    with pytest.raises(ValueError, match="has 10 tokens; its capacity is 9"):
        decoder.step(PROMPT[:, :1])


def test_one_graph_serves_every_layer_length_and_sequence():
    torch.compiler.reset()
    model = quantized(num_hidden_layers=3, max_position_embeddings=256)
    decoder = decode.decoder_for(model, 140, compile=True)
    graphs = counters["stats"]["unique_graphs"]
    for length, prompt_length in [(12, 5), (140, 2), (4, 3)]:
        assert_logits_are_the_models(model, decoder, length, prompt_length)
    assert counters["stats"]["unique_graphs"] == graphs + 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
def test_compiled_prompts_of_any_length(kind):
    torch.compiler.reset()
    model = quantized(kind, **{"n_positions" if kind == "gpt2" else "max_position_embeddings": 256})
    decoder = decode.decoder_for(model, 140, compile=True)
    for length, prompt_length in [(140, 130), (140, 137), (140, 1)]:
        assert_logits_are_the_models(model, decoder, length, prompt_length)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_replay_follows_the_guards_and_leaves_broken_graphs_alone(monkeypatch, breaks):
    monkeypatch.setattr("woqgemm.inductor.backend", lambda graph, inputs: graph.forward)
    torch.compiler.reset()

    def layer(x, weight):
        x = x * weight if len(x) < 4 else x - weight
        if breaks:
            torch._dynamo.graph_break()
        return x + 1

    compiled, entries = torch.compile(layer, backend=recording_backend, dynamic=True), []

    def entered(*arguments):
        entries.append(length)
        return compiled(*arguments)

    replayer, weights = Replayer(), [torch.randn(1) for _ in range(3)]
    for length in range(2, 7):
        replayer.new_token()
        for key, weight in enumerate(weights):
            x = torch.randn(length)
            assert replayer.call(key, (x, length), entered, x, weight).equal(layer(x, weight))
    assert [entries.count(n) for n in range(2, 7)] == ([3] * 5 if breaks else [3, 1, 3, 1, 1])
