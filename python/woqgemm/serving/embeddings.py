"""`/v1/embeddings`. sentence-transformers pools as a model's folder says, or else by the mean."""

import base64
from typing import Any

import torch

from woqgemm.serving.prompts import Prompts
from woqgemm.serving.protocol import Embedding, listed

_BATCH = 32
_MOST_INPUTS = 2048  # as OpenAI's


class Embedder:
    """An input of more than `context` tokens is refused, where the library would cut it short."""

    def __init__(self, encoder: Any, slots: int, context: int | None) -> None:
        self.slots, self._encoder = slots, encoder.eval()
        if context and context > encoder.max_seq_length:
            raise ValueError(f"--context is {context}; the model takes {encoder.max_seq_length}")
        self.context: int = context or encoder.max_seq_length
        self._prompts = Prompts(encoder.tokenizer, len(encoder.tokenizer), self.context + 1)

    @torch.no_grad()
    def embed(self, body: Embedding) -> dict[str, Any]:
        encoder, inputs = self._encoder, listed(body.input)
        if len(inputs) > _MOST_INPUTS:
            raise ValueError(f"input has {len(inputs)} items; the limit is {_MOST_INPUTS}")
        if isinstance(inputs[0], str):
            start = encoder.prompts.get(encoder.default_prompt_name) or ""
            count = sum(len(self._prompts.text(start + text)) for text in inputs)
            vectors = encoder.encode(inputs, batch_size=_BATCH, convert_to_tensor=True)
        else:
            count = sum(len(self._prompts.checked(tokens)) for tokens in inputs)
            vectors = torch.cat([self._of_tokens(torch.tensor([tokens])) for tokens in inputs])
        if (body.dimensions or 0) > vectors.shape[1]:
            raise ValueError(f"dimensions is {body.dimensions}; the model has {vectors.shape[1]}")
        vectors = torch.nn.functional.normalize(vectors[:, : body.dimensions].float())
        as_text = body.encoding_format == "base64"
        rows = [base64.b64encode(v).decode() if as_text else v.tolist() for v in vectors.numpy()]
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(rows)
            ],
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def _of_tokens(self, ids: torch.Tensor) -> Any:
        features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return self._encoder(features)["sentence_embedding"]
