"""Tiny seeded models, and their files as llama.cpp's own converter writes them.

`python gguf_converter.py`, after `make peers`, writes fixtures/gguf anew: a BF16 file for each of
FIXTURES, and the logits that the model had before it was converted.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import llama_oracle
import numpy as np
import safetensors.torch
import torch
import transformers

FOLDER = Path(__file__).parent / "fixtures/gguf"
VOCAB = 32
TOKENS = torch.randint(3, VOCAB, (1, 24), generator=torch.Generator().manual_seed(0))
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "eos_token_id": 2,
}
# The vocabulary is all that is not the converter's: it knows only those of published models.
_RUN = f"""
import json, sys
import convert_hf_to_gguf as converter

def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_list([*map(str, range({VOCAB}))])
    self.gguf_writer.add_token_merges(["1 0"])

for architecture, *arguments in json.load(sys.stdin):
    kind = converter.get_model_class(architecture)
    kind.set_vocab = converter.get_model_class("LlamaForCausalLM").set_vocab = set_vocab
    kind.no_mtp = False  # an option is kept in the class
    sys.argv[1:] = [*arguments, "--model-name=tiny"]
    converter.main()
"""


class Case(NamedTuple):
    model_type: str
    config: dict
    options: tuple = ()  # the converter's
    saved_as: dict | None = None  # changes to config.json
    copies: dict | None = None  # more tensors in the checkpoint: a prefix, and that of their source

    def but(self, *options, **config):
        return self._replace(config=self.config | config, options=self.options + options)


def _rope(kind="default", **parameters):
    return {"rope_type": kind, "rope_theta": 500.0} | parameters


_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=128)
_GEMMA3 = Case(
    "gemma3_text",
    {
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 5,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {_FULL: _rope("linear", factor=8.0), _SLIDING: _rope(rope_theta=50.0)},
    },
)
_GEMMA4 = Case(
    "gemma4_text",
    {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL] * 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 5,
        "final_logit_softcapping": 3.0,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB,
    },
    copies={f"model.layers.2.self_attn.{p}": f"model.layers.0.self_attn.{p}" for p in ("k_", "v_")},
)
_GEMMA4_MOE = _GEMMA4._replace(copies=None).but(
    num_hidden_layers=2,
    layer_types=[_SLIDING, _FULL],
    num_kv_shared_layers=0,
    use_double_wide_mlp=False,
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    enable_moe_block=True,
    num_experts=3,
    top_k_experts=2,
    moe_intermediate_size=32,
)
_QWEN35 = Case(
    "qwen3_5_text",
    {
        "layer_types": [_LINEAR, _FULL],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "rope_parameters": _rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1]),
    },
    ("--no-mtp",),
)
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_QWEN35_MOE = _QWEN35._replace(model_type="qwen3_5_moe_text").but(**_SHARED)
_LONGROPE = _rope(
    "longrope",
    short_factor=[1.0, 1.5, 2.0],
    long_factor=[2.0, 3.0, 7.0],
    partial_rotary_factor=0.75,
)
_PHI3 = Case("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 16})
_MINISTRAL = _rope(
    "yarn",
    factor=64.0,
    original_max_position_embeddings=8,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.3,
)
_MULTIPLIERS = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}

FIXTURES = {
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_experts": _GEMMA4_MOE,
    "granite": Case("granite", _MULTIPLIERS | {"residual_multiplier": 0.4}),
    "lfm2": Case("lfm2", {"layer_types": ["conv", _FULL], "block_multiple_of": 32}),
    "mistral3": Case("ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL}),
    "phi3": _PHI3,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35_MOE.but(linear_num_value_heads=4),
}
CASES = FIXTURES | {
    "gemma3 27B": _GEMMA3.but(num_hidden_layers=62, head_dim=32),
    "gemma3 without a window": _GEMMA3.but(sliding_window_pattern=1)._replace(
        saved_as={"sliding_window_pattern": 1}
    ),
    "gemma3 fused": _GEMMA3.but("--fuse-qkv"),
    "gemma4 fused": _GEMMA4.but("--fuse-qkv"),
    "granite with biases": FIXTURES["granite"].but(
        attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    ),
    "mistral3 with a gain": FIXTURES["mistral3"].but(
        rope_parameters=_MINISTRAL | {"mscale_all_dim": 0.5}, tie_word_embeddings=True
    ),
    "mistral3 without a temperature": Case(
        "mistral",
        {"head_dim": 16, "sliding_window": None},
        saved_as={"architectures": ["Mistral3ForConditionalGeneration"]},
    ),
    "phi3 within its first context": _PHI3.but(original_max_position_embeddings=256),
    "phi3 unscaled": Case("phi3", {"tie_word_embeddings": True}),
    "phi3 with a window": Case("phi3", {"sliding_window": 5}),
    "qwen35 with as many key heads": _QWEN35.but(
        linear_num_value_heads=2, tie_word_embeddings=True
    ),
    "qwen35 with yarn": _QWEN35.but(rope_parameters=_QWEN35.config["rope_parameters"] | _YARN),
    "qwen35 with a block that guesses": _QWEN35._replace(
        options=(),
        copies={"mtp.layers.0.": "model.layers.1.", "mtp.fc.": "model.layers.1.self_attn.o_proj."}
        | {f"mtp.pre_fc_norm_{part}.": "model.norm." for part in ("embedding", "hidden")},
    ),
    "qwen35 fused": _QWEN35.but("--fuse-qkv"),
    "qwen35moe fused": _QWEN35_MOE.but("--fuse-gate-up-exps"),
    "llama": Case("llama", {"rope_parameters": _YARN}),
    "mixtral": Case("mixtral", _LOCAL),
    "qwen2": Case("qwen2", {}),
    "qwen2moe": Case("qwen2_moe", _SHARED),
    "qwen3": Case("qwen3", {"head_dim": 16}),
    "qwen3moe": Case("qwen3_moe", _EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
}


def build(case):
    """Its weights are exact in bfloat16, and none has the value that a new model would have."""
    torch.manual_seed(0)
    values = json.loads(json.dumps(_SIZES | case.config))
    config = transformers.AutoConfig.for_model(case.model_type, **values)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for tensor in model.state_dict().values():
        noise = torch.randn_like(tensor)
        changed = tensor + noise / 5 if tensor.dim() == 1 else noise * tensor.shape[-1] ** -0.5
        tensor.copy_(changed.bfloat16())
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits[0]


def _save(case, folder):
    model = build(case)
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | (case.saved_as or {})
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {"model": {"vocab": [*range(VOCAB)]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's tokens are counted
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for prefix, source in (case.copies or {}).items():
        tensors |= {k.replace(source, prefix): v for k, v in tensors.items() if source in k}
    safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return config["architectures"][0], logits(model)


def convert(cases, folder, types):
    """Writes NAME.TYPE.gguf into `folder`. Returns each model's logits."""
    jobs, expected = [], {}
    with tempfile.TemporaryDirectory() as temporary:
        for name, case in cases.items():
            source = Path(temporary, name)
            architecture, expected[name] = _save(case, source)
            for kind in types:
                out = f"--outfile={folder / f'{name}.{kind}.gguf'}"
                jobs.append([architecture, str(source), out, f"--outtype={kind}", *case.options])
        # In a process of its own, since it brings its own `gguf` package.
        done = subprocess.run(
            [sys.executable, "-c", _RUN],
            input=json.dumps(jobs),
            cwd=llama_oracle.SOURCE,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    return expected


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    found = convert(FIXTURES, FOLDER.resolve(), ["bf16"])
    np.savez(FOLDER / "logits.npz", **{name: values.numpy() for name, values in found.items()})
