"""A change that is made after a model has run as programs shows in its very next call."""

import contextvars
import copy
import io
import itertools
import math
import pickle
import random
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from test_programs import ONE, TOKENS, assert_generate_alike, cache_of, generate, regions, twins
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import woqgemm

SETTINGS = types.SimpleNamespace(factor=1.0)
FACTORS = [1.0]
FACTOR = contextvars.ContextVar("factor", default=1.0)


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return 2 * self.inner(*args, **kwargs)[0], None


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def halved_attention(*args, **kwargs):
    return sdpa_attention_forward(*args, **kwargs)[0] / 2, None


def appends_doubled(self, keys, values, *args, own=transformers.DynamicLayer.update, **kwargs):
    return own(self, keys, 2 * values, *args, **kwargs)


def unrotated(q, k, cos, sin, unsqueeze_dim=1):
    return q, k


PATCHES = {
    "mlp": lambda p: p.setattr(llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "layer": lambda p: p.setattr(
        llama.LlamaDecoderLayer, "forward", doubled(llama.LlamaDecoderLayer.forward)
    ),
    "function": lambda p: p.setattr(llama, "apply_rotary_pos_emb", unrotated),
    "inner function": lambda p: p.setattr(llama, "rotate_half", lambda x: x),
    "code": lambda p: p.setattr(llama.rotate_half, "__code__", (lambda x: -x).__code__),
    "torch": lambda p: p.setattr(torch.nn.functional, "silu", torch.tanh),
    "attention": lambda p: p.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", halved_attention
    ),
    "cache": lambda p: p.setattr(transformers.DynamicLayer, "update", appends_doubled),
    "global hook": lambda p: p.setitem(
        torch.nn.modules.module._global_forward_hooks,
        -1,
        lambda module, _, y: -y if type(module) is llama.LlamaMLP else y,
    ),
}


def differs(first, second):
    return (torch.stack(first.logits) - torch.stack(second.logits)).abs().max() > 1e-3


@pytest.mark.parametrize("name", PATCHES)
def test_patched_code(name):
    fast, plain = twins()
    before = generate(fast, **ONE)
    with pytest.MonkeyPatch.context() as patch:
        PATCHES[name](patch)
        assert_generate_alike(fast, plain, **ONE)
        assert differs(before, generate(plain, **ONE))
    assert_generate_alike(fast, plain, **ONE)


def drop_out(body):
    body.layers[1].self_attn.attention_dropout = 0.5
    body.layers[1].self_attn.train()


def other_class(module):
    module.__class__ = type("Other", (type(module),), {"forward": doubled(type(module).forward)})


EDITS = {
    "training": drop_out,
    "wrapper": lambda m: m.layers[0].add_module("self_attn", Doubled(m.layers[0].self_attn)),
    "twice": lambda m: m.layers.__setitem__(1, m.layers[0]),
    "removed": lambda m: m.layers.__delitem__(1),
    "attribute": lambda m: setattr(m.layers[1].self_attn, "scaling", 2.0),
    "epsilon": lambda m: setattr(m.norm, "variance_epsilon", 1.0),
    "instance method": lambda m: setattr(m.layers[1].mlp, "forward", torch.tanh),
    "class": lambda m: other_class(m.layers[1].mlp),
    "parameter": lambda m: m.layers[1].input_layernorm.register_parameter(
        "weight", torch.nn.Parameter(torch.full((64,), 2.0))
    ),
    "data": lambda m: setattr(m.layers[1].input_layernorm.weight, "data", torch.full((64,), 2.0)),
    "strides": lambda m: setattr(m.norm.weight, "data", m.norm.weight.data[:1].expand(64)),
    "values": lambda m: m.layers[0].input_layernorm.weight.data.mul_(3),
    "weight": lambda m: m.layers[0].mlp.up_proj.weight.data.mul_(3),
    "state": lambda m: m.layers[0].load_state_dict(m.layers[1].state_dict()),
    "precision": lambda m: setattr(m.layers[0].mlp.up_proj, "precision", "int8"),
    "layer hook": lambda m: m.layers[0].register_forward_hook(lambda _, x, y: y.mul_(2)),
}


@pytest.mark.parametrize("name", EDITS)
def test_edited_modules(name):
    fast, plain = twins()
    before = generate(fast, **ONE)
    for model in (fast, plain):
        EDITS[name](model.model)
    assert_generate_alike(fast, plain, **ONE)
    assert differs(before, generate(plain, **ONE))


def with_mlp_factor(factor):
    """Twins in which each MLP's result is multiplied by what `factor` gives for it."""

    class Scaled(llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) * factor(self)

    models = twins()
    for layer in [layer for model in models for layer in model.model.layers]:
        layer.mlp.__class__ = Scaled
    return models


ARRAY = np.ones(1)
STATES = {
    "namespace": (lambda _: SETTINGS.factor, lambda p: p.setattr(SETTINGS, "factor", 2.0)),
    "list": (lambda _: FACTORS[-1], lambda p: FACTORS.append(FACTORS[-1] + 1)),
    "context": (lambda _: FACTOR.get(), lambda p: FACTOR.set(FACTOR.get() + 1)),
    "array": (lambda _: float(ARRAY[0]), lambda p: np.add(ARRAY, 1, out=ARRAY)),
    "config": (
        lambda mlp: getattr(mlp.config, "gain", 1.0),
        lambda p: p.setattr(transformers.LlamaConfig, "gain", 2.0, raising=False),
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_state_outside_the_model(name, monkeypatch):
    fast, plain = with_mlp_factor(STATES[name][0])
    before = generate(fast, **ONE)
    STATES[name][1](monkeypatch)
    assert_generate_alike(fast, plain, **ONE)
    assert differs(before, generate(plain, **ONE))


def test_a_global_that_a_hook_sets_between_two_layers(monkeypatch):
    fast, plain = with_mlp_factor(lambda _: SETTINGS.factor)
    assert regions(fast, **ONE) == 5
    for model in (fast, plain):
        last = model.model.layers[1]
        last.register_forward_pre_hook(lambda *_: monkeypatch.setattr(SETTINGS, "factor", 2.0))
        last.register_forward_hook(lambda *_: monkeypatch.undo())
    assert_generate_alike(fast, plain, **ONE)


def counted(mlp):
    mlp.calls = getattr(mlp, "calls", 0) + 1
    return 1 + mlp.calls % 3


def remembered(mlp):
    vars(mlp).setdefault("history", []).append(0)
    return 1 + len(mlp.history) % 3


@pytest.mark.parametrize(
    "factor",
    [
        counted,
        remembered,
        lambda mlp: 1 + next(vars(mlp).setdefault("counter", itertools.count())) % 3,
        lambda mlp: vars(mlp).setdefault("draw", random.Random(0)).random(),
        lambda mlp: torch.rand(()),
        lambda mlp: vars(mlp).setdefault("total", torch.ones(())).add_(0.25),
    ],
)
def test_code_that_does_something_else_each_time(factor):
    fast, plain = with_mlp_factor(factor)
    for _ in range(2):
        assert_generate_alike(fast, plain, **ONE, max_new_tokens=8)


LENGTH_USES = {
    "threshold": lambda k, v: v * (2 if k.shape[2] > 11 else 1),
    "equality": lambda k, v: v * (2 if k.size(-2) == 12 else 1),
    "remainder": lambda k, v: v * (1 + k.shape[2] % 3),
    "float": lambda k, v: v * (0.1 * k.shape[2]),
    "logarithm": lambda k, v: v * math.log(k.shape[2]),
    "loop": lambda k, v: v * sum(0.1 for _ in range(k.shape[2])),
    "count": lambda k, v: v * (k.numel() / 500),
    "scalar": lambda k, v: v * torch.full((), k.shape[2]).lt(k.shape[2] * 2),
    "mean": lambda k, v: v + k.mean(2, keepdim=True),
    "value": lambda k, v: v * (2 if k[0, 0, -1, 0] > 0 else 1),
}


@pytest.mark.parametrize("name", [*LENGTH_USES, "first", "last"])
def test_attention_that_depends_on_the_caches_length(name, monkeypatch):
    def attention(module, q, k, v, *args, **kwargs):
        if name in ("first", "last"):  # which keep every position at first
            k, v = (t[:, :, :11] if name == "first" else t[:, :, -11:] for t in (k, v))
            return sdpa_attention_forward(module, q, k, v, *args, **kwargs)
        result = sdpa_attention_forward(module, q, k, v, *args, **kwargs)[0]
        return LENGTH_USES[name](k[:, :1] if name == "mean" else k, result), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attention)
    fast, plain = twins()
    for tokens in (TOKENS[:1, :7], TOKENS[:1, :2]):
        assert_generate_alike(fast, plain, input_ids=tokens, max_new_tokens=10)
    if name == "mean":  # torch makes these calls again, between the native steps
        assert "because its shapes change with the cache's length" in woqgemm.explain(fast)


@torch.no_grad()
def step(model, cache, count=1):
    return model(TOKENS[:1, :count], past_key_values=cache).logits


def caches_of(models):
    return [cache_of(generate(model, **ONE)) for model in models]


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: setattr(layer.values, "data", layer.values * 2),
        lambda layer: layer.keys.mul_(2),
        lambda layer: setattr(layer, "values", -layer.values),
        lambda layer: layer.update(layer.keys[:, :, :0], layer.values[:, :, :0])[1].neg_(),
    ],
)
@pytest.mark.parametrize("window", [None, 6])
def test_an_edited_cache(edit, window):
    models = twins("mistral", sliding_window=window)
    caches = caches_of(models)
    for _ in range(2):
        for cache in caches:
            edit(cache.layers[0])
        torch.testing.assert_close(*map(step, models, caches), atol=3e-5, rtol=0)


def test_a_caches_tensors_save_as_transformers_own_do():
    sizes = []
    for cache in caches_of(twins()):
        torch.save(cache.layers[0].keys, file := io.BytesIO())
        sizes.append((file.tell(), len(safetensors.torch.save({"keys": cache.layers[0].keys}))))
        assert b"woqgemm" not in pickle.dumps(cache)
    assert sizes[0] == sizes[1]


def test_a_layer_of_a_cache_that_is_held_elsewhere_sees_new_tokens():
    fast, _ = twins()
    cache = transformers.DynamicCache(config=fast.config)
    held = cache.layers[0]
    step(fast, cache, 3)
    assert held is cache.layers[0] and held.keys.shape[2] == 3


@pytest.mark.parametrize("window", [None, 6])
def test_a_cache_is_cropped_and_grows_in_place_and_copies_go_their_own_ways(window):
    models = twins("mistral", sliding_window=window)
    caches = caches_of(models)
    copies = [copy.deepcopy(cache) for cache in caches]
    for cache, model in zip(caches, models, strict=True):
        cache.activate_past_recording()
        step(model, cache, 4)
    store = caches[0].layers[0]._store
    for pair in (caches, caches, copies):
        torch.testing.assert_close(*map(step, models, pair, (3, 3)), atol=3e-5, rtol=0)
        for cache in caches:
            cache.crop(-2)
    assert caches[0].layers[0]._store is store is not None


def test_keys_that_attention_was_given_never_change(monkeypatch):
    seen = []

    def attention(module, q, k, *args, **kwargs):
        seen.append((k, k.clone()))
        return sdpa_attention_forward(module, q, k, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attention)
    fast, _ = twins()
    (cache,) = caches_of([fast])
    cache.crop(-3)
    step(fast, cache, 4)
    assert len(seen) == 12 and all(keys.equal(kept) for keys, kept in seen)


def test_an_error_in_a_layer_is_the_models_own():
    fast, _ = twins()
    generate(fast, **ONE)
    fast.model.layers[1].input_layernorm.weight.data = torch.ones(5)
    with pytest.raises(RuntimeError, match="size of tensor a"):
        generate(fast, **ONE)
