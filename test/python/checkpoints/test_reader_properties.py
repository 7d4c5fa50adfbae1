"""Drawn files, whole and damaged, through each parser and unpacker."""

import contextlib
import copy
import dataclasses
import json
import math
import tempfile
from pathlib import Path

import gguf
import gguf_writer
import hypothesis
import numpy as np
import pytest
import safetensors.torch
import tiny_models
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import strategies as st

from woqgemm.checkpoints import reader, shards, words
from woqgemm.checkpoints.entries import Entry
from woqgemm.checkpoints.gguf import blocks as gguf_blocks
from woqgemm.checkpoints.gguf.config import build_config
from woqgemm.checkpoints.gguf.file import StoredArray, read_header
from woqgemm.checkpoints.gguf.tokenizer import build_tokenizer
from woqgemm.checkpoints.settings import Settings
from woqgemm.checkpoints.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
seeded = hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=60)
texts = st.text("aB._ \0é你🙂", max_size=8)
seeds = st.integers(0, 2**16)
Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
E4M3 = torch.float8_e4m3fn


@contextlib.contextmanager
def scratch(name):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def integers_of(kind):
    limits = np.iinfo(kind.name.lower())
    return st.integers(limits.min, limits.max)


ITEMS = {kind: integers_of(kind) for kind in Value if "INT" in kind.name} | {
    Value.FLOAT32: st.floats(width=32, allow_nan=False),
    Value.FLOAT64: st.floats(allow_nan=False),
    Value.BOOL: st.booleans(),
    Value.STRING: texts,
}


@st.composite
def gguf_files(draw):
    """The bytes that the `gguf` package writes, and the metadata and tensors in them."""
    torch.manual_seed(draw(seeds))
    metadata, tensors = {}, {}
    with scratch("m.gguf") as path:
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_custom_alignment(draw(st.sampled_from([8, 32, 256])))
        for key in draw(st.lists(texts, max_size=4, unique=True)):
            kind = draw(st.sampled_from(list(ITEMS)))
            value = metadata[key] = draw(ITEMS[kind] | st.lists(ITEMS[kind], min_size=1))
            types = (Value.ARRAY, kind) if isinstance(value, list) else (kind,)
            writer.add_key_value(key, value, *types)
        for name in draw(st.lists(texts, min_size=1, max_size=3, unique=True)):
            kind = draw(st.sampled_from(Type))
            *rows, blocks = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
            data = random_bytes(*rows, blocks * gguf.GGML_QUANT_SIZES[kind][1])
            tensors[name] = kind, data
            writer.add_tensor(name, data.numpy(), raw_dtype=kind)
        gguf_writer.finish(writer, None)
        return path.read_bytes(), metadata, tensors


def read_gguf_bytes(data):
    with scratch("m.gguf") as path:
        path.write_bytes(data)
        metadata, tensors = read_header(path)
        values = {k: v.read() if isinstance(v, StoredArray) else v for k, v in metadata.items()}
        return values, {name: (t.type, t.map_bytes().clone()) for name, t in tensors.items()}


@seeded
@hypothesis.given(gguf_files())
def test_a_gguf_file_gives_back_what_was_written(file):
    data, metadata, tensors = file
    found_metadata, found = read_gguf_bytes(data)
    assert {key: found_metadata[key] for key in metadata} == metadata
    assert list(found) == list(tensors)
    for name, (kind, values) in tensors.items():
        assert found[name][0] == kind and torch.equal(found[name][1], values)


@hypothesis.settings(seeded, max_examples=10)
@hypothesis.given(gguf_files(), st.randoms(use_true_random=True))
def test_a_damaged_gguf_file_is_refused_or_read_within_itself(file, rng):
    data, _, tensors = file
    stored = sum(values.numel() for _, values in tensors.values())
    with pytest.raises(ValueError, match="truncated"):
        read_gguf_bytes(data[: rng.randrange(stored)])
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data) - stored)] = rng.choice([0, 1, 8, 9, 127, 255])
        with contextlib.suppress(ValueError):
            for _, values in read_gguf_bytes(damaged)[1].values():
                assert values.numpy().tobytes() in damaged


@pytest.mark.parametrize(
    "kind", [*filter(gguf_blocks.is_held_as_stored, Type)], ids=lambda t: t.name
)
@hypothesis.settings(seeded, max_examples=6)
@hypothesis.given(st.integers(1, 20), st.integers(1, 5), seeds)
def test_any_bytes_of_a_gguf_tensor_have_the_packages_values(kind, rows, blocks, seed):
    torch.manual_seed(seed)
    data = random_bytes(rows, blocks * gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Type.MXFP4:  # the exponent 255 is NaN by the standard, and a number to the package
        data[:, ::17].clamp_(max=254)
    if kind == Type.NVFP4:  # so too E4M3's last byte, and these scales have no sign
        data.view(-1, 36)[:, :4] %= 127
    weight = gguf_blocks.decode(data, kind)
    found = weight.float() if isinstance(weight, torch.Tensor) else weight.pack().dequantize()
    assert_same(found, torch.from_numpy(gguf.dequantize(data.numpy(), kind)))


@seeded
@hypothesis.given(
    st.dictionaries(
        st.text("ab._é", min_size=1, max_size=4),
        st.tuples(
            st.sampled_from([torch.uint8, E4M3, torch.bfloat16, torch.int32, torch.float64]),
            st.lists(st.integers(0, 5), max_size=3),
        ),
        max_size=5,
    )
)
def test_safetensors_gives_back_what_was_written(layouts):
    def filled(dtype, shape):
        count = math.prod(shape)
        return random_bytes((count + 1) * dtype.itemsize).view(dtype)[:count].view(shape)

    tensors = {name: filled(*layout) for name, layout in layouts.items()}
    with scratch("model.safetensors") as path:
        safetensors.torch.save_file(tensors, path)
        found = {n: e.read() for n, e in shards.list_tensors(Source(path.parent)).items()}
        assert safetensors.torch.save(found) == path.read_bytes()


@dataclasses.dataclass
class Layer:
    settings: dict
    tensors: dict
    values: torch.Tensor

    def read(self):
        entries = {
            f"l.{name}": Entry(tuple(tensor.shape), tensor.dtype, tensor.clone)
            for name, tensor in self.tensors.items()
        }
        settings = Settings("quantization_config", self.settings)
        reader._READERS[self.settings["quant_method"]](entries, settings)
        return entries


def as_words(codes, bits):
    """Each row as one long little-endian number, by Python's own integers."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(code << bits * i for i, code in enumerate(row)) for row in codes.tolist())
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(len(codes), -1)


def integer_parts(bits, n, k, group_size, *, shuffled=False, lowest_zero=0):
    g_idx = (torch.randperm(k) if shuffled else torch.arange(k)) // min(group_size or k, k)
    grid = (n, int(g_idx.max()) + 1)
    codes, zeros = torch.randint(1 << bits, (n, k)), torch.randint(lowest_zero, 1 << bits, grid)
    scales = torch.randn(grid).half()
    return codes, zeros, scales, g_idx.int(), (codes - zeros[:, g_idx]) * scales[:, g_idx].float()


group_sizes = st.sampled_from([None, 16, 32, 64, 128])


@st.composite
def gptq_layers(draw):
    bits, size = draw(st.sampled_from(words.BITS)), draw(group_sizes)
    n, k = 32 * draw(st.integers(1, 2)), 32 * draw(st.integers(1, 5))
    less, shuffled = draw(st.integers(0, 1)), draw(st.booleans())
    codes, zeros, scales, g_idx, values = integer_parts(
        bits, n, k, size, shuffled=shuffled, lowest_zero=less
    )
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size or -1}
    settings |= {"desc_act": shuffled, "checkpoint_format": "gptq" if less else "gptq_v2"}
    tensors = {"qweight": as_words(codes, bits).T, "qzeros": as_words(zeros.T - less, bits)}
    return Layer(settings, tensors | {"scales": scales.T, "g_idx": g_idx}, values)


@st.composite
def awq_layers(draw):
    n, k, size = 8 * draw(st.integers(1, 5)), draw(st.integers(1, 150)), draw(group_sizes)
    codes, zeros, scales, _, values = integer_parts(4, n, k, size)
    order = torch.arange(n).view(-1, 4, 2).transpose(1, 2).flatten()  # even rows, then odd ones
    tensors = {"qweight": as_words(codes[order].T, 4), "qzeros": as_words(zeros[order].T, 4)}
    settings = {"quant_method": "awq", "bits": 4, "group_size": size or -1}
    return Layer(settings, tensors | {"scales": scales.T}, values)


def compressed_settings(layout, **weights):
    groups = {"all": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@st.composite
def compressed_layers(draw):
    bits, size = draw(st.sampled_from(words.BITS)), draw(group_sizes)
    n, k = draw(st.integers(1, 40)), draw(st.integers(1, 150))
    codes, zeros, scales, g_idx, values = integer_parts(
        bits, n, k, size, shuffled=draw(st.booleans())
    )
    codes, zeros = ((part - (1 << bits - 1)).to(torch.int8) for part in (codes, zeros))
    tensors = {
        "weight_packed": pack_to_int32(codes, bits),
        "weight_zero_point": pack_to_int32(zeros, bits, packed_dim=0),
        "weight_scale": scales,
        "weight_g_idx": g_idx,
        "weight_shape": torch.tensor([n, k]),
    }
    weights = {"num_bits": bits, "group_size": size or -1, "symmetric": False}
    return Layer(compressed_settings("pack-quantized", **weights), tensors, values)


@st.composite
def fp8_layers(draw):
    n, k = draw(st.integers(1, 140)), draw(st.integers(1, 270))
    rows, columns = draw(st.sampled_from([1, 16, 128])), draw(st.sampled_from([16, 32, 128]))
    codes = random_bytes(n, k)
    codes = codes.where(codes & 127 != 127, 0).view(E4M3)  # the rest are finite
    scales = torch.rand(-(-n // rows), -(-k // columns))
    values = codes.float() * scales[torch.arange(n) // rows][:, torch.arange(k) // columns]
    settings = {"quant_method": "fp8", "weight_block_size": [rows, columns]}
    return Layer(settings, {"weight": codes, "weight_scale_inv": scales}, values)


@st.composite
def nvfp4_layers(draw):
    n, groups = draw(st.integers(1, 40)), draw(st.integers(1, 10))
    codes, scales = torch.randint(16, (n, 16 * groups)), (random_bytes(n, groups) % 127).view(E4M3)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat((magnitudes, -magnitudes))[codes] * scales.float().repeat_interleave(16, 1)
    tensors = {
        "weight_packed": as_words(codes, 4).view(torch.uint8),
        "weight_scale": scales,
        "weight_global_scale": torch.tensor([64.0]),
    }
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return Layer(compressed_settings("nvfp4-pack-quantized", **weights), tensors, values / 64)


each_scheme = pytest.mark.parametrize(
    "layers",
    [gptq_layers(), awq_layers(), compressed_layers(), fp8_layers(), nvfp4_layers()],
    ids=["gptq", "awq", "compressed", "fp8", "nvfp4"],
)


@each_scheme
@hypothesis.settings(seeded, max_examples=30)
@hypothesis.given(seeds, st.data())
def test_a_layer_has_the_values_of_its_formula(layers, seed, data):
    torch.manual_seed(seed)
    layer = data.draw(layers)
    (entry,) = layer.read().values()
    assert entry.shape == layer.values.shape
    assert_same(entry.read().pack().dequantize(), layer.values)


ODD = [None, True, -1, 0, 3, 8, 2**40, 2**70, 1.5, math.nan, "", "x", [], [1], [3, 2**70], {"a": 1}]


def damage_setting(values, rng):
    key = rng.choice([key for key in values if key != "quant_method"])
    if isinstance(values[key], dict) and rng.random() < 0.9:
        damage_setting(values[key], rng)
    else:
        values[key] = rng.choice(ODD)


DAMAGES = [
    lambda t: t[:0],
    lambda t: t[..., :0],
    lambda t: t[1:],
    lambda t: t[..., 1:],
    lambda t: t[None],
    lambda t: t.flatten(),
    lambda t: t.flatten()[0],
    lambda t: t.double(),
    lambda t: t.float().int(),
    lambda t: random_bytes(t.numel() * t.element_size()).view(t.dtype).view(t.shape),
]


@each_scheme
@hypothesis.settings(seeded, max_examples=6)
@hypothesis.given(seeds, st.data(), st.randoms(use_true_random=True))
def test_a_damaged_layer_is_refused_or_has_the_shape_that_it_states(layers, seed, data, rng):
    torch.manual_seed(seed)
    layer = data.draw(layers)
    damaged = [
        Layer(layer.settings, layer.tensors | {name: damage(tensor)}, layer.values)
        for name, tensor in layer.tensors.items()
        for damage in DAMAGES
    ]
    for _ in range(30):
        damaged.append(copy.deepcopy(layer))
        damage_setting(damaged[-1].settings, rng)
    for each in damaged:
        with contextlib.suppress(ValueError):
            entry = each.read()["l.weight"]
            assert entry.read().pack().dequantize().shape == entry.shape


ODD_GGUF = [
    None,
    True,
    0,
    1,
    3,
    2**32 - 1,
    -1.5,
    math.inf,
    math.nan,
    "",
    "x",
    [0],
    ["a"],
    [0.5, 1.0],
]
OTHER_KEYS = ["llama.rope.scaling.attn_factor", "llama.attention.causal", "tokenizer.chat_template"]
OTHER_KEYS += [f"tokenizer.ggml.{key}" for key in ("pre", "bos_token_id", "suppress_tokens")]


def test_any_value_of_a_gguf_key_is_refused_or_gives_a_config_and_a_tokenizer(tmp_path):
    path = tmp_path / "m.gguf"
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    gguf_writer.write(path, tiny_models.build("mixtral", rope_parameters=rope), "Q8_0")
    metadata, tensors = read_header(path)
    metadata = {k: v.read() if isinstance(v, StoredArray) else v for k, v in metadata.items()}
    outcomes = set()
    for key in [*metadata, *OTHER_KEYS]:
        for value in ODD_GGUF:
            gguf_writer.finish(gguf.GGUFWriter(path, "llama"), metadata | {key: value})
            try:
                json.dumps(build_config(read_header(path)[0], tensors), allow_nan=False)
                if key.startswith("tokenizer."):
                    assert max(build_tokenizer(path)("ab!").input_ids, default=0) < 96
                outcomes.add("read")
            except ValueError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
