"""The decoding loop gives each request what `generate` gives it alone."""

import gc

import huggingface_hub
import pytest
import small_configs
import tiny_models
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import woqgemm
from woqgemm.serving import scheduler as scheduling
from woqgemm.serving.answer import Request
from woqgemm.serving.reader import Reader
from woqgemm.serving.sampling import Sampler
from woqgemm.serving.scheduler import Scheduler

CHUNK = 16
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "num_local_experts": 0}
KINDS = {
    "llama": {},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], **MAMBA},
}
RECURRENT = ("qwen3_5_text", "granitemoehybrid")


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(scheduling, "CHUNK", CHUNK)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny_models.save_tokenizer(folder := tmp_path_factory.mktemp("words"))
    return transformers.AutoTokenizer.from_pretrained(folder)


def build(kind="llama", seed=0, **changes):
    sizes = tiny_models._DECODER | {"eos_token_id": None, "pad_token_id": 0}
    sizes |= {"tie_word_embeddings": False} | KINDS.get(kind, {}) | changes
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    )
    return woqgemm.quantize_model(model.eval(), precision="exact")


def words(count, seed=0):
    return torch.randint(3, 90, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def alone(model, prompt, count, seed=0, **options):
    torch.manual_seed(seed)
    ids = torch.tensor([prompt])
    tokens = model.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=count, **options)
    return tokens[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def ask(scheduler, prompt, count, **options):
    """The request, with the tokens that it has got so far."""

    def emit(delta):
        request.errors += [delta.error] if delta.error else []
        request.tokens += [delta.logprob.token] if delta.logprob else []

    request = Request(prompt, emit, count, logprobs=0, **options)
    request.tokens, request.errors = [], []
    scheduler.waiting.append(request)
    return request


def finish(scheduler, *requests):
    while scheduler.step():
        pass
    for request in requests:
        for error in request.errors:
            raise error
    return [request.tokens for request in requests]


def answer(scheduler, prompt, count, **options):
    return finish(scheduler, ask(scheduler, prompt, count, **options))[0]


def calls_of(model):
    """The shape of the tokens in each call from now on."""
    shapes = []

    def note(module, args, kwargs):
        shapes.append(tuple(kwargs["input_ids"].shape))

    model.register_forward_pre_hook(note, with_kwargs=True)
    return shapes


def assert_a_crowd_gets_generates_tokens(model, scheduler, **options):
    """Requests join and leave at different steps, and some wait for a slot."""
    cases = [(words(n, n), count) for n, count in ((3, 22), (37, 9), (1, 20), (9, 12), (20, 3))]
    requests = []
    for prompt, count in cases:
        requests.append(ask(scheduler, prompt, count, **options))
        scheduler.step()
    assert finish(scheduler, *requests) == [alone(model, *case) for case in cases]


@pytest.mark.parametrize("kind", KINDS)
def test_requests_share_steps_and_each_gets_generates_tokens(kind, tokenizer):
    scheduler = Scheduler(model := build(kind), tokenizer, slots=3)
    calls = calls_of(model)
    assert_a_crowd_gets_generates_tokens(model, scheduler)
    assert {(3, 1), (1, CHUNK)} <= set(calls)


@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_reads_only_what_is_new(kind, tokenizer):
    scheduler = Scheduler(model := build(kind), tokenizer, slots=2)
    first = words(24)
    request = ask(scheduler, first, 10, history=22)
    said, _ = finish(scheduler, request, ask(scheduler, words(5, 1), 12))
    as_said = [*first, *said, *words(6, 2)]
    rewritten = [*as_said[:38], 91, *words(9, 3)]  # as a template does that drops reasoning
    for prompt, history, cached in ((as_said, 38, 33), (rewritten, 46, 38), (rewritten, 46, 46)):
        request = ask(scheduler, prompt, 5, history=history)
        assert finish(scheduler, request) == [alone(model, prompt, 5)]
        assert request.cached_tokens in (cached, cached + (kind == "llama"))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_short_prompts_that_come_together_are_read_together(kind, tokenizer):
    scheduler = Scheduler(model := build(kind), tokenizer, slots=3)
    calls, prompts = calls_of(model), [words(count, count) for count in (8, 7, 2)]
    found = finish(scheduler, *(ask(scheduler, prompt, 5) for prompt in prompts))
    assert (2, 8) in calls
    assert found == [alone(model, prompt, 5) for prompt in prompts]


def test_a_shared_opening_is_copied_and_the_first_conversation_keeps_its_cache(tokenizer):
    scheduler = Scheduler(model := build(), tokenizer, slots=2)
    for prompt, cached in ((words(30), 0), ([*words(12), 91, 92], 12), ([*words(30), 93], 30)):
        request = ask(scheduler, prompt, 3)
        assert finish(scheduler, request) == [alone(model, prompt, 3)]
        assert request.cached_tokens == cached


def test_a_short_request_waits_for_one_chunk_of_a_long_prompt(tokenizer):
    scheduler = Scheduler(model := build(), tokenizer, slots=2)
    long = ask(scheduler, words(7 * CHUNK), 2)
    scheduler.step()
    calls, short = calls_of(model), ask(scheduler, [5], 6)
    while len(short.tokens) < 6:
        scheduler.step()
    assert max(count for _, count in calls) < CHUNK
    assert finish(scheduler, long) == [alone(model, long.prompt, 2)]


def test_a_request_starts_at_once_after_many_and_idle_slots_hold_only_tokens(tokenizer):
    scheduler = Scheduler(build(max_position_embeddings=4096), tokenizer, slots=8, context=4096)
    long = ask(scheduler, [5], 4000)
    for seed in range(70):
        request = ask(scheduler, words(4, seed), 1)
        scheduler.step()
        assert len(request.tokens) == 1
    long.is_cancelled = True
    finish(scheduler)
    gc.collect()
    held = [r.cache for r in gc.get_objects() if type(r) is Reader and r.model is scheduler.model]
    assert len(held) == 8
    assert sum(cache.layers[0].keys.shape[2] for cache in held) <= len(long.tokens) + 7 * 4


def long_rope(kind):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    length = {"original_max_position_embeddings": 32}
    return build(kind, rope_parameters=rope | length, **(length if kind == "phi3" else {}))


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_rope_that_depends_on_length_is_each_requests_own(kind, tokenizer):
    scheduler = Scheduler(model := long_rope(kind), tokenizer, slots=4)
    repeated = words(5) * 12
    cases = [(words(4), 20), (repeated[:26], 14), (repeated, 8), (repeated[:32], 3), (words(33), 3)]
    expected = [alone(model, *case) for case in cases]
    assert finish(scheduler, *(ask(scheduler, *case) for case in cases)) == expected
    assert [answer(scheduler, *case) for case in cases] == expected


def test_dynamic_rope_never_grows(tokenizer):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = build(rope_parameters=rope, max_position_embeddings=40)
    scheduler = Scheduler(model, tokenizer, slots=2, context=40)
    prompts = [words(3) * 10, words(7)]
    found = finish(scheduler, *(ask(scheduler, prompt, None) for prompt in prompts))
    assert model.model.rotary_emb.max_seq_len_cached == 40
    assert found == [alone(model, prompt, 40 - len(prompt)) for prompt in prompts]


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 1, "begin_suppress_tokens": list(range(80))},
        {"bad_words_ids": [[token] for token in range(60)], "repetition_penalty": 2.0},
        {"sequence_bias": [[[7], 3.0]], "forced_eos_token_id": 9},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.8, "typical_p": 0.9},
        {"do_sample": True, "min_p": 0.3, "suppress_tokens": list(range(40))},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_generation_config_holds(settings, tokenizer):
    plain = alone(model := build(), words(6), 12)
    model.generation_config.update(**settings)
    expected = alone(model, words(6), 12, seed=3)
    assert answer(Scheduler(model, tokenizer), words(6), 12, seed=3) == expected != plain


def test_tokens_without_a_seed_are_drawn_by_their_chances(tokenizer):
    logits, filters = torch.randn(600) * 2, [transformers.TopPLogitsWarper(0.5)]
    chances = filters[0](None, logits[None].clone())[0].softmax(0)
    sampler = Sampler(filters, transformers.GenerationConfig(do_sample=True), None)
    sampler._generator.manual_seed(0)
    drawn = torch.tensor([sampler.choose(None, logits) for _ in range(2000)])
    counts = drawn.bincount(minlength=600)
    assert ((counts - 2000 * chances).abs() <= 4 * (2000 * chances).sqrt()).all()


def test_a_request_that_fails_leaves_the_others_alone(tokenizer):
    scheduler = Scheduler(model := build(), tokenizer, slots=3)
    nothing = [lambda ids, scores: scores - torch.inf if ids.shape[1] > 6 else scores]
    failing = ask(scheduler, words(4), 9, processors=nothing)
    others = [ask(scheduler, words(5, seed), 9) for seed in (1, 2)]
    assert finish(scheduler, *others) == [alone(model, other.prompt, 9) for other in others]
    assert "leave no token" in str(*failing.errors)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_from_the_context_change_only_the_number_of_steps(kind, samples, tokenizer):
    model = build(kind)
    # It mostly goes round in a circle, so that guesses are both kept and taken back.
    circle = [[[token, 10 + (token - 9) % 7], 5.5 + 3 * samples] for token in range(10, 17)]
    circle += [[[token, 10], 5.0] for token in range(17, 96)]
    model.generation_config.update(sequence_bias=circle, do_sample=samples)
    prompt = [*range(10, 17), *range(10, 14)]
    expected, scheduler = alone(model, prompt, 70), Scheduler(model, tokenizer, remembers=False)
    assert scheduler.can.drafts == (kind not in RECURRENT)
    calls = calls_of(model)
    assert answer(scheduler, prompt, 70, seed=0) == expected
    assert (len(calls) == 70) if kind in RECURRENT else (len(calls) < 65), len(calls)


def test_drafts_stop_when_the_text_does_not_repeat(tokenizer):
    scheduler = Scheduler(model := build(), tokenizer, remembers=False)
    model.generation_config.update(no_repeat_ngram_size=3, do_sample=True, top_k=4)
    calls = calls_of(model)
    answer(scheduler, words(10), 100, seed=0)
    assert sum(count for _, count in calls[1:]) <= 104


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_draft_model_saves_steps_if_it_is_right_and_is_dropped_if_not(kind, tokenizer):
    model, prompt = build(kind), words(20)
    expected, calls, counts = alone(model, prompt, 60), calls_of(model), []
    for seed in (0, 1):
        draft = build(kind, seed)
        draft.num_parameters = lambda: 1
        scheduler = Scheduler(model, tokenizer, draft=draft, remembers=False)
        assert scheduler.can.chunks
        calls.clear()
        assert answer(scheduler, prompt, 60) == expected
        counts.append((len(calls), sum(count for _, count in calls) - len(prompt)))
    assert counts[0][0] < 25
    assert counts[1][1] < 70


@pytest.mark.parametrize(
    ("kind", "changes", "slots"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, 3),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 64}, 1),
    ],
)
def test_a_model_that_loses_or_hides_its_state_gets_no_short_cut(kind, changes, slots, tokenizer):
    scheduler = Scheduler(model := build(kind, **changes), tokenizer, slots=3)
    assert_a_crowd_gets_generates_tokens(model, scheduler)
    assert (scheduler.slots, scheduler.can.drafts) == (slots, False)


def test_a_model_with_an_encoder_takes_turns(tokenizer):
    model = woqgemm.quantize_model(
        tiny_models.build("t5", decoder_start_token_id=0), precision="exact"
    )
    model.generation_config.eos_token_id = None
    scheduler = Scheduler(model, tokenizer, slots=3)
    assert_a_crowd_gets_generates_tokens(model, scheduler)
    assert scheduler.slots == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_every_type_of_causal_model(kind, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(small_configs.CLASSES, kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    model = woqgemm.quantize_model(
        small_configs.save_small_model(kind, tmp_path)[0], precision="exact"
    )
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    try:
        alone(model, words(3), 3), alone(model, words(1), 3)
    except Exception as error:
        pytest.skip(f"generate fails: {error!r:.100}")
    scheduler = Scheduler(model, tokenizer, slots=3)
    print("CAN", kind, scheduler.can.chunks, scheduler.can.drafts, scheduler.can.batches)
    assert_a_crowd_gets_generates_tokens(model, scheduler)
    pair = [ask(scheduler, words(count, count), 3) for count in (7, 8)]
    assert finish(scheduler, *pair) == [alone(model, request.prompt, 3) for request in pair]
    prompt = words(4) * 3
    prompt += [*answer(scheduler, prompt, 8), 5, 6]
    assert answer(scheduler, prompt, 4) == alone(model, prompt, 4)
