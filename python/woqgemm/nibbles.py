"""4-bit codes, two to a byte."""

import torch
from torch import Tensor


def split_nibbles(data: Tensor) -> Tensor:
    """uint8 [..., B] to [..., 2 B], low nibble first."""
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    if codes.shape[-1] % 2:
        codes = torch.nn.functional.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)
