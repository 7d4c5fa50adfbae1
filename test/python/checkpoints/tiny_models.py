"""Seeded models that take milliseconds to build, and ways to compare them with ours."""

import json
import shutil
from pathlib import Path

import reference
import tokenizers
import torch
import transformers

from woqgemm import WoqLinear
from woqgemm.models import experts

FIXTURES = Path(__file__).parent / "fixtures"
VOCAB = 96
TOKENS = torch.randint(3, 32, (2, 9), generator=torch.Generator().manual_seed(0))

_DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
_ENCODER = {k: v for k, v in _DECODER.items() if k not in ("num_key_value_heads", "head_dim")}
_QWEN_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIZES = {
    "llama": _DECODER,
    "mistral": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen2_moe": _DECODER | _QWEN_MOE | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _DECODER | _QWEN_MOE | {"norm_topk_prob": True},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "gemma2": _DECODER,
    "gpt2": {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 32},
    "falcon": {k: v for k, v in _ENCODER.items() if k != "intermediate_size"},
    "t5": {"vocab_size": VOCAB, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1},
    "bert": _ENCODER,
    "nomic_bert": _ENCODER,
    "whisper": {
        "vocab_size": VOCAB,
        "d_model": 64,
        "num_mel_bins": 8,
        "max_source_positions": 16,
        "max_target_positions": 16,
        **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 4 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 96 for part in ("encoder", "decoder")},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        "init_std": 0.1,
    },
}
_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "nomic_bert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}


def build(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_SIZES[kind] | changes))
    model = _CLASSES.get(kind, transformers.AutoModelForCausalLM).from_config(config).eval()
    # Zero biases and unit norms would hide a tensor that is dropped or put in the wrong place.
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("bias"):
            parameter.data += torch.randn_like(parameter) / 10
    return model


def save(folder, kind="llama", *, max_shard_size="1GB", **changes):
    model = build(kind, **changes)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def save_tokenizer(folder, chat_template=None):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)


def copy_fixture(name, folder):
    return Path(shutil.copytree(FIXTURES / name, folder / name))


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


@torch.no_grad()
def logits(model):
    if model.config.model_type == "whisper":
        audio = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
        return model(audio.to(model.dtype), decoder_input_ids=TOKENS).logits
    if model.config.model_type == "t5":
        return model(TOKENS, decoder_input_ids=TOKENS).logits
    return model(TOKENS).logits


def weights_of(model):
    """The float64 value of each quantized weight, by the name of its layer."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, WoqLinear):
            found[name.removesuffix(".linear")] = module.packed_weight
        elif isinstance(module, experts.WoqExperts):
            found |= {f"{name}.{part}": weight for part, weight in module.weights()}
    return {name: reference.dequantize(weight.unpack()) for name, weight in found.items()}


def float_weight(model, name):
    """The view [N, K] of a float model's weight, by the name that `weights_of` gives it."""
    if ".experts." not in name:
        layer = model.get_submodule(name)
        return layer.weight.data.T if type(layer).__name__ == "Conv1D" else layer.weight.data
    path, expert, projection = name.rsplit(".", 2)
    module = model.get_submodule(path)
    if model.config.model_type == "gpt_oss":
        both, down = module.gate_up_proj.data[int(expert)].T, module.down_proj.data[int(expert)].T
        gate, up = both[0::2], both[1::2]
    else:
        down = module.down_proj.data[int(expert)]
        gate, up = module.gate_up_proj.data[int(expert)].chunk(2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": down}[projection]


def assert_computes_as(model, float_model):
    """Gives `float_model` the quantized values; the two must then agree to fp32's rounding."""
    for name, values in weights_of(model).items():
        float_weight(float_model, name).copy_(values)
    torch.testing.assert_close(logits(model), logits(float_model), atol=5e-5, rtol=1e-4)
