"""gpt-oss's MXFP4 experts: blocks [E, N, K / 32, 16] and scales [E, N, K / 32]."""

import functools

import torch

from woqgemm.checkpoints.entries import Entry, layers_with, take
from woqgemm.checkpoints.settings import Settings
from woqgemm.weights import QuantizedWeight

# Gate and up alternate by row in one tensor.
_ROWS = {
    "gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": slice(None)},
}


def read_gpt_oss(entries: dict[str, Entry], settings: Settings) -> None:
    for stored, projections in _ROWS.items():
        for module in layers_with(entries, f".{stored}_blocks"):
            blocks = take(entries, f"{module}.{stored}_blocks", torch.uint8, -1, -1, -1, 16)
            scales = take(entries, f"{module}.{stored}_scales", torch.uint8, *blocks.shape[:3])
            experts, n, groups, _ = blocks.shape
            if 0 in blocks.shape:
                raise ValueError(f"{module}.{stored}_blocks is empty: {list(blocks.shape)}")
            for projection, rows in projections.items():
                shape = (len(range(n)[rows]), groups * 32)
                for expert in range(experts):
                    read = functools.partial(_read, blocks, scales, expert, rows)
                    entries[f"{module}.{expert}.{projection}.weight"] = Entry(shape, None, read)


def _read(blocks: Entry, scales: Entry, expert: int, rows: slice) -> QuantizedWeight:
    codes = blocks.read_tensor()[expert, rows].flatten(1)
    return QuantizedWeight(codes, scales.read_tensor()[expert, rows], "mxfp4")
