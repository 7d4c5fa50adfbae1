"""Saves a sample of woqgemm's checkpoint format: `python make_checkpoint.py FOLDER`.

It has three formats, a tied head and experts. The logits are the float model's in float64, given
the quantized values. Run it with test/python and test/python/checkpoints on PYTHONPATH.
"""

import sys
from pathlib import Path

import safetensors.torch
import tiny_models

import woqgemm


def main(folder):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 32, "num_experts": 2}
    model, original = (
        tiny_models.build("qwen3_moe", tie_word_embeddings=True, **sizes) for _ in range(2)
    )
    woqgemm.quantize_model(model, "int4", symmetric=False, skip=["self_attn", "lm_head"])
    woqgemm.quantize_model(model, "nf4", skip="lm_head")
    woqgemm.quantize_model(model, "int8")
    model.save_pretrained(folder)
    original.double().set_experts_implementation("eager")
    for name, values in tiny_models.weights_of(model).items():
        tiny_models.float_weight(original, name).copy_(values)
    (folder / "expected").mkdir()
    logits = {"logits": tiny_models.logits(original).double()}
    safetensors.torch.save_file(logits, folder / "expected" / "logits.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
