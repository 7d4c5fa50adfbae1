"""A model with programs, against its twin: transformers' own but for the linear layers."""

import copy
import gc
import inspect
import os
import pickle
import weakref

import peft
import pytest
import tiny_models
import torch
import transformers

import woqgemm
from woqgemm.hf import layers
from woqgemm.hf.accelerate import restore, runner_of
from woqgemm.program import masks, native, scope
from woqgemm.program.lowering import Executable

TOKENS = torch.randint(3, 96, (2, 30), generator=torch.Generator().manual_seed(1))
PADDED = {
    "input_ids": TOKENS[:, :9],
    "attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long(),
}
ONE = {"input_ids": TOKENS[:1, :7]}


def twins(kind="llama", **changes):
    model = tiny_models.build(kind, **{"eos_token_id": None, "pad_token_id": 0} | changes)
    fast = woqgemm.quantize_model(model, precision="exact")
    restore(plain := copy.deepcopy(fast))
    return fast, plain


def regions(model, **options):
    """The executor's parallel regions in `generate`, once all is recorded."""
    generate(model, **options)
    with native.timing() as timer:
        generate(model, **options)
    return timer["regions"]


@pytest.fixture
def prompts_as_programs(monkeypatch):
    monkeypatch.setattr(layers, "LEAST_PROMPT_VALUES", 1)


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


@pytest.mark.parametrize("kind", ["llama", "mistral", "mixtral", "qwen2_moe", "qwen3", "qwen3_moe"])
def test_a_token_is_one_region_and_gives_the_models_own_logits(kind, prompts_as_programs):
    fast, plain = twins(kind)
    for inputs in (ONE, PADDED):
        assert_generate_alike(fast, plain, **inputs)
        assert regions(fast, **inputs) == 5
    assert_generate_alike(fast, plain, input_ids=TOKENS[:1])
    with torch.no_grad():
        torch.testing.assert_close(fast(TOKENS).logits, plain(TOKENS).logits, atol=3e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss"])
def test_the_call_that_is_recorded_has_the_bits_of_later_ones(kind, prompts_as_programs):
    fast, _ = twins(kind, intermediate_size=160)
    for tokens in (TOKENS[:1], TOKENS):
        first, second = (generate(fast, input_ids=tokens).logits for _ in "12")
        torch.testing.assert_close(first, second, atol=0, rtol=0)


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
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.7}),
        ("gpt2", {}),
        ("gpt_oss", {}),
    ],
)
def test_other_configurations_and_classes(kind, changes):
    fast, plain = twins(kind, **changes)
    assert_generate_alike(fast, plain, **ONE)
    assert_chats_alike(fast, plain)


def test_a_rotation_that_changes_with_the_length_is_an_input():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 10}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "factor": 4.0}
    fast, plain = twins(rope_parameters=rope)
    for count in (8, 2):
        assert_generate_alike(fast, plain, **ONE, max_new_tokens=count)
    assert regions(fast, **ONE, max_new_tokens=8) == 8


@pytest.mark.parametrize("kind", ["bert", "whisper"])
def test_encoders_attend_natively(kind, monkeypatch):
    fast, plain = twins(kind, eos_token_id=1)
    calls, attend = [], native.attend._op
    monkeypatch.setattr(layers, "LEAST_WATCHED_VALUES", 0)
    monkeypatch.setattr(native.attend, "_op", lambda *args: calls.append(attend(*args)))
    torch.testing.assert_close(*map(tiny_models.logits, (fast, plain)), atol=3e-5, rtol=0)
    assert len(calls) >= 2 if kind == "bert" else calls


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_compile_makes_programs_for_shapes_that_recur(kind, tmp_path):
    tiny_models.build(kind, eos_token_id=1).save_pretrained(tmp_path)
    plain = woqgemm.from_pretrained(tmp_path, precision="exact")
    fast = woqgemm.from_pretrained(tmp_path, precision="exact", compile=True)
    fast = pickle.loads(pickle.dumps(fast))
    for call in range(layers.RECURRENCES + 3):
        tokens = torch.randint(3, 50, (2, 20))
        inputs = {
            "input_ids": tokens,
            "attention_mask": torch.arange(20) < torch.tensor([[20], [call + 4]]),
        }
        inputs |= {"decoder_input_ids": tokens, "use_cache": False} if kind == "t5" else {}
        with torch.no_grad():
            torch.testing.assert_close(fast(**inputs)[0], plain(**inputs)[0], atol=3e-5, rtol=0)
        assert has_program(fast) == (call >= layers.RECURRENCES)
    assert not has_program(plain)


def test_collecting_garbage_does_not_disturb_a_recording():
    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if os.getpid() in littering:
                Litter()

    fast, _ = twins("llama")
    littering, thresholds = {os.getpid()}, gc.get_threshold()
    Litter()
    gc.set_threshold(20, 10**6, 10**6)
    try:
        first = tiny_models.logits(fast)
    finally:
        littering.clear()
        gc.set_threshold(*thresholds)
    assert has_program(fast) and gc.isenabled()
    assert torch.equal(first, tiny_models.logits(fast))


def has_program(model):
    runners = filter(None, map(runner_of, model.modules()))
    return any(isinstance(runner.last, Executable) for runner in runners)


def test_whispers_decoder_runs_as_programs():
    fast, plain = twins("whisper", eos_token_id=1, begin_suppress_tokens=None)
    for batch in (1, 2):
        inputs = {"input_features": torch.randn(batch, 8, 32), "suppress_tokens": [1]}
        assert_generate_alike(fast, plain, **inputs)
    assert "decoder.layers.0: a native program" in woqgemm.explain(fast)


def test_the_text_part_of_a_vision_model_runs_as_programs():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4)
    text = tiny_models.build(eos_token_id=None, pad_token_id=0).config
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_id=2)
    fast = transformers.LlavaForConditionalGeneration(config).eval()
    restore(plain := copy.deepcopy(woqgemm.quantize_model(fast, precision="exact")))
    tokens = torch.tensor([[5, 2, 2, 2, 2, 7]])
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 8, 8)}
    assert_generate_alike(fast, plain, **inputs)
    assert regions(fast, **inputs) == 5


def test_an_unmerged_adapter_is_part_of_the_program():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    models = []
    for model in twins():
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, config).eval())
    assert_generate_alike(*models, **ONE)
    assert regions(models[0], **ONE) == 5
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_generate_alike(*models, **ONE)
    for model in models:
        model.get_submodule("base_model.model.model.layers.1.mlp.down_proj").scale_layer(3)
    assert_generate_alike(*models, **ONE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_plain_calls_of_1_to_16_tokens_over_a_cache(mode):
    fast, plain = twins("mistral", sliding_window=12, max_position_embeddings=512)
    caches = [transformers.DynamicCache(config=fast.config) for _ in "12"]
    for count in (3, 1, 16, 2, 16, 1, 17, 1):
        with mode(), native.timing() as timer:
            logits = [
                model(TOKENS[:, :count], past_key_values=cache).logits
                for model, cache in zip((fast, plain), caches, strict=True)
            ]
        torch.testing.assert_close(*logits, atol=3e-5, rtol=0)
        assert bool(timer["regions"]) == (count <= 16)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("as_programs", [False, True])
def test_a_long_prompts_mask_is_never_written_out(kind, as_programs, monkeypatch):
    monkeypatch.setattr(masks, "LEAST_PAIRS", 400)
    monkeypatch.setattr(masks, "_SLAB_PAIRS", 500)
    monkeypatch.setattr(layers, "LEAST_PROMPT_VALUES", 1 if as_programs else 1 << 30)
    written, write = [], masks.Masks._write
    monkeypatch.setattr(masks.Masks, "_write", lambda *args: written.append(write(*args)))
    fast, plain = twins(kind, sliding_window=7)
    mask = torch.ones_like(TOKENS)
    mask[0, 11:14] = mask[1, :4] = 0
    for _ in range(2):
        with torch.no_grad():
            logits = [model(TOKENS, attention_mask=mask).logits for model in (fast, plain)]
        torch.testing.assert_close(*logits, atol=3e-5, rtol=0)
    # Attention that the model spells out reads the mask, unless it is a program's.
    assert bool(written) == (kind == "gpt_oss" and not as_programs)

    seen = []
    for model in (fast, plain):
        model.model.layers[1].register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
        )
        with torch.no_grad():
            model(TOKENS, attention_mask=mask)
    assert seen[0].equal(seen[1])


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "repetition_penalty": 1.5},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"prefill_chunk_size": 3},
        {"prompt_lookup_num_tokens": 2, "max_new_tokens": 20},
        {"max_new_tokens": 270},  # outgrows the cache's first buffers
    ],
)
def test_each_way_to_generate(options):
    assert_generate_alike(
        *twins(num_hidden_layers=1, max_position_embeddings=512), **ONE, **options
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_round_where_the_models_own_do(dtype):
    """So the two are nearer to each other than either is to fp32's."""
    fast, plain = (model.to(dtype) for model in twins())
    with torch.no_grad():
        ours, theirs, exact = (
            m(TOKENS[:, :16]).logits for m in (fast, plain, copy.deepcopy(plain).float())
        )
    assert (ours - theirs).norm() < (theirs - exact).norm()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_only_the_last_token_finishes_the_last_layer_unless_more_is_read(
    kind, prompts_as_programs, monkeypatch
):
    fast, plain = twins(kind)
    texts, run = [], scope.Scope.run

    def noting(self, calls):
        texts[:] = [call.executable.segments[0].text for call in calls]
        run(self, calls)

    def rows():
        lines = [line.split() for line in texts[0].split("\n")]
        return [
            int(words[words.index("at") + 5])
            for words in lines
            if words[0] in ("product", "experts")
        ]

    monkeypatch.setattr(scope.Scope, "run", noting)
    assert_generate_alike(fast, plain, input_ids=TOKENS[:1], max_new_tokens=1)
    assert rows()[0] == 30 and set(rows()[1:]) == {1}
    states = []
    for model in (fast, plain):
        model.model.register_forward_hook(lambda _, __, output: states.append(output[0]))
        generate(model, input_ids=TOKENS[:1], max_new_tokens=1)
    assert set(rows()) == {30}
    torch.testing.assert_close(*states, atol=3e-5, rtol=0)


def test_hidden_states_and_attentions_are_those_of_the_model():
    fast, plain = twins("gpt_oss")
    generate(fast, **ONE)
    for name in ("hidden_states", "attentions"):
        found = [generate(m, **ONE, **{f"output_{name}": True})[name] for m in (fast, plain)]
        torch.testing.assert_close(*found, atol=3e-5, rtol=0)
    assert regions(fast, **ONE) == 5


def test_a_program_that_fails_its_check_is_not_used(monkeypatch):
    fast, plain = twins(intermediate_size=112)
    monkeypatch.setattr(native, "run", lambda calls: None)
    assert_generate_alike(fast, plain, **ONE)
    assert "failed its check" in woqgemm.explain(fast)


def test_explain_says_what_is_native_and_why_the_rest_is_not():
    class Cumulative(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(-1)

    fast, _ = twins(num_hidden_layers=4)
    fast.model.layers[2].mlp.act_fn = Cumulative()
    fast.model.layers[3].mlp.register_forward_hook(lambda *_: None)
    text = woqgemm.explain(fast)
    assert "model.layers.0 to model.layers.1: a native program, whose steps are 4 product" in text
    assert "torch runs aten.cumsum.default, because the executor lacks it" in text
    assert "model.layers.3: torch's, because it has a hook on mlp" in text
    assert "no list of quantized" in woqgemm.explain(torch.nn.Sequential())


def test_importing_woqgemm_changes_nothing_for_another_model():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    generate(twins()[0], **ONE)
    assert transformers.AttentionInterface()["sdpa"] is sdpa_attention_forward
    cache = cache_of(generate(tiny_models.build(pad_token_id=0), **ONE))
    assert {type(layer) for layer in cache.layers} == {transformers.DynamicLayer}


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
def test_a_copy_is_fast_and_outlives_the_original(duplicate):
    fast, plain = twins()
    generate(fast, **ONE)
    second, original = duplicate(fast), weakref.ref(fast.model.layers[0])
    del fast
    assert original() is None
    assert_generate_alike(second, plain, **ONE)
    assert regions(second, **ONE) == 5


@torch.no_grad()
def test_a_method_outlives_the_model_that_it_came_from():
    expected = twins()[1].model(TOKENS)[0]
    for body in (twins()[0].model.forward, twins()[0].model.float()):
        torch.testing.assert_close(body(TOKENS)[0], expected, atol=3e-5, rtol=0)


def test_loading_accelerates_a_model_and_dequantizing_leaves_no_trace(tmp_path):
    tiny_models.save(tmp_path, eos_token_id=None, pad_token_id=0)
    config = {"quantization_config": woqgemm.WoqConfig(precision="exact")}
    for model in (
        woqgemm.from_pretrained(tmp_path, precision="exact"),
        woqgemm.from_pretrained(
            tmp_path, precision="exact", compile=True, output_loading_info=True
        )[0],
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **config),
    ):
        assert_generate_alike(model, twins()[1], **ONE)
        assert regions(model, **ONE) == 5
    assert b"woqgemm" not in pickle.dumps(model.dequantize())


@pytest.mark.slow
def test_a_caller_can_compile_the_whole_model_as_one_graph():
    torch.compiler.reset()
    fast, plain = twins()
    graphs = []
    whole = torch.compile(fast, backend=lambda g, _: graphs.append(g) or g.forward, fullgraph=True)
    torch.testing.assert_close(*map(tiny_models.logits, (whole, plain)), atol=3e-5, rtol=0)
    assert "woqgemm._" not in graphs[0].code


@pytest.mark.slow
def test_a_caller_can_compile_one_layer_among_programs():
    torch.compiler.reset()
    fast, plain = twins(num_hidden_layers=3)
    fast.model.layers[1].compile(backend="eager")
    assert_generate_alike(fast, plain, **ONE)


def test_continuous_batching_gives_generates_tokens():
    fast, plain = twins()
    prompts = [TOKENS[0].tolist(), TOKENS[1, :5].tolist(), TOKENS[0, :20].tolist()]
    results = fast.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=32, page_size=8, max_batch_tokens=16),
        progress_bar=False,
    )
    for result in results.values():
        expected = plain.generate(torch.tensor([result.prompt_ids]), max_new_tokens=6)
        assert result.generated_tokens == expected[0, -6:].tolist()
    assert len(results) == 3
