"""WoqLinear and quantize_model."""

import copy
import pickle
import weakref

import pytest
import reference
import safetensors.torch
import torch
from reference import FORMATS, assert_linear_close
from torch import nn
from weights import KINDS, from_codes, random_weight

import woqgemm
from woqgemm import WoqLinear, quantize_model
from woqgemm.codegen import FORMATS as EVERY_FORMAT
from woqgemm.models.experts import WoqExperts


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, WoqLinear)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_holds_plain_tensors_and_loads(kind):
    weight = random_weight(kind, 9, 171)
    source = WoqLinear(weight, torch.randn(9))
    state = source.state_dict()
    assert set(state) == {"bias", "format"} | {
        k for k, t in vars(weight).items() if torch.is_tensor(t)
    }
    assert state["codes"].shape == weight.codes.shape
    target, x = WoqLinear(random_weight(kind, 9, 171), torch.zeros(9)), torch.randn(2, 171)
    target.load_state_dict(state)
    assert_linear_close(target(x), x, weight, source.bias)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_load_state_dict_after_a_compiled_call_changes_the_output(backend):
    layer, x = WoqLinear(from_codes("int8", torch.randint(-60, 60, (8, 32)))), torch.randn(2, 32)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    before = compiled(x)
    state = layer.state_dict()
    layer.load_state_dict(state | {"codes": 2 * state["codes"]})
    assert torch.equal(compiled(x), 2 * before)


@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: random_weight("int4-offsets", 9, 128), "the state has format=int4"),
        (lambda: random_weight("nf4", 8, 128), "the state has 8 rows"),
        (lambda: random_weight("nf4", 9, 256), "in_features"),
    ],
)
def test_another_layers_state_is_refused_and_changes_nothing(other, message):
    layer = WoqLinear(random_weight("nf4", 9, 128))
    before = layer.packed.clone()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(WoqLinear(other()).state_dict())
    assert torch.equal(layer.packed, before)


def test_a_k_quant_layer_takes_the_int8_state_that_the_first_release_saved():
    floats, x = torch.randn(9, 256), torch.randn(2, 256)
    layer = WoqLinear(woqgemm.quantize(floats, "q4_k"))
    widened = woqgemm.quantize(floats, "int8", group_size=32)
    state = WoqLinear(widened).state_dict()
    del state["format"]
    layer.load_state_dict(state)
    assert_linear_close(layer(x), x, widened, None)


def through_safetensors(module):
    return safetensors.torch.load(safetensors.torch.save(module.state_dict()))


def as_experts(weight):
    return WoqExperts([weight.pack()] * 3)


@pytest.mark.parametrize("build", [WoqLinear, as_experts])
def test_a_state_through_safetensors_loads_only_into_its_own_format(build):
    floats = torch.randn(4, 256)
    for saved in EVERY_FORMAT:
        source = build(woqgemm.quantize(floats, saved))
        state = through_safetensors(source)
        for name in (saved, "int4", "nf4", "iq4_nl", "q4_k", "q5_k"):
            target = build(woqgemm.quantize(-floats, name))
            if name == saved:
                target.load_state_dict(state)
                assert torch.equal(target.packed, source.packed)
            else:
                with pytest.raises(RuntimeError, match=f"format={saved}; the layer has {name}"):
                    target.load_state_dict(state, strict=False)


def test_a_state_of_other_groups_with_as_many_scales_is_refused():
    layers = [WoqLinear(woqgemm.quantize(torch.randn(4, 96), group_size=g)) for g in (48, 64)]
    with pytest.raises(RuntimeError, match="group_size=48; the layer has 64"):
        layers[1].load_state_dict(through_safetensors(layers[0]))


def test_a_state_says_whether_it_has_zero_points():
    floats = torch.randn(4, 64) + 1
    plain, shifted = (WoqLinear(woqgemm.quantize(floats, symmetric=s)) for s in (True, False))
    state = through_safetensors(shifted)
    del state["zeros"]
    assert copy.deepcopy(shifted).load_state_dict(state, strict=False).missing_keys == ["zeros"]
    shifted.load_state_dict(through_safetensors(plain))
    assert torch.equal(shifted.packed, plain.packed)


def test_an_earlier_releases_state_is_checked_by_its_metadata():
    state = WoqLinear(woqgemm.quantize(torch.randn(4, 128), "int4", group_size=64)).state_dict()
    del state["format"]
    state._metadata[""].update(format="int4", group_size=64)
    with pytest.raises(RuntimeError, match="format=int4; the layer has nf4"):
        WoqLinear(woqgemm.quantize(torch.randn(4, 128), "nf4")).load_state_dict(state)


def test_a_state_whose_format_was_cast_is_refused():
    layer = WoqLinear(random_weight("int8", 9, 32))
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match="cast from uint8"):
        layer.load_state_dict(state | {"format": state["format"].half()})


@pytest.mark.parametrize("keys", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_a_float_state_with_a_tied_head_loads_under_either_name(keys):
    model, floats = tied_model(Scaling), torch.randn(20, 64)
    with pytest.warns(UserWarning, match="becomes int8"):
        result = model.load_state_dict(dict.fromkeys(keys, floats), strict=False)
    assert not result.unexpected_keys
    assert reference.relative_error(model[0](torch.arange(20)), 3 * floats.double()) < 0.01


@pytest.mark.parametrize("width", [32, 48])
def test_a_float_state_of_a_conv1d_is_transposed(width):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    source, x = conv1d(width, 32), torch.randn(3, 32)
    layer = quantize_model(conv1d(width, 32))
    layer.load_state_dict(source.state_dict())
    assert reference.relative_error(layer(x), source(x).detach().double()) < 0.02


def test_missing_and_unexpected_keys_are_reported():
    layer = WoqLinear(random_weight("int8", 9, 32))
    result = layer.load_state_dict(
        {"codes": layer.state_dict()["codes"], "weight": 0}, strict=False
    )
    assert (result.missing_keys, result.unexpected_keys) == (["scales"], ["weight"])


@pytest.mark.parametrize("cast", [nn.Module.to, nn.Module.type])
def test_casting_a_layer_leaves_its_weight_alone(cast):
    weight, x = random_weight("int8", 9, 32), torch.randn(2, 32, dtype=torch.bfloat16)
    layer = cast(WoqLinear(weight, torch.randn(9)), torch.bfloat16)
    assert layer.weight.dtype == layer.bias.dtype == torch.bfloat16
    assert (layer.weight.shape, layer.weight.device.type) == ((9, 32), "cpu")
    assert torch.equal(layer.packed_weight.dequantize(), weight.dequantize())
    assert_linear_close(layer(x), x, weight, layer.bias)


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_holds_one_copy_of_each_weight(format):
    model = quantize_model(nn.Sequential(nn.Linear(1024, 256, bias=False)), format)
    held = sum(t.nbytes for t in [*model.parameters(), *model.buffers()])
    assert held < 1024 * 256 * (1.05 if format == "int8" else 0.6)


def test_each_float_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    floats, alive = [weakref.ref(layer.weight) for layer in model], []

    def counting(weight, **options):
        alive.append(sum(ref() is not None for ref in floats))
        return woqgemm.quantize(weight, **options)

    monkeypatch.setattr("woqgemm.models.request.quantize", counting)
    quantize_model(model)
    assert alive[-3:] == [3, 2, 1]
    assert floats[-1]() is None


def test_a_lone_layer_is_converted_with_its_options_mode_and_hooks():
    layer, x = nn.Linear(64, 8).eval(), torch.randn(2, 64)
    layer.register_forward_hook(lambda module, inputs, y: -y)
    new = quantize_model(layer, "int4", group_size=32, symmetric=False, precision="exact")
    assert (new.precision, new.training) == ("exact", False)
    assert new.bias is layer.bias
    weight = woqgemm.quantize(layer.weight, "int4", group_size=32, symmetric=False)
    assert_linear_close(-new(x), x, weight, layer.bias)


def test_shared_layers_and_weights_stay_shared():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    model = quantize_model(nn.Sequential(first, first, second))
    model.load_state_dict(model.state_dict())
    assert model[0] is model[1]
    assert model[0].packed is model[2].packed
    assert model[0].bias is not model[2].bias


@pytest.mark.parametrize(
    "skip, taken",
    [
        ("head", ["body.0", "body.1", "big_head"]),
        (["body"], ["head", "big_head"]),
        (["*head", "body.1"], ["body.0"]),
    ],
)
def test_skip(skip, taken):
    body = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = nn.ModuleDict({"body": body, "head": nn.Linear(4, 4), "big_head": nn.Linear(4, 4)})
    assert quantized_names(quantize_model(model, skip=skip)) == taken


def test_errors_name_the_pattern_or_the_layer():
    model = nn.ModuleDict({"head": nn.Linear(4, 4)})
    with pytest.raises(ValueError, match="skip has 'haed'"):
        quantize_model(model, skip="haed")
    model.head.weight.data[1, 2] = torch.nan
    with pytest.raises(ValueError, match=r"head: weight\[1, 2\] is NaN"):
        quantize_model(model)
    assert type(model.head) is nn.Linear


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.proj, self.own = nn.Linear(16, 16), nn.Linear(16, 16), Doubling(16, 16)
        self.attention = nn.MultiheadAttention(16, 2)

    def route(self, x):
        return x @ self.gate.weight

    def forward(self, x):
        x = self.own(self.proj(self.route(x).to(self.proj.weight.dtype)))
        return self.attention(x, x, x)[0]


def test_layers_that_are_read_directly_are_quantized_and_one_with_its_own_forward_stays():
    model, x = Router(), torch.randn(3, 16)
    expected = model(x)
    assert quantized_names(quantize_model(model)) == ["gate", "proj", "attention.out_proj"]
    assert reference.relative_error(model(x), expected.detach()) < 0.02


class Scaling(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(3, dtype=self.weight.dtype)


class Indexing(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids]


def tied_model(embedding_type):
    model = nn.Sequential(embedding_type(20, 64), nn.Linear(64, 20, bias=False))
    model[1].weight = model[0].weight
    return quantize_model(model, "int4")


@pytest.mark.parametrize("embedding_type, factor", [(nn.Embedding, 1), (Scaling, 3), (Indexing, 1)])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_tied_embedding_stays_tied_in_one_copy(embedding_type, factor, clone):
    model, ids = clone(tied_model(embedding_type)).bfloat16(), torch.tensor([[3, 19]])
    assert (len(list(model.parameters())), len(list(model.buffers()))) == (0, 1)
    other = tied_model(embedding_type)
    model.load_state_dict(other.state_dict())
    expected = other[1].packed_weight.dequantize()[ids].bfloat16() * factor
    assert torch.equal(model[0](ids), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma"])
def test_a_transformers_model_keeps_its_logits_and_generates(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.arange(3, 9)[None],
    )
    expected = model(ids).logits.detach()
    quantize_model(model, "int8")
    assert len(quantized_names(model)) == (5 if family == "gpt2" else 8)
    assert isinstance(model.get_input_embeddings(), woqgemm.models.WoqEmbedding)
    assert reference.relative_error(model(ids).logits, expected) < 0.02
    assert model.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 8)


@pytest.mark.parametrize("skip, kind", [((), "WoqExperts"), ("experts", "MixtralExperts")])
def test_experts_are_converted_unless_skipped(skip, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).eval()
    x = torch.randn(1, 5, 32)
    expected = model.model.layers[0].mlp(x).detach()
    block = quantize_model(model, skip=skip).model.layers[0].mlp
    assert type(block.experts).__name__ == kind
    assert reference.relative_error(block(x), expected) < 0.02
