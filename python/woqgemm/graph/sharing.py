"""Which products may run as one step, which converts their x once."""

from collections.abc import Hashable
from typing import NamedTuple

# Siblings' results are all alive at once. Six is enough for a layer with attention and a gated MLP
# side by side, and stops every layer's cross-attention from running before the first needs it.
_MAX_SIBLINGS = 6


class Product(NamedTuple):
    """What the products of one step have in common."""

    x: Hashable  # equal for the same matrix
    precision: str
    batch_invariant: bool
    out_dtype: Hashable


def may_share_step(step: Product, count: int, product: Product) -> bool:
    """Whether `product` may join a step that has `count` products like `step`.

    The caller checks that it needs none of their results.
    """
    return product == step and count < _MAX_SIBLINGS
