"""A transformers config from a GGUF file's metadata.

transformers has such a mapping too, but it leaves RoPE scaling and the experts' sizes at their
defaults, which gives a model that loads and answers wrongly.
"""

from collections.abc import Mapping
from typing import Any

from woqgemm.checkpoints.settings import Settings

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gpt-oss": "gpt_oss",
}


def build_config(metadata: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    whole = Settings("the GGUF metadata", metadata)
    architecture = whole.word("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise ValueError(
            f"the GGUF architecture {architecture!r} is not supported; "
            f"{', '.join(_MODEL_TYPES)} are"
        )
    own = Settings(
        whole.where, {k.removeprefix(f"{architecture}."): v for k, v in metadata.items()}
    )
    if "token_embd.weight" not in shapes:
        raise ValueError("token_embd.weight is missing from the checkpoint")
    hidden, heads = own.integer("embedding_length"), own.integer("attention.head_count")
    kv_heads = own.integer("attention.head_count_kv", default=heads)
    head_dim = own.integer("attention.key_length", default=hidden // max(heads, 1))
    if min(heads, kv_heads, head_dim) <= 0 or head_dim % 2:
        raise ValueError(f"{own.where} gives {heads} and {kv_heads} heads of size {head_dim}")
    if own.integer("rope.dimension_count", default=head_dim) != head_dim:
        raise ValueError(f"RoPE on a part of each head of {head_dim} is not supported")
    ends = [f"tokenizer.ggml.{end}_token_id" for end in ("eos", "eot", "eom")]
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "dtype": "float32",  # that of the norms, and of llama.cpp's activations
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "hidden_size": hidden,
        "intermediate_size": own.integer("feed_forward_length", "expert_feed_forward_length"),
        "num_hidden_layers": own.integer("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": own.integer("context_length"),
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(own, architecture),
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [whole.integer(key) for key in ends if whole.has(key)] or None,
    }
    if architecture != "qwen2":
        config["attention_bias"] = "blk.0.attn_output.bias" in shapes
    if own.integer("expert_count", default=0) > 0:
        config |= _experts(own, architecture, shapes)
    return config


def _rope(own: Settings, architecture: str) -> dict[str, Any]:
    kind = own.word("rope.scaling.type", default="none")
    rope = {"rope_type": "default", "rope_theta": own.number("rope.freq_base", default=10000.0)}
    if kind == "none":
        if own.has("rope.scale_linear"):
            rope |= {"rope_type": "linear", "factor": own.number("rope.scale_linear")}
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"the RoPE scaling {kind!r} is not supported; linear and yarn are")
    rope |= {"rope_type": kind, "factor": own.number("rope.scaling.factor")}
    if kind == "yarn":
        rope |= {
            "original_max_position_embeddings": own.integer("rope.scaling.original_context_length"),
            "beta_fast": own.number("rope.scaling.yarn_beta_fast", default=32.0),
            "beta_slow": own.number("rope.scaling.yarn_beta_slow", default=1.0),
            "truncate": architecture != "gpt-oss",
        }
    return rope


def _experts(
    own: Settings, architecture: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    def rows_of(tensor: str) -> int:
        # Older files do not give these sizes in their metadata.
        shape = next((s for name, s in shapes.items() if name.endswith(f".{tensor}.weight")), ())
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
