"""Codes packed into 32-bit words, lowest bits first, as GPTQ, AWQ and compressed-tensors do."""

import torch
from torch import Tensor

from woqgemm.core.nibbles import join_nibbles, split_bits, split_nibbles
from woqgemm.weights import QuantizedWeight

BITS = (2, 3, 4, 8)


def as_bytes(words: Tensor) -> Tensor:
    """int32 [R, W] as uint8 [R, 4 W]: under 8 bits that is our own layout already."""
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """int32 [R, W] to one uint8 a code."""
    data = as_bytes(words)
    if bits == 4:
        return split_nibbles(data)
    return data if bits == 8 else split_bits(data, bits, data.shape[-1] * 8 // bits)


def pack_words(codes: Tensor, bits: int) -> Tensor:
    return as_words(join_nibbles(codes) if bits == 4 else codes)


def as_words(data: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(data, (0, -data.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(len(data), padded.shape[1] // 4)


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def from_unsigned(
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    *,
    bits: int,
    group_size: int | None,
    in_features: int,
) -> QuantizedWeight:
    """The weight for bytes of unsigned codes, and unsigned zero points [N, groups].

    Zero points and a g_idx that say nothing are dropped: the kernels are faster without them.
    """
    if zeros is not None and bool((zeros == 1 << (bits - 1)).all()):
        zeros = None
    if g_idx is not None:
        in_order = torch.arange(in_features) // (group_size or in_features)
        g_idx = None if bool((g_idx == in_order).all()) else g_idx
    codes = data[:, : -(-in_features * bits // 8)]
    if bits == 8:
        codes, zeros = flip_sign_bit(codes), None if zeros is None else flip_sign_bit(zeros)
    return QuantizedWeight(
        codes,
        scales,
        f"int{bits}",
        group_size=group_size,
        zeros=zeros,
        g_idx=g_idx,
        in_features=in_features,
    )


def flip_sign_bit(codes: Tensor) -> Tensor:
    """uint8 u to int8 u - 128, and back."""
    flipped = codes.view(torch.uint8) ^ 0x80
    return flipped.view(torch.int8) if codes.dtype == torch.uint8 else flipped
