"""Codes of fewer than 8 bits, as a little-endian stream of bits."""

import torch
from torch import Tensor


def split_nibbles(data: Tensor) -> Tensor:
    """uint8 [..., B] to [..., 2 B], low nibble first."""
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    if codes.shape[-1] % 2:
        codes = torch.nn.functional.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def split_bits(data: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [..., ceil(count * bits / 8)] to uint8 [..., count]. Eight codes take `bits` bytes."""
    octets = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits))
    octets = octets.unflatten(-1, (octets.shape[-1] // bits, bits))
    codes = data.new_empty((*octets.shape[:-1], 8))
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        codes[..., i] = octets[..., byte] >> shift
        if shift + bits > 8:
            codes[..., i] |= octets[..., byte + 1] << 8 - shift
    return (codes & (1 << bits) - 1).flatten(-2)[..., :count]


def join_bits(codes: Tensor, bits: int) -> Tensor:
    count = codes.shape[-1]
    octets = torch.nn.functional.pad(codes.to(torch.uint8), (0, -count % 8))
    octets = octets.unflatten(-1, (octets.shape[-1] // 8, 8))
    data: Tensor = octets.new_zeros((*octets.shape[:-1], bits))
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        data[..., byte] |= octets[..., i] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= octets[..., i] >> 8 - shift
    return data.flatten(-2)[..., : (count * bits + 7) // 8]
