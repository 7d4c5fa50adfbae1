"""Adds a PEFT adapter for make_models.py's `llama.pt`: `python make_adapter.py FOLDER`.

Run it with test/python/checkpoints on PYTHONPATH. A sample never changes.
"""

import sys
from pathlib import Path

import peft
import safetensors.torch
import tiny_models
import torch

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        modules_to_save=["embed_tokens", "down_proj", "lm_head"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(torch.load(folder / "llama.pt", weights_only=False), config).eval()
    with torch.no_grad():  # so that the adapter's copy is not the base model's
        model.model.model.layers[0].mlp.down_proj.modules_to_save["default"].weight.mul_(-3)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    expected = {"logits": tiny_models.logits(model)}
    safetensors.torch.save_file(expected, folder / "adapter/expected.safetensors")
