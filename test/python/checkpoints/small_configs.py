"""A small model of any type that transformers has, made by shrinking its default config."""

import contextlib
import copy
import inspect
import re

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

# The first of these that has a type gives its class: one with a head, where there is any.
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "CTC",
)
_TABLES = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS]
CLASSES = {
    kind: names if isinstance(names, str) else names[0]
    for table in (modeling_auto.MODEL_MAPPING_NAMES, *reversed(_TABLES))
    for kind, names in table.items()
}
DECODERS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WINDOW = 8
_WINDOWS = {r"\w*sliding_window(_size)?|attention_chunk_size|(attention_)?window_size": WINDOW}
_MOST_WEIGHTS = 18_000_000
_VOCAB = 128
_LAYERS = r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth"
_COUNTS = {
    _LAYERS: 2,
    r"\w*vocab_size\w*": _VOCAB,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_ff|dff|n_inner|d_inner": 96,
    r"max_position_embeddings|n_positions": 512,
}
_WIDTH = r"(\w+_)?hidden_size|d_model|n_embd|(embed|embedding|hidden|emb|model)_(dim|size)|dim"
_HEADS = r"(\w+_)?(attention_heads|num_heads|key_value_heads)|n_heads?|num_kv_heads"
_HEAD_WIDTH = r"(\w+_)?head_dim|d_kv|d_head|kv_channels"
_MLA = {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32, "qk_head_dim": 32}
_WIDTHS = {
    **_MLA,
    r"\w+_lora_rank|projection_dim|rotary_dim": 16,
    _WIDTH: 64,
    _HEADS: 2,
    _HEAD_WIDTH: 32,
    r"hidden_size_per_layer_input|(text|vision)_\w*_dim": 64,
    r"mamba_n_heads": 4,
    r"(mamba_)?n_groups": 1,
    r"mamba_d_head": 32,
    r"mamba_d_ssm": 128,
    r"(mamba_)?(d_state|chunk_size)|(ssm_)?state_size": 16,
}
# Where one width for all does not make a model, the heads keep theirs and there is one of them.
_ONE_HEAD = {_HEADS: 1, r"\w+_lora_rank": 16}
# Some default configs lack these.
_UNSET = {
    "head_dim": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "prediction_length": 4,
    "vocab_size": _VOCAB,
    "vocabulary_map": {"<image>": 5},
}
# What shrinking gets wrong in a decoder: mostly, a hybrid is left with one kind of layer.
_HYBRID = ["linear_attention", "full_attention"]
_DECODER_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "kimi_linear": {"num_experts_per_token": 2},
    "xmod": {"default_language": "en_XX"},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "gemma3n_text": {
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "activation_sparsity_pattern": [0.9, 0.0, 0.0],
        "intermediate_size": 96,
    },
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
}
_DERIVED = (
    "transformers_version",
    "out_features",
    "out_indices",
    "stage_names",
    "per_layer_config",
)


def _shrunk(defaults, rules):
    values = {key: value for key, value in defaults.items() if key not in _DERIVED}
    depths = [v for k, v in values.items() if re.fullmatch(_LAYERS, k) and type(v) is int]
    heads = values.get("num_attention_heads") or values.get("num_heads")
    for key, value in values.items():
        limit = next((n for pattern, n in rules.items() if re.fullmatch(pattern, key)), None)
        if key == "use_cache":
            values[key] = False
        elif key == "is_decoder" and _WINDOWS.keys() <= rules.keys():
            values[key] = True
        elif value is None and rules is not _COUNTS:
            values[key] = _UNSET.get(key)
        elif isinstance(value, dict) and key.endswith(("config", "coder", "parameters")):
            values[key] = _shrunk(value, rules)
        elif (
            type(value) is int
            and limit is not None
            and not (key == "num_layers" and "depths" in values)
        ):
            values[key] = min(value, limit)
        elif type(value) is int and re.fullmatch(_WIDTH, key) and type(heads) is int:
            values[key] = value // heads if value % heads == 0 and _HEADS in rules else value
        elif type(value) is int and re.search(r"token_(id|index)$|pad_index", key):
            values[key] = value if value < _VOCAB else _VOCAB - 1 - value % 61
        elif isinstance(value, list | tuple) and key.endswith("token_id"):
            values[key] = [token % _VOCAB for token in value]
        elif isinstance(value, list | tuple) and key == "depths":
            values[key] = [1] * len(value)
        elif key == "mrope_section" and _HEAD_WIDTH in rules:
            values[key] = [4, 6, 6]
        elif isinstance(value, list | tuple) and len(value) in depths and "depths" not in values:
            # One layer of each kind, since a hybrid model has its rare ones late.
            values[key] = [*value[:1], *[item for item in value if item != value[0]], *value[1:]][
                :2
            ]
    if "qk_rope_head_dim" in values and values.get("head_dim"):
        values["head_dim"] = values["qk_rope_head_dim"]
    return values


def _inputs(model, everything):
    config, wanted = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    required = [n for n, p in wanted.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    picture = getattr(config, "vision_config", None) or config
    side = getattr(picture, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    if max(sides) > 512 and "input_ids" not in (main, *required):
        raise ValueError("a picture of this size takes too long")
    frames = [picture.num_frames] if getattr(picture, "num_frames", None) else []
    tokens = torch.randint(3, 60, (1, 8))
    makers = {
        "input_ids": lambda: tokens,
        "decoder_input_ids": lambda: tokens,
        "attention_mask": lambda: torch.ones_like(tokens),
        "pixel_values": lambda: torch.randn(
            1, *frames, getattr(picture, "num_channels", 3), *sides
        ),
        "bbox": lambda: torch.zeros(1, 8, 4, dtype=torch.int64),
        "input_values": lambda: torch.randn(1, 2000),
        "input_features": lambda: (
            torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
            if hasattr(config, "max_source_positions")
            else torch.randn(1, 64, getattr(config, "num_mel_bins", 80))
        ),
    }
    optional = {"decoder_input_ids"} | ({"attention_mask"} if main == "input_ids" else set())
    optional |= {"input_ids", "pixel_values", "bbox"} if everything else set()
    return {name: makers[name]() for name in sorted({main, *required} | optional & wanted.keys())}


@torch.no_grad()
def output(model, inputs):
    """The logits, or else the first floats that the model gives."""
    torch.manual_seed(0)
    result = model(**inputs)
    values = [result.get("logits"), *result.values()] if isinstance(result, dict) else [result]
    leaves = torch.utils._pytree.tree_leaves(values)
    return next(t for t in leaves if isinstance(t, torch.Tensor) and t.is_floating_point())


def _build(kind, rules, classes=CLASSES, **changes):
    config_class, model_class = transformers.CONFIG_MAPPING[kind], classes[kind]
    model_class = getattr(transformers, model_class)
    config = config_class.from_dict(_shrunk(config_class().to_dict(), rules) | changes)
    if model_class.config_class is not config_class and hasattr(config, "text_config"):
        config = config.text_config
    with torch.device("meta"), no_init_weights():
        if (size := model_class(copy.deepcopy(config)).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {size} weights")
    model = model_class._from_config(config, dtype=torch.float32).eval()
    # Zeros, ones and tiny weights would hide a tensor that is dropped or in the wrong place.
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dim() in (1, 2, 3):
            parameter.data += torch.randn_like(parameter) / 30
    return model


def _inputs_that_run(model):
    for everything in (False, True):
        with contextlib.suppress(Exception):
            inputs = _inputs(model, everything)
            if (found := output(model, inputs)).isfinite().all() and found.any():
                return inputs
    return None


def small_decoder(kind, generate):
    """A float model for causal language modelling, of short windows, on which `generate` works."""
    torch.manual_seed(0)
    failure = None
    for rules in (_COUNTS | _WIDTHS, _COUNTS | _ONE_HEAD, _COUNTS):
        try:
            model = _build(kind, _WINDOWS | rules, DECODERS, **_DECODER_CHANGES.get(kind, {}))
            if generate(model).isfinite().all():
                return model
        except Exception as error:  # a config or a model may raise anything for a bad size
            failure = failure or error
    pytest.skip(f"transformers gives no small model that generates: {failure!r:.200}")


def save_small_model(kind, folder):
    """Returns the float model as transformers loads it, and inputs if any of ours suit it."""
    torch.manual_seed(0)
    model = inputs = failure = None
    for rules in (_COUNTS | _WIDTHS, _COUNTS | _ONE_HEAD, _COUNTS):
        try:
            candidate = _build(kind, rules)
        except Exception as error:  # a config or a model may raise anything for a bad size
            failure = failure or error
            continue
        inputs = _inputs_that_run(candidate)
        model = candidate if inputs else model or candidate
        if inputs:
            break
    try:
        if model is not None:
            model.save_pretrained(folder)
            config = type(model.config).from_pretrained(folder)
            return type(model).from_pretrained(folder, config=config, use_kernels=False), inputs
    except Exception as error:
        failure = error
    pytest.skip(f"transformers gives no small float model: {failure!r:.200}")
