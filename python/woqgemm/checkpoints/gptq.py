"""GPTQ and AWQ, which store a layer transposed, as qweight, qzeros and scales."""

import torch
from torch import Tensor

from woqgemm.checkpoints import words
from woqgemm.checkpoints.entries import Entry, layers_with, take
from woqgemm.checkpoints.settings import Settings
from woqgemm.errors import naming
from woqgemm.nibbles import join_nibbles
from woqgemm.weights import QuantizedWeight

# Column c of each eight is in nibble _AWQ_NIBBLES[c] of its word.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def read_gptq(entries: dict[str, Entry], settings: Settings) -> None:
    """Replaces each quantized layer's tensors with one entry; so does every scheme's reader."""
    for layer in layers_with(entries, ".qweight"):
        with naming(f"{layer}.qweight"):
            entries[f"{layer}.weight"] = _gptq_layer(entries, layer, settings)


def read_awq(entries: dict[str, Entry], settings: Settings) -> None:
    for layer in layers_with(entries, ".qweight"):
        with naming(f"{layer}.qweight"):
            entries[f"{layer}.weight"] = _awq_layer(entries, layer, settings)


def _gptq_layer(entries: dict[str, Entry], layer: str, settings: Settings) -> Entry:
    layout = settings.word("checkpoint_format", "format", default="gptq")
    if settings.flag("is_marlin_format", default=False):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"the GPTQ layout {layout!r} is not supported; gptq and gptq_v2 are")
    qweight = take(entries, f"{layer}.qweight", torch.int32, -1, -1)
    rows, n = qweight.shape
    g_idx = None
    if f"{layer}.g_idx" in entries or settings.flag("desc_act", default=False):
        g_idx = take(entries, f"{layer}.g_idx", torch.int32, -1)
    bits, size = settings.integer("bits"), settings.integer("group_size", default=-1)
    if settings.values.get("dynamic") and g_idx is not None and g_idx.shape[0]:
        # Such layers have settings of their own, which their tensors show.
        bits = rows * 32 // g_idx.shape[0]
        size = int(g_idx.read_tensor().unique(return_counts=True)[1].max())
    if bits not in (4, 8):
        raise ValueError(f"GPTQ with {bits} bits is not supported; 4 and 8 are")
    k = rows * 32 // bits
    if g_idx is not None and g_idx.shape != (k,):
        raise ValueError(f"it has {k} columns of {bits} bits, but g_idx has {g_idx.shape[0]}")
    group_size, groups = _groups(size, k)
    scales = take(entries, f"{layer}.scales", None, groups, n)
    qzeros = take(entries, f"{layer}.qzeros", torch.int32, groups, words.word_count(n, bits))

    def read() -> QuantizedWeight:
        zeros = qzeros.read_tensor()
        if layout == "gptq":
            # v1 stores zero - 1. GPTQModel subtracts from the whole word, so a zero point of 0
            # borrows from its neighbour, and only adding to the whole word gives both back.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        return words.from_unsigned(
            words.as_bytes(qweight.read_tensor().T),
            scales.read_tensor().T,
            words.unpack_words(zeros, bits)[:, :n].T,
            None if g_idx is None else g_idx.read_tensor(),
            bits=bits,
            group_size=group_size,
            in_features=k,
        )

    return Entry((n, k), None, read)


def _awq_layer(entries: dict[str, Entry], layer: str, settings: Settings) -> Entry:
    layout = settings.word("version", "format", default="gemm")
    bits = settings.integer("bits", "w_bit")
    if (layout, bits) != ("gemm", 4):
        raise ValueError(f"AWQ {layout!r} with {bits} bits is not supported; 'gemm' with 4 is")
    if settings.word("backend", default="") == "llm-awq":
        raise ValueError("the layout of the llm-awq backend is not supported; AutoAWQ's is")
    qweight = take(entries, f"{layer}.qweight", torch.int32, -1, -1)
    k, n = qweight.shape[0], qweight.shape[1] * 8
    group_size, groups = _groups(settings.integer("group_size", "q_group_size"), k)
    scales = take(entries, f"{layer}.scales", None, groups, n)
    qzeros = take(entries, f"{layer}.qzeros", torch.int32, groups, n // 8)

    def unpack(entry: Entry) -> Tensor:
        nibbles = words.unpack_words(entry.read_tensor(), 4)
        return nibbles.view(-1, n // 8, 8)[..., _AWQ_NIBBLES].flatten(1).T

    def read() -> QuantizedWeight:
        return words.from_unsigned(
            join_nibbles(unpack(qweight)).contiguous(),
            scales.read_tensor().T,
            unpack(qzeros),
            None,
            bits=4,
            group_size=group_size,
            in_features=k,
        )

    return Entry((n, k), None, read)


def _groups(size: int, k: int) -> tuple[int | None, int]:
    """Our group_size for the config's, and the number of groups."""
    if size == -1 or size >= k:
        return None, 1
    if size <= 0:
        raise ValueError(f"group_size is {size}; it must be positive, or -1 for one group a row")
    return size, -(-k // size)
