"""A row for each architecture: how llama.cpp's converter writes such a model of transformers.

A row has no list of tensors. The model says which it has, and the `gguf` package names them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from woqgemm.checkpoints.gguf.metadata import Metadata
from woqgemm.checkpoints.gguf.rope import sliding_rope

Config = dict[str, Any]
FULL = "full_attention"
_SECTIONS = [11, 11, 10]


class Pattern(NamedTuple):
    """Which blocks are of a `kind` other than full attention."""

    kind: str
    flags_key: str  # an array, with a flag for each block
    period_key: str  # without it: every so many blocks, one has full attention
    period: int


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's
    model_type: str
    needs: str | None = None  # the row is only for files in which this key is set
    sizes: Mapping[str, str] = field(default_factory=dict)  # more fields, each with its key
    fixed: Mapping[str, object] = field(default_factory=dict)  # fields that no key gives
    biases: tuple[str, ...] = ()  # switches that are on if the file has such a bias
    pattern: Pattern | None = None
    # Fields that no one key gives: before the sizes are read, and after the rest of the config.
    first: Callable[[Metadata], Config] = lambda own: {}
    last: Callable[[Metadata, Config], Config] = lambda own, config: {}
    # Their reverse, as far as a seeded file needs it; None if no such file is written.
    more_keys: Callable[[Any], dict[str, Any]] | None = lambda config: {}
    follows: tuple[str, ...] = ()  # keys that are refused for other architectures
    refuses: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # but for these values
    permutes_heads: bool = False  # the two rows of a RoPE pair are neighbours in q and k
    adds_one_to_norms: bool = False


def _gpt_oss(own: Metadata, config: Config) -> Config:
    own.refuse_other_than({"rope.freq_base_swa": (config["rope_parameters"]["rope_theta"],)})
    return {}


def _phi3(own: Metadata, config: Config) -> Config:
    """The window is the model's own. llama.cpp passes over it."""
    context = config["max_position_embeddings"]
    window = own.integer("attention.sliding_window", default=0)
    original = config["rope_parameters"].get("original_max_position_embeddings", context)
    return {
        "sliding_window": window if 0 < window < context else None,
        "original_max_position_embeddings": original,
    }


def _granite(own: Metadata, config: Config) -> Config:
    return {
        "attention_multiplier": own.positive("attention.scale", default=config["head_dim"] ** -0.5),
        "embedding_multiplier": own.positive("embedding_scale", default=1.0),
        "residual_multiplier": own.positive("residual_scale", default=1.0),
        "logits_scaling": own.positive("logit_scale", default=1.0),
    }


def _ministral3(own: Metadata, config: Config) -> Config:
    original = own.integer("rope.scaling.original_context_length", default=0)
    temperature = {
        "llama_4_scaling_beta": own.positive("attention.temperature_scale", default=0.0),
        "original_max_position_embeddings": original or config["max_position_embeddings"],
    }
    return {"rope_parameters": config["rope_parameters"] | temperature}


def _gemma(own: Metadata, config: Config) -> Config:
    return {
        "rope_parameters": {
            FULL: config["rope_parameters"],
            "sliding_attention": sliding_rope(own),
        },
        "final_logit_softcapping": own.positive("final_logit_softcapping", default=0.0) or None,
    }


def _gemma3_window(own: Metadata) -> Config:
    if own.integer("attention.sliding_window", default=0) > 0:
        return {}
    return {"layer_types": [FULL] * own.blocks, "sliding_window": own.integer("context_length")}


def _gemma3(own: Metadata, config: Config) -> Config:
    """No key gives the scale of queries. Only the 27B model, of 62 blocks, has an unusual one."""
    unusual = config["hidden_size"] // config["num_attention_heads"]
    scalar = unusual if own.blocks == 62 else config["head_dim"]
    return _gemma(own, config) | {"query_pre_attn_scalar": scalar}


def _gemma4_sizes(own: Metadata) -> Config:
    """Sliding and full blocks have heads of their own, and the last blocks may be twice as wide."""
    sliding = [bool(flag) for flag in own.for_each_block("attention.sliding_window_pattern")]
    full, key = [not flag for flag in sliding], "attention.head_count_kv"
    if sliding[-1] or not any(sliding):
        raise ValueError(
            f"attention.sliding_window_pattern in {own.where} must have a sliding block, and end "
            "in a full one"
        )
    shared = own.integer("attention.shared_kv_layers", default=0)
    if not 0 <= shared < own.blocks:
        raise ValueError(f"attention.shared_kv_layers is {shared}, of {own.blocks} blocks")
    widths = own.for_each_block("feed_forward_length")
    doubled = [widths[0] * (1 + (i >= own.blocks - shared)) for i in range(own.blocks)]
    if len({*widths}) > 1 and widths != doubled:
        raise ValueError(
            f"feed_forward_length in {own.where} may only double where keys are shared"
        )
    full_heads = {
        "head_dim": own.integer("attention.key_length"),
        "num_key_value_heads": own.common_value(key, full),
    }
    first = f"blk.{full.index(True)}"
    return {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": len({*widths}) > 1,
        "num_kv_shared_layers": shared,
        "num_key_value_heads": own.common_value(key, sliding),
        "per_layer_config": {str(i): full_heads for i, flag in enumerate(full) if flag},
        "attention_k_eq_v": own.tensors.keys().isdisjoint(
            {f"{first}.attn_v.weight", f"{first}.attn_qkv.weight"}
        ),
    }


def _gemma4(own: Metadata, config: Config) -> Config:
    size = own.integer("attention.key_length_swa")
    own.refuse_other_than(
        {"attention.value_length_swa": (size,), "rope.dimension_count_swa": (size,)}
    )
    sizes = {"head_dim": size, "vocab_size_per_layer_input": config["vocab_size"]}
    return _gemma(own, config) | sizes


def _qwen35(own: Metadata, config: Config) -> Config:
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if keys <= 0 or values % keys:
        raise ValueError(f"ssm.time_step_rank is {values}, no multiple of ssm.group_count, {keys}")
    own.refuse_other_than({"ssm.inner_size": (values * config["linear_value_head_dim"],)})
    # For text the three positions are equal, so the sections only matter once images are added.
    sections = own.arrays.get("rope.dimension_sections", _SECTIONS)[:3]
    if [type(section) for section in sections] != [int] * 3:
        raise ValueError(f"rope.dimension_sections in {own.where} must be 4 integers")
    rope = {"partial_rotary_factor": 1.0, "mrope_section": sections, "mrope_interleaved": True}
    return {"rope_parameters": rope | config["rope_parameters"]}


def _qwen35_keys(config: Any) -> dict[str, Any]:
    return {
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "rope.dimension_sections": [*config.rope_parameters.get("mrope_section", _SECTIONS), 0],
    }


def _lfm2_sizes(own: Metadata) -> Config:
    """A block without key heads is a convolution."""
    attends = [count > 0 for count in own.for_each_block("attention.head_count_kv")]
    return {
        "layer_types": [FULL if flag else "conv" for flag in attends],
        "num_key_value_heads": own.common_value("attention.head_count_kv", attends),
        "norm_eps": own.number("attention.layer_norm_rms_epsilon"),
    }


def _lfm2_keys(config: Any) -> dict[str, Any]:
    heads = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
    return {"attention.head_count_kv": heads, "attention.layer_norm_rms_epsilon": config.norm_eps}


_CAUSAL = {"attention.causal": (True,)}
_WINDOW = {"sliding_window": "attention.sliding_window"}
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_USED = {"num_experts_per_tok": "expert_used_count"}
_EXPERTS = {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}
_SHARED_EXPERT = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_LOG_MULTIPLIER = ("rope.scaling.yarn_log_multiplier",)

_GEMMA3 = Architecture(
    "gemma3",
    "gemma3_text",
    sizes=_WINDOW,
    pattern=Pattern("sliding_attention", _WINDOW_PATTERN, _WINDOW_PATTERN, 6),
    first=_gemma3_window,
    last=_gemma3,
    refuses=_CAUSAL | {"rope.scaling.attn_factor": (1,)},
    adds_one_to_norms=True,
)
_GEMMA4 = replace(
    _GEMMA3,
    name="gemma4",
    model_type="gemma4_text",
    sizes=_WINDOW | {"hidden_size_per_layer_input": "embedding_length_per_layer_input"},
    first=_gemma4_sizes,
    last=_gemma4,
    more_keys=None,
    adds_one_to_norms=False,
)
_QWEN35 = Architecture(
    "qwen35",
    "qwen3_5_text",
    sizes={
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_value_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    },
    biases=("attention_bias",),
    pattern=Pattern("linear_attention", "attention.recurrent_layers", "full_attention_interval", 4),
    last=_qwen35,
    more_keys=_qwen35_keys,
    follows=("rope.dimension_count", "nextn_predict_layers"),
    refuses=_CAUSAL | {"rope.section_order": ("tyxz",)},
    adds_one_to_norms=True,
)

# The first row that fits a file is taken.
ARCHITECTURES = (
    Architecture(
        "llama",
        "mixtral",
        needs="expert_count",
        sizes=_USED | {"num_local_experts": "expert_count"},
        permutes_heads=True,
    ),
    Architecture("llama", "llama", biases=("attention_bias", "mlp_bias"), permutes_heads=True),
    Architecture(
        "mistral3",
        "ministral3",
        needs="attention.temperature_scale",
        last=_ministral3,
        follows=_LOG_MULTIPLIER,
        permutes_heads=True,
    ),
    Architecture(
        "mistral3",
        "mistral",
        fixed={"sliding_window": None},
        follows=_LOG_MULTIPLIER,
        permutes_heads=True,
    ),
    Architecture("qwen2", "qwen2"),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        sizes=_USED | _EXPERTS | _SHARED_EXPERT,
        fixed={"norm_topk_prob": False},
    ),
    Architecture("qwen3", "qwen3", biases=("attention_bias",)),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        sizes=_USED | _EXPERTS,
        fixed={"norm_topk_prob": True},
        biases=("attention_bias",),
    ),
    _QWEN35,
    replace(
        _QWEN35,
        name="qwen35moe",
        model_type="qwen3_5_moe_text",
        sizes={**_QWEN35.sizes, **_USED, **_EXPERTS, **_SHARED_EXPERT},
    ),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        sizes=_USED
        | _WINDOW
        | {"num_local_experts": "expert_count", "intermediate_size": "expert_feed_forward_length"},
        biases=("attention_bias",),
        pattern=Pattern("sliding_attention", _WINDOW_PATTERN, _WINDOW_PATTERN, 2),
        last=_gpt_oss,
    ),
    _GEMMA3,
    replace(
        _GEMMA4,
        needs="expert_count",
        sizes={**_GEMMA4.sizes, **_EXPERTS, "top_k_experts": "expert_used_count"},
        fixed={"enable_moe_block": True},
    ),
    _GEMMA4,
    Architecture(
        "phi3",
        "phi3",
        last=_phi3,
        follows=("rope.dimension_count",),
        refuses={"rope.scaling.factor": (0, 1), "rope.scaling.type": ("none", "longrope")},
    ),
    Architecture(
        "granite",
        "granite",
        biases=("attention_bias", "mlp_bias"),
        last=_granite,
        more_keys=lambda config: {"logit_scale": float(config.logits_scaling)},
        refuses={"rope.scaling.finetuned": (True,)},  # its switch for RoPE itself
        permutes_heads=True,
    ),
    Architecture(
        "lfm2",
        "lfm2",
        sizes={"conv_L_cache": "shortconv.l_cache"},
        fixed={"block_auto_adjust_ff_dim": False},
        first=_lfm2_sizes,
        more_keys=_lfm2_keys,
        refuses=_CAUSAL | {"attention.sliding_window": (0,), "decision.block_count": (0,)},
    ),
)


def architecture_of(own: Metadata) -> Architecture:
    for row in ARCHITECTURES:
        if row.name == own.architecture and (not row.needs or own.number(row.needs, default=0)):
            return row
    known = ", ".join(sorted({row.name for row in ARCHITECTURES}))
    raise ValueError(f"the GGUF architecture {own.architecture!r} is not supported; {known} are")
