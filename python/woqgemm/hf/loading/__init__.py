"""Puts a checkpoint's tensors into a transformers model, quantizing them one at a time."""
