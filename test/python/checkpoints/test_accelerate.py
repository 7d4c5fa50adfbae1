"""An accelerated model against its twin, which is transformers' own but for the linear layers."""

import copy
import inspect
import pickle
import weakref

import pytest
import tiny_models
import torch
import transformers
from torch._dynamo.utils import counters

import woqgemm
from woqgemm.integrations import decoder_ops
from woqgemm.integrations.accelerate import accelerate, restore
from woqgemm.integrations.cache import GrowingLayer

FUSED = ["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"]
TOKENS = torch.randint(3, 96, (2, 30), generator=torch.Generator().manual_seed(1))
PADDED = {
    "input_ids": TOKENS[:, :9],
    "attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long(),
}
ONE = {"input_ids": TOKENS[:1, :7]}


def twins(kind="llama", compile=False, **changes):
    model = tiny_models.build(kind, **{"eos_token_id": None, "pad_token_id": 0} | changes)
    fast = woqgemm.quantize_model(model, precision="exact")
    restore(plain := copy.deepcopy(fast))
    if compile:
        accelerate(fast, compile=True)
    return fast, plain


@pytest.fixture
def calls(monkeypatch):
    """The names of the native operators that were called, with the shape of their first operand."""
    seen = []
    for name in ("project_heads", "add_gated_mlp", "attend", "attend_paged", "decode_layer"):
        op = getattr(decoder_ops, name)

        def noted(x, *rest, name=name, op=op):
            seen.append((name, tuple(x.shape)))
            return op(x, *rest)

        monkeypatch.setattr(decoder_ops, name, noted)
    return seen


def count(calls, name):
    return sum(called == name for called, _ in calls)


def generate(model, **options):
    torch.manual_seed(3)
    return model.generate(
        **{"max_new_tokens": 5} | options, output_logits=True, return_dict_in_generate=True
    )


def assert_generate_alike(fast, plain, **options):
    actual, expected = generate(fast, **options), generate(plain, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=3e-5, rtol=0)


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def assert_chats_alike(fast, plain):
    logits = []
    for model in (fast, plain):
        first = generate(model, **PADDED)
        tokens = torch.cat((first.sequences, TOKENS[:, 20:26]), 1)
        mask = torch.nn.functional.pad(PADDED["attention_mask"], (0, 11), value=1)
        mask[0, 14:17] = 0  # padding before the second question
        cache = {name: value for name, value in first.items() if value is cache_of(first)}
        logits.append(generate(model, input_ids=tokens, attention_mask=mask, **cache).logits)
    torch.testing.assert_close(*logits, atol=3e-5, rtol=0)


@pytest.mark.parametrize("kind", FUSED)
def test_fused_layers_give_the_models_own_logits(kind, calls):
    fast, plain = twins(kind, sliding_window=None)
    assert_generate_alike(fast, plain, **ONE)
    assert count(calls, "project_heads") == count(calls, "attend") == 2
    assert count(calls, "decode_layer") == 2 * 4
    assert_generate_alike(fast, plain, **PADDED)
    torch.testing.assert_close(*map(tiny_models.logits, (fast, plain)), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"hidden_act": "gelu", "head_dim": 24}),
        ("llama", {"is_causal": False}),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
                "max_position_embeddings": 8,
            },
        ),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": None}),
        ("gpt2", {}),
        ("gpt_oss", {}),
    ],
)
def test_other_configurations_and_classes(kind, changes):
    fast, plain = twins(kind, **changes)
    assert_generate_alike(fast, plain, **ONE)
    assert_chats_alike(fast, plain)


@pytest.mark.parametrize("kind", ["bert", "whisper"])
def test_encoders_attend_natively(kind, calls):
    fast, plain = twins(kind, eos_token_id=1)
    torch.testing.assert_close(*map(tiny_models.logits, (fast, plain)), atol=3e-5, rtol=0)
    assert count(calls, "attend") == {"bert": 2, "whisper": 3}[kind]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "repetition_penalty": 1.5},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"prefill_chunk_size": 3},
        {"prompt_lookup_num_tokens": 2, "max_new_tokens": 20},
        {"max_new_tokens": 270},  # outgrows the cache's first room
    ],
)
def test_each_way_to_generate(options):
    assert_generate_alike(
        *twins(num_hidden_layers=1, max_position_embeddings=512), **ONE, **options
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_as_near_to_fp32_as_the_models_own(dtype):
    fast, plain = (model.to(dtype) for model in twins())
    with torch.no_grad():
        ours, theirs, exact = (
            m(TOKENS).logits for m in (fast, plain, copy.deepcopy(plain).float())
        )
    assert (ours - exact).norm() < (theirs - exact).norm()


def test_only_the_last_token_finishes_the_last_layer_unless_more_is_asked_for(calls):
    fast, plain = twins()
    generate(fast, **ONE, max_new_tokens=1)
    assert [shape[1] for name, shape in calls if name == "add_gated_mlp"] == [7, 1]
    states = [generate(m, **ONE, output_hidden_states=True).hidden_states for m in (fast, plain)]
    torch.testing.assert_close(*states, atol=3e-5, rtol=0)
    calls.clear()
    generate(fast, **ONE, max_new_tokens=1)
    assert count(calls, "project_heads") == 2


@pytest.mark.parametrize(
    "name",
    [
        *("norm", "embed_tokens", "layers.1", "layers.1.input_layernorm", "layers.1.self_attn"),
        *(f"layers.1.self_attn.{name}_proj" for name in "ko"),
        *(f"layers.1.{name}" for name in ("post_attention_layernorm", "mlp", "mlp.act_fn")),
        *("layers.1.mlp.down_proj", "layers.1.mlp.experts"),
    ],
)
def test_a_hook_that_comes_later_sees_and_changes_what_it_would(name):
    models, shapes = twins("qwen3_moe" if "experts" in name else "llama"), []

    def negated(module, inputs, output):
        shapes.append((output[0] if isinstance(output, tuple) else output).shape)
        return (-output[0], None) if isinstance(output, tuple) else -output

    for model in models:
        generate(model, **ONE)
        model.get_submodule(f"model.{name}").register_forward_hook(negated)
    assert_generate_alike(*models, **ONE)
    assert shapes[:5] == shapes[5:]


def test_a_window_holds_with_a_cache_that_keeps_everything():
    logits = [
        generate(model, **ONE, past_key_values=transformers.DynamicCache()).logits
        for model in twins("mistral", sliding_window=9)
    ]
    torch.testing.assert_close(*logits, atol=3e-5, rtol=0)


def test_a_step_returns_what_it_is_asked_for():
    outputs = []
    for model in twins("qwen3_moe"):
        cache = {"past_key_values": cache_of(generate(model, **ONE, max_new_tokens=1))}
        with torch.no_grad():
            for i, asked in enumerate([{}, {"output_router_logits": True}, {"return_dict": False}]):
                step = {"input_ids": TOKENS[:1, i : i + 1], "position_ids": torch.tensor([[7 + i]])}
                output = model.model(**step, **cache, **asked)
                outputs.append((type(output), len(output), inspect.signature(model.model.forward)))
    assert outputs[:3] == outputs[3:]


def test_a_layer_that_is_replaced_later_is_used():
    models = twins()
    for model in models:
        layer = model.model.layers[0]
        layer.self_attn.v_proj = torch.nn.Sequential(layer.self_attn.v_proj, torch.nn.Tanh())
        layer.mlp.up_proj = model.model.layers[1].mlp.up_proj
    assert_generate_alike(*models, **ONE)


def test_gradients_and_exports_do_not_go_through_the_native_steps():
    fast, plain = twins()
    for model in (fast, plain):
        model(TOKENS, labels=TOKENS).loss.backward()
    assert fast.model.embed_tokens.weight.grad.equal(plain.model.embed_tokens.weight.grad)
    with torch.no_grad():
        program = torch.export.export(fast, (TOKENS,), {"use_cache": False})
    assert "woqgemm._" not in program.graph_module.code


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fast_and_outlives_the_original(duplicate, calls):
    fast, plain = twins()
    second, original = duplicate(fast), weakref.ref(fast.model.layers[0])
    del fast
    assert original() is None
    assert_generate_alike(second, plain, **ONE)
    assert count(calls, "decode_layer") == 2 * 4


@torch.no_grad()
def test_a_method_outlives_the_model_that_it_came_from():
    expected = twins()[1].model(TOKENS)[0]
    for body in (twins()[0].model.forward, twins()[0].model.float()):
        torch.testing.assert_close(body(TOKENS)[0], expected, atol=3e-5, rtol=0)


def test_loading_accelerates_a_model_and_dequantizing_leaves_no_trace(tmp_path, calls):
    tiny_models.save(tmp_path, eos_token_id=None, pad_token_id=0)
    config = {"quantization_config": woqgemm.WoqConfig(precision="exact")}
    for model in (
        woqgemm.from_pretrained(tmp_path, precision="exact"),
        woqgemm.from_pretrained(
            tmp_path, precision="exact", compile=True, output_loading_info=True
        )[0],
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **config),
    ):
        calls.clear()
        assert_generate_alike(model, twins()[1], **ONE)
        assert count(calls, "decode_layer") == 2 * 4
    assert b"woqgemm" not in pickle.dumps(model.dequantize())


@pytest.mark.slow
def test_a_caller_can_compile_the_whole_model_as_one_graph():
    torch.compiler.reset()
    fast, plain = twins()
    graphs = []
    whole = torch.compile(fast, backend=lambda g, _: graphs.append(g) or g.forward, fullgraph=True)
    torch.testing.assert_close(*map(tiny_models.logits, (whole, plain)), atol=3e-5, rtol=0)
    assert "woqgemm._" not in graphs[0].code


def test_a_cache_grows_in_place_and_never_changes_what_it_gave_out():
    parts = torch.randn(4, 2, 1, 2, 1, 16)
    layer = GrowingLayer()
    with torch.no_grad():
        first, _ = layer.update(*parts[0])
        shallow = GrowingLayer()
        vars(shallow).update(vars(layer))
        copies = [shallow, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
        second, _ = layer.update(*parts[1])
        assert second.data_ptr() == first.data_ptr()
        layer.crop(-1)
        for other in (*copies, layer):
            assert other.update(*parts[2])[1].equal(torch.cat((parts[0, 1], parts[2, 1]), 2))
    assert second.equal(torch.cat((parts[0, 0], parts[1, 0]), 2))


def test_continuous_batching_attends_to_its_pages_in_place(calls):
    fast, plain = twins()
    prompts = [TOKENS[0].tolist(), TOKENS[1, :5].tolist(), TOKENS[0, :20].tolist()]
    results = fast.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=32, page_size=8, max_batch_tokens=16),
        progress_bar=False,
    )
    assert count(calls, "attend_paged") > 12
    for result in results.values():
        expected = plain.generate(torch.tensor([result.prompt_ids]), max_new_tokens=6)
        assert result.generated_tokens == expected[0, -6:].tolist()
    assert len(results) == 3


def graphs():
    return counters["stats"]["unique_graphs"]


def test_two_graphs_serve_every_layer_and_length(monkeypatch):
    monkeypatch.setattr(
        "woqgemm.integrations.compile.backend", lambda graph, *_, **__: graph.forward
    )
    from woqgemm.integrations.compile import _compiled_forward

    torch.compiler.reset()
    _compiled_forward.cache_clear()
    fast, plain = twins("gpt2", compile=True, n_layer=3, n_positions=300)
    before = graphs()
    assert_generate_alike(fast, plain, **ONE)
    assert_generate_alike(fast, plain, input_ids=TOKENS[:1, :12], max_new_tokens=270)
    _compiled_forward.cache_clear()
    assert graphs() == before + 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("gpt2", {}), ("gemma2", {"sliding_window": 5}), ("gpt_oss", {})],
)
def test_compiled_layers(kind, changes):
    torch.compiler.reset()
    fast, plain = twins(kind, compile=True, **changes)
    woqgemm.report(clear=True)
    assert_generate_alike(fast, plain, **ONE)
    assert {entry.status for entry in woqgemm.report()} >= {"fused"}
    assert_generate_alike(fast, plain, **PADDED, num_beams=2)
    assert_chats_alike(fast, plain)


@pytest.mark.slow
def test_a_compiled_encoder():
    torch.compiler.reset()
    fast, plain = twins("bert", compile=True)
    woqgemm.report(clear=True)
    torch.testing.assert_close(*map(tiny_models.logits, (fast, plain)), atol=3e-5, rtol=0)
    assert {entry.status for entry in woqgemm.report()} >= {"fused"}
