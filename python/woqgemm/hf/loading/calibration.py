"""Turns a calibration text into the token ids that a Request runs its model on."""

from typing import Any

import torch
import transformers
from torch import Tensor

from woqgemm.models.request import Request


def tokenize_calibration(request: Request, model: Any) -> None:
    """With the tokenizer that is found under the model's name."""
    if isinstance(text := request.calibration, str) and hasattr(model, "name_or_path"):
        if not model.name_or_path:
            raise ValueError("this model has no name to find a tokenizer by; give token ids")
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        request.calibration = encode_calibration(tokenizer, text)


def encode_calibration(tokenizer: Any, text: str) -> Tensor:
    ids = tokenizer(text, verbose=False)["input_ids"]
    # From a folder with no tokenizer, transformers makes one that has only special tokens.
    if set(ids) <= set(tokenizer.all_special_ids):
        raise ValueError("the model's tokenizer finds no tokens in the calibration text")
    return torch.tensor(ids, device="cpu")
