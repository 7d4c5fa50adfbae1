"""A transformers config from a GGUF file's metadata.

transformers has such a mapping too, but it leaves RoPE scaling and the experts' sizes at their
defaults, which gives a model that loads and answers wrongly.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from woqgemm.checkpoints.gguf.file import StoredArray, StoredTensor
from woqgemm.checkpoints.gguf.rope import rope_parameters
from woqgemm.checkpoints.gguf.vocabulary import generation_settings
from woqgemm.checkpoints.settings import Settings

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gpt-oss": "gpt_oss",
}
_MAX_BLOCKS = 1024


def build_config(metadata: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    whole = Settings("the GGUF metadata", metadata)
    architecture = whole.word("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise ValueError(
            f"the GGUF architecture {architecture!r} is not supported; "
            f"{', '.join(_MODEL_TYPES)} are"
        )
    prefix = f"{architecture}."
    values = {k.removeprefix(prefix): _uniform(v) for k, v in metadata.items()}
    own = Settings(whole.where, values)
    if "token_embd.weight" not in tensors:
        raise ValueError("token_embd.weight is missing from the checkpoint")
    hidden, heads = own.integer("embedding_length"), own.integer("attention.head_count")
    kv_heads = own.integer("attention.head_count_kv", default=heads)
    head_dim = own.integer("attention.key_length", default=hidden // max(heads, 1))
    if min(heads, kv_heads, head_dim) <= 0 or head_dim % 2:
        raise ValueError(f"{own.where} gives {heads} and {kv_heads} heads of size {head_dim}")
    config: dict[str, Any] = {
        "model_type": _MODEL_TYPES[architecture],
        "dtype": "float32",  # that of the norms, and of llama.cpp's activations
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "hidden_size": hidden,
        "intermediate_size": own.integer("feed_forward_length", "expert_feed_forward_length"),
        "num_hidden_layers": own.integer("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": own.integer("context_length"),
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(own, tensors, head_dim, architecture),
    }
    _refuse_what_has_no_place(own, architecture, config)
    if not own.flag("attention.causal", default=True):
        config["is_causal"] = False
    if own.integer("expert_count", default=0) > 0:
        config |= _experts(own, architecture, tensors)
    return config | _biases(config["model_type"], tensors) | generation_settings(whole)


def _uniform(value: object) -> object:
    """A size may be given for each block; transformers' models need them all alike."""
    if isinstance(value, StoredArray) and value.count <= _MAX_BLOCKS:
        values = set(value.read())
        return values.pop() if len(values) == 1 else value
    return value


def _refuse_what_has_no_place(own: Settings, architecture: str, config: dict[str, Any]) -> None:
    """The keys that llama.cpp acts on for these architectures, and transformers cannot."""
    harmless: dict[str, tuple[object, ...]] = {
        "rope.dimension_count": (config["head_dim"],),
        "attention.value_length": (config["head_dim"],),
        "embedding_length_out": (0, config["hidden_size"]),
        "nextn_predict_layers": (0,),
        "expert_group_count": (0, 1),
        "prism.hadamard.version": (),
    }
    if architecture == "gpt-oss":
        harmless["rope.freq_base_swa"] = (config["rope_parameters"]["rope_theta"],)
    own.refuse_other_than(harmless)
    if own.integer("pooling_type", default=0) > 0:
        warnings.warn(
            f"{architecture}.pooling_type is left to you: the model gives each token's state",
            stacklevel=2,
        )


def _biases(model_type: str, tensors: Mapping[str, StoredTensor]) -> dict[str, bool]:
    def any_of(*kinds: str) -> bool:
        return any(name.endswith(f".{kind}.bias") for name in tensors for kind in kinds)

    if model_type in ("qwen2", "qwen2_moe", "mixtral"):  # their biases are fixed
        return {}
    config = {"attention_bias": any_of("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")}
    if model_type == "llama":
        config["mlp_bias"] = any_of("ffn_gate", "ffn_up", "ffn_down")
    return config


def _experts(
    own: Settings, architecture: str, tensors: Mapping[str, StoredTensor]
) -> dict[str, Any]:
    def rows_of(tensor: str) -> int:
        # Older files do not give these sizes in their metadata.
        shape = next(
            (t.shape for name, t in tensors.items() if name.endswith(f".{tensor}.weight")), ()
        )
        if len(shape) < 2:
            raise ValueError(f"blk.0.{tensor}.weight is missing from the checkpoint")
        return shape[-2]

    count, width = own.integer("expert_count"), rows_of("ffn_up_exps")
    config: dict[str, Any] = {"num_experts_per_tok": own.integer("expert_used_count")}
    if architecture == "llama":
        return config | {"model_type": "mixtral", "num_local_experts": count}
    if architecture == "gpt-oss":
        window = own.integer("attention.sliding_window")
        return config | {
            "num_local_experts": count,
            "intermediate_size": width,
            "sliding_window": window,
        }
    config |= {"num_experts": count, "moe_intermediate_size": width}
    if architecture == "qwen2moe":
        config["shared_expert_intermediate_size"] = rows_of("ffn_up_shexp")
    return config | {"norm_topk_prob": architecture == "qwen3moe"}
