"""Checkpoints: each format's reader gives entries, and `load` puts them into a model."""

from woqgemm.checkpoints.load import from_pretrained

__all__ = ["from_pretrained"]
