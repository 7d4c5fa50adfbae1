"""A model of a given shape with seeded weights, as a GGUF file or in floats.

Speed depends on where the bytes are and not on what they are, so the file's blocks are random.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from woqgemm.measuring.timing import Unavailable

# Each type that a file can have, and where its blocks have their half-precision scale.
FILE_TYPES = {"q8_0": 0, "q4_0": 0, "q4_k": 0, "q5_k": 0, "q6_k": 208}
_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe"}
_DISTINCT_ROWS = 512
# Tokens outweigh what attention adds to them, so that they spread over the experts.
_EMBEDDING_DEVIATION = 4.0


def matrices(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer: dict[str, tuple[int, ...]] = {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }
    if config["model_type"] == "llama":
        inner = config["intermediate_size"]
        layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    else:
        count, inner = _expert_count(config), config["moe_intermediate_size"]
        layer |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (count, inner, width))
        layer["ffn_down_exps"] = (count, width, inner)
    for name in ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]:
        yield name, (config["vocab_size"], width)
    for i in range(config["num_hidden_layers"]):
        yield from ((f"blk.{i}.{name}", shape) for name, shape in layer.items())


def _expert_count(config: dict[str, Any]) -> int:
    return int(config.get("num_experts") or config["num_local_experts"])


def _type_of(name: str, file_type: str, config: dict[str, Any]) -> str:
    """Q4_K and Q5_K files are llama.cpp's "M" mixtures, with Q6_K where errors cost most."""
    if file_type not in ("q4_k", "q5_k"):
        return file_type
    if not name.startswith("blk"):
        return "q6_k" if name == "output" or config["tie_word_embeddings"] else file_type
    i, count = int(name.split(".")[1]), config["num_hidden_layers"]
    favoured = i < count // 8 or i >= 7 * count // 8 or (i - count // 8) % 3 == 2
    return "q6_k" if favoured and ("attn_v" in name or "ffn_down" in name) else file_type


def _rows(type_name: str, k: int, deviation: float, random: np.random.Generator) -> Any:
    """Rows of blocks whose values have no mean."""
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if k % size:
        raise Unavailable(f"rows of {kind.name} are multiples of {size} long, and one has {k}")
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


def _describe(writer: Any, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] != "llama":
        writer.add_expert_count(_expert_count(config))
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    # Tokens are numbers. The last one ends a text, and has no other use.
    count = config["vocab_size"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*map(str, range(count - 1)), "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (count - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["1 0"])
    writer.add_bos_token_id(count - 1)
    writer.add_eos_token_id(count - 1)


def write_gguf(path: Path, config: dict[str, Any], file_type: str) -> None:
    if config["model_type"] not in _ARCHITECTURES:
        raise Unavailable(f"no seeded file is written for {config['model_type']}; give a .gguf")
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[config["model_type"]])
    _describe(writer, config)
    random, data = np.random.default_rng(0), {}
    for name, shape in matrices(config):
        type_name = _type_of(name, file_type, config)
        deviation = _EMBEDDING_DEVIATION if name == "token_embd" else shape[-1] ** -0.5
        if (key := (type_name, shape, deviation)) not in data:
            rows = _rows(type_name, shape[-1], deviation, random)
            data[key] = rows[random.integers(_DISTINCT_ROWS, size=shape[:-1])]
        kind = gguf.GGMLQuantizationType[type_name.upper()]
        writer.add_tensor(f"{name}.weight", data[key], raw_dtype=kind)
    width, size = config["hidden_size"], config["head_dim"]
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for i in range(config["num_hidden_layers"]):
        floats: dict[str, Any] = dict.fromkeys(("attn_norm", "ffn_norm"), np.ones(width))
        if config["model_type"] != "llama":
            floats |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), np.ones(size))
            floats["ffn_gate_inp"] = random.normal(0, width**-0.5, (_expert_count(config), width))
        for name, values in floats.items():
            writer.add_tensor(f"blk.{i}.{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def dense(config: dict[str, Any], dtype: Any) -> Any:
    """A float model of that shape, whose matrices repeat a few rows."""
    import torch
    import transformers

    made = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(made, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(made)
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        k = parameter.shape[-1]
        deviation = _EMBEDDING_DEVIATION if "embed_tokens" in name else k**-0.5
        rows = torch.randn(_DISTINCT_ROWS, k, generator=random).mul(deviation).to(dtype)
        picks = torch.randint(_DISTINCT_ROWS, parameter.shape[:-1], generator=random)
        parameter.data.copy_(rows[picks] if parameter.dim() > 1 else torch.ones(k))
    return model.eval()
