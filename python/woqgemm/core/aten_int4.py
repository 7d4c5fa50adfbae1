"""The order in which ATen packs int4 weights, which depends on the ISA that it runs on.

csrc/runtime/aten_int4.h describes the orders, and reads them in place.
"""

import functools

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from woqgemm.core.nibbles import join_nibbles

# woq::AtenOrder: the columns in a panel, and whether a byte pairs the two halves of a panel.
_ORDERS = {1: (32, False), 2: (32, True), 3: (64, True)}


def to_codes(packed: Tensor, order: int) -> Tensor:
    """Returns our int4 codes for ATen's bytes, both [N, K / 2]."""
    width, halves = _ORDERS[order]
    n, k = packed.shape[0], 2 * packed.shape[1]
    whole = n - n % width
    parts = []
    for part, size, split in ((packed[:whole], width, halves), (packed[whole:], n - whole, False)):
        if part.numel():
            data = part.reshape(-1, k, size // 2)
            nibbles = torch.stack((data & 15, data >> 4), dim=-2 if split else -1).flatten(-2)
            parts.append((nibbles[:, 0::2] | nibbles[:, 1::2] << 4).transpose(1, 2).flatten(0, 1))
    return torch.cat(parts)


@functools.cache
def order_here() -> int | None:
    """Finds the order by having ATen pack a weight that has whole panels and a short one."""
    with _disable_current_modes():
        generator = torch.Generator().manual_seed(0)
        values = torch.randint(16, (80, 32), generator=generator, dtype=torch.int32, device="cpu")
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(values, 1)
        codes = join_nibbles(values.to(torch.uint8))
        return next((order for order in _ORDERS if to_codes(packed, order).equal(codes)), None)
