"""A transformers config from a GGUF file's metadata, and the metadata for a config.

transformers has such a mapping too, but it leaves RoPE scaling and the experts' sizes at their
defaults, which gives a model that loads and answers wrongly.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from woqgemm.checkpoints.gguf.architectures import (
    FULL,
    Architecture,
    Config,
    Pattern,
    architecture_of,
)
from woqgemm.checkpoints.gguf.file import StoredTensor
from woqgemm.checkpoints.gguf.metadata import Metadata
from woqgemm.checkpoints.gguf.rope import rope_parameters
from woqgemm.checkpoints.gguf.vocabulary import generation_settings
from woqgemm.checkpoints.settings import Settings

# Fields that every config has, each with its key.
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
BIASES = {
    "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"),
    "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
}


def build_config(metadata: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> Config:
    own = Metadata(metadata, tensors)
    row = architecture_of(own)
    if "token_embd.weight" not in tensors:
        raise ValueError("token_embd.weight is missing from the checkpoint")
    config: Config = _sizes(own, row) | {
        "model_type": row.model_type,
        "dtype": "float32",  # that of the norms, and of llama.cpp's activations
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": own.blocks,
        "rms_norm_eps": own.number(_EPSILON),
        "pad_token_id": None,  # some configs default to an id of their first model's vocabulary
    }
    _refuse_what_has_no_place(own, row, config)
    config["rope_parameters"] = rope_parameters(own, config["head_dim"])
    if row.pattern and "layer_types" not in config:
        config["layer_types"] = _layer_types(own, row.pattern)
    if not own.flag("attention.causal", default=True):
        config["is_causal"] = False
    for switch in row.biases:
        suffixes = tuple(f".{kind}.bias" for kind in BIASES[switch])
        config[switch] = any(name.endswith(suffixes) for name in tensors)
    config |= row.fixed
    return config | row.last(own, config) | generation_settings(Settings(own.where, metadata))


def _sizes(own: Metadata, row: Architecture) -> Config:
    heads, hidden = own.integer("attention.head_count"), own.integer("embedding_length")
    usual = {"num_key_value_heads": heads, "head_dim": hidden // max(heads, 1)}
    config = row.first(own)
    for field, key in {**_SIZES, **row.sizes}.items():
        if field not in config:
            config[field] = own.integer(key, default=usual.get(field))
    kv_heads, head_dim = config["num_key_value_heads"], config["head_dim"]
    if min(heads, kv_heads, head_dim) <= 0 or head_dim % 2:
        raise ValueError(f"{own.where} gives {heads} and {kv_heads} heads of size {head_dim}")
    return config


def _layer_types(own: Metadata, pattern: Pattern) -> list[str]:
    if pattern.flags_key in own.arrays:
        flags = own.for_each_block(pattern.flags_key)
    else:
        period = own.integer(pattern.period_key, default=pattern.period)
        flags = [period == 0 or (block + 1) % period != 0 for block in range(own.blocks)]
    return [pattern.kind if flag else FULL for flag in flags]


def _refuse_what_has_no_place(own: Metadata, row: Architecture, config: Config) -> None:
    """The keys that llama.cpp acts on, and transformers cannot."""
    harmless: dict[str, tuple[object, ...]] = {
        "rope.dimension_count": (config["head_dim"],),
        "rope.scaling.yarn_log_multiplier": (0,),
        "attention.value_length": (config["head_dim"],),
        "embedding_length_out": (0, config["hidden_size"]),
        "nextn_predict_layers": (0,),
        "expert_group_count": (0, 1),
        "prism.hadamard.version": (),
        **row.refuses,
    }
    own.refuse_other_than({k: v for k, v in harmless.items() if k not in row.follows})
    if own.integer("pooling_type", default=0) > 0:
        warnings.warn(
            f"{row.name}.pooling_type is left to you: the model gives each token's state",
            stacklevel=2,
        )


def describe(row: Architecture, config: Any) -> dict[str, Any]:
    """The keys that give the sizes and layers of a transformers config, and its unscaled RoPE."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fields = [*_SIZES.items(), *row.sizes.items()]
    keys = {key: getattr(config, field, None) for field, key in fields}
    rope = config.rope_parameters.get(FULL, config.rope_parameters)
    keys |= {
        "block_count": config.num_hidden_layers,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        _EPSILON: getattr(config, "rms_norm_eps", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
    }
    if row.pattern:
        keys[row.pattern.flags_key] = [kind != FULL for kind in config.layer_types]
    keys |= row.more_keys(config) if row.more_keys else {}
    return {f"{row.name}.{key}": value for key, value in keys.items() if value is not None}
