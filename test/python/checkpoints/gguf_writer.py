"""Writes a transformers model with the `gguf` package, arranged as llama.cpp's converter does."""

import gguf
import numpy as np
import torch

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen2_moe": gguf.MODEL_ARCH.QWEN2MOE,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
}


def _views(model):
    """(the name that `gguf` knows, a view of the parameter in GGUF's order, GGUF's shape)."""
    config = model.config
    for name, parameter in model.named_parameters():
        view, shape = parameter.data, parameter.shape
        if ".experts." in name:
            stem, leaf = (name[:-5], "bias") if name.endswith("_bias") else (name, "weight")
            if config.model_type == "gpt_oss" and leaf == "weight":
                view = view.transpose(1, 2)
            if stem.endswith("down_proj"):
                yield f"{stem}.{leaf}", view, view.shape
                continue
            interleaved = config.model_type == "gpt_oss"
            halves = (view[:, 0::2], view[:, 1::2]) if interleaved else view.chunk(2, dim=1)
            for half, part in zip(("gate", "up"), halves, strict=True):
                yield f"{stem.replace('gate_up', half)}.{leaf}", part, part.shape
            continue
        if config.model_type in ("llama", "mixtral") and ("q_proj" in name or "k_proj" in name):
            view = view.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
        if "shared_expert_gate" in name:
            shape = shape[1:]
        yield f"{name}.weight" if name.endswith("sinks") else name, view, shape


def write(path, model, type_name, *, extra=None, keys=None, edit=None, **writer_options):
    """Also replaces `model`'s weights with the package's own dequantization of what it wrote.

    `keys` sets metadata, or with None removes it; "{arch}" stands for the architecture. `edit`
    may change the dict of each tensor's (data, type) before it is written.
    """
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **writer_options)
    _describe(writer, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {}
    for name, view, shape in _views(model):
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        is_weight = len(shape) > 1 and name.endswith(".weight") and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[type_name if is_weight else "F32"]
        data = encode(view.reshape(shape).numpy().copy(), kind, seed=len(tensors))
        view.copy_(torch.from_numpy(gguf.dequantize(data, kind).copy()).reshape(view.shape))
        tensors[name] = data, kind
    for name, values in (extra or {}).items():
        tensors[name] = np.asarray(values, dtype=np.float32), gguf.GGMLQuantizationType.F32
    if edit:
        edit(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer, keys)


def rewrite(source, path, *, keys=None, tensors=None):
    """Copies a file. `keys` is as for `write`, and `tensors` sets tensors to float values."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    stored |= {name: (values, None) for name, values in (tensors or {}).items()}
    for name, (data, kind) in stored.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer, keys)


def finish(writer, keys):
    for key, value in (keys or {}).items():
        key = key.format(arch=writer.arch)
        writer.kv_data[0].pop(key, None)
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def encode(values, kind, seed):
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:  # the package reads such a type, but cannot write it
        return _random_blocks(values.shape, kind, seed)


def _random_blocks(shape, kind, seed):
    """Random bytes, kept where their values are of a weight's size."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    pool = rng.integers(0, 256, (2000, block_bytes), dtype=np.uint8)
    if kind.name == "NVFP4":
        pool[:, :4] %= 32  # four small scales are too rare to come by chance
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(-1)
    pool = pool[(largest > 0.03) & (largest < 0.5)]
    return pool[rng.integers(0, len(pool), (*shape[:-1], shape[-1] // size))].reshape(
        *shape[:-1], -1
    )


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(getattr(config, "num_local_experts", None) or config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        width = getattr(config, "moe_intermediate_size", config.intermediate_size)
        writer.add_expert_feed_forward_length(width)
    if config.model_type == "qwen2_moe":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if config.model_type == "gpt_oss":
        writer.add_sliding_window(config.sliding_window)
    letters = [chr(33 + i) for i in range(config.vocab_size - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*letters, "ab"])
    writer.add_token_types([gguf.TokenType.NORMAL] * config.vocab_size)
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(2)
