"""Modules that hold quantized weights, and the conversion of a model to them."""

from woqgemm.models.embedding import WoqEmbedding, tie_embedding
from woqgemm.models.linear import WoqLinear

__all__ = ["WoqEmbedding", "WoqLinear", "tie_embedding"]
