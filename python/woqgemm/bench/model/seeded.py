"""A model of a given shape with seeded weights, as a GGUF file or in floats.

Speed depends on where the bytes are and not on what they are, so the file's blocks are random.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from woqgemm.checkpoints.gguf.architectures import ARCHITECTURES
from woqgemm.checkpoints.gguf.config import describe
from woqgemm.checkpoints.gguf.layout import Layout
from woqgemm.measuring.timing import Unavailable

# Each type that a file can have, and where its blocks have their half-precision scale.
FILE_TYPES = {"q8_0": 0, "q4_0": 0, "q4_k": 0, "q5_k": 0, "q6_k": 208}
_DISTINCT_ROWS = 512
# Tokens outweigh what attention adds to them, so that they spread over the experts.
_EMBEDDING_DEVIATION = 4.0


def layout_of(config: dict[str, Any]) -> Layout:
    row = next((row for row in ARCHITECTURES if row.model_type == config["model_type"]), None)
    if row is None or row.more_keys is None:
        raise Unavailable(f"no seeded file is written for {config['model_type']}; give a .gguf")
    return Layout(row, config)


def file_types(config: dict[str, Any]) -> list[str]:
    """llama.cpp has MXFP4 for experts alone."""
    has_experts = config.get("num_experts") or config.get("num_local_experts")
    return [*FILE_TYPES, "mxfp4"] if has_experts else [*FILE_TYPES]


def _type_of(name: str, file_type: str, config: Any) -> str:
    """Q4_K and Q5_K files are llama.cpp's "M" mixtures, with Q6_K where errors cost most."""
    if file_type == "mxfp4":
        return file_type if "_exps" in name else "q8_0"
    if file_type not in ("q4_k", "q5_k"):
        return file_type
    if not name.startswith("blk"):
        return "q6_k" if name == "output.weight" or config.tie_word_embeddings else file_type
    i, count = int(name.split(".")[1]), config.num_hidden_layers
    favoured = i < count // 8 or i >= 7 * count // 8 or (i - count // 8) % 3 == 2
    return "q6_k" if favoured and ("attn_v" in name or "ffn_down" in name) else file_type


def _rows(type_name: str, k: int, deviation: float, random: np.random.Generator) -> Any:
    """Rows of blocks whose values have no mean."""
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if k % size:
        raise Unavailable(f"rows of {kind.name} are multiples of {size} long, and one has {k}")
    if type_name == "mxfp4":
        return gguf.quantize(random.normal(0, deviation, (_DISTINCT_ROWS, k)), kind)
    blocks = random.integers(0, 256, (_DISTINCT_ROWS * k // size, block_bytes), dtype=np.uint8)
    halves, at = blocks.view(np.float16), FILE_TYPES[type_name] // 2
    if middle := {"q4_k": 7.5, "q5_k": 15.5}.get(type_name):
        # Each group's minimum equals its scale, which is 32 or more as in real files.
        blocks[:, 4:8] = blocks[:, 8:12] = blocks[:, 4:8] | 0xA0
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    if type_name == "q6_k":  # in real files too, a block's scales are of one magnitude
        scales = random.integers(48, 128, (len(blocks), 16))
        blocks[:, 192:208] = scales * random.choice([-1, 1], scales.shape) % 256
    signs = 1 if middle else random.choice([-1, 1], len(blocks))
    scale = 1.0
    for _ in range(2):  # the first pass finds what a scale of 1 gives
        halves[:, at] = scale * signs
        if middle:
            halves[:, 1] = scale * middle
        scale *= deviation / gguf.dequantize(blocks[:256], kind).std()
    return blocks.reshape(_DISTINCT_ROWS, -1)


def _embedding_deviation(model: Any) -> float:
    return _EMBEDDING_DEVIATION / getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0)


def _floats(name: str, shape: tuple[int, ...], random: np.random.Generator) -> Any:
    """What llama.cpp never quantizes, or None."""
    if name.endswith("norm.weight"):
        return np.ones(shape)
    if name.endswith("ssm_a"):  # the rate at which a head's state fades
        return -random.uniform(0.01, 1, shape)
    if len(shape) == 1 or name.endswith(".bias"):
        return random.normal(0, 0.1, shape)
    if "ffn_gate_inp" in name or name.endswith(("conv1d.weight", "conv.weight")):
        return random.normal(0, shape[-1] ** -0.5, shape)
    return None


def _add_vocabulary(writer: Any, count: int) -> None:
    """Tokens are numbers. The last one ends a text, and has no other use."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*map(str, range(count - 1)), "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (count - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["1 0"])
    writer.add_bos_token_id(count - 1)
    writer.add_eos_token_id(count - 1)


def write_gguf(
    path: Path,
    config: dict[str, Any],
    file_type: str,
    add_vocabulary: Callable[[Any, int], None] = _add_vocabulary,
) -> None:
    layout = layout_of(config)
    writer = gguf.GGUFWriter(path, layout.row.name)
    keys = describe(layout.row, layout.config)
    if down := layout.places.get("blk.0.ffn_down.weight"):  # LFM2 rounds its config's width
        keys[f"{layout.row.name}.feed_forward_length"] = down.shape[-1]
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    add_vocabulary(writer, layout.config.vocab_size)
    random, data = np.random.default_rng(0), {}
    for name, place in layout.places.items():
        shape = place.shape
        if (values := _floats(name, shape, random)) is not None:
            writer.add_tensor(name, values.astype(np.float32))
            continue
        type_name = _type_of(name, file_type, layout.config)
        is_embedding = name == "token_embd.weight"
        deviation = _embedding_deviation(layout.model) if is_embedding else shape[-1] ** -0.5
        # Blocks share their bytes, but no two matrices of one block do.
        if (alike := (type_name, shape, name.split(".")[-2])) not in data:
            rows = _rows(type_name, shape[-1], deviation, random)
            data[alike] = rows[random.integers(_DISTINCT_ROWS, size=shape[:-1])]
        writer.add_tensor(name, data[alike], raw_dtype=gguf.GGMLQuantizationType[type_name.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def dense(config: dict[str, Any], dtype: Any) -> Any:
    """A float model of that shape, whose matrices repeat a few rows."""
    made = transformers.AutoConfig.for_model(**config)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(made, dtype=dtype)
    model.tie_weights()
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        k = parameter.shape[-1]
        if parameter.dim() > 1:
            deviation = _embedding_deviation(model) if "embed_tokens" in name else k**-0.5
            rows = torch.randn(_DISTINCT_ROWS, k, generator=random).mul(deviation).to(dtype)
            picks = torch.randint(_DISTINCT_ROWS, parameter.shape[:-1], generator=random)
            parameter.data.copy_(rows[picks])
        else:
            parameter.data.fill_(1)
    return model.eval()
