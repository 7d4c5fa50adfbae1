"""GPTQ, AWQ and auto-round, which store a layer transposed, as qweight, qzeros and scales."""

from collections.abc import Callable

import torch
from torch import Tensor

from woqgemm.checkpoints import words
from woqgemm.checkpoints.entries import Entry, layers_with, take, warn_of_activations
from woqgemm.checkpoints.settings import Settings
from woqgemm.core.errors import naming
from woqgemm.core.nibbles import join_nibbles
from woqgemm.weights import QuantizedWeight

# Column c of each eight is in nibble _AWQ_NIBBLES[c] of its word.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_AUTO_ROUND_LAYOUTS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round:gptq:exllamav2", "auto_gptq:exllamav2", "gptq:exllamav2"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
}
# A rotation puts a Hadamard product before some layers, and an adapter a low-rank one beside them.
_HARMLESS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        ("rotation", "rotation_config", "spinquant_config", "adapter"), ("", {}, False)
    ),
    "hadamard_config": ({},),
    "pack_dtype": ("int32", "torch.int32"),
    "data_type": ("int", "int_sym", "int_asym", "rtn_int", "rtn_int_sym", "float", "fp"),
}
_LAYER_KEYS = ("bits", "group_size", "desc_act", "format", "checkpoint_format")


def read_gptq(entries: dict[str, Entry], settings: Settings) -> None:
    """Replaces each quantized layer's tensors with one entry; so does every scheme's reader."""
    _read_layers(entries, settings, _gptq_layer, "dynamic")


def read_awq(entries: dict[str, Entry], settings: Settings) -> None:
    _read_layers(entries, settings, _awq_layer, "dynamic")


def read_auto_round(entries: dict[str, Entry], settings: Settings) -> None:
    # Its first releases named the kernel, as `backend`, and later ones keep that key for a wish.
    packing = settings.word("packing_format", "backend", default="auto")
    if packing not in _AUTO_ROUND_LAYOUTS:
        first = next((name for name in entries if name.endswith(".qweight")), "config.json")
        raise ValueError(
            f"{first}: packing_format in {settings.where} is {packing!r}, which is not supported"
        )
    layout = _AUTO_ROUND_LAYOUTS[packing]
    names = {"checkpoint_format": layout, "format": layout, "version": layout}
    settings = Settings(settings.where, settings.values | names)
    _read_layers(entries, settings, _awq_layer if layout == "gemm" else _gptq_layer, "extra_config")


def _read_layers(
    entries: dict[str, Entry],
    settings: Settings,
    read_layer: Callable[[dict[str, Entry], str, list[Settings]], Entry],
    exceptions_key: str,
) -> None:
    """`exceptions_key` holds settings for some layers, by a layer's name or a regex.

    A regex from a file is never run: a layer's tensors show which of those settings are its own.
    """
    layers = layers_with(entries, ".qweight")
    named: dict[str, Settings] = {}
    with naming(f"{layers[0]}.qweight" if layers else "config.json"):
        if settings.values.get(exceptions_key):
            exceptions = settings.section(exceptions_key)
            for key in filter(exceptions.values.get, exceptions.values):
                own = exceptions.section(key)
                changes = {k: v for k, v in own.values.items() if v is not None}
                named[key] = Settings(own.where, settings.values | changes)
        for each in (settings, *named.values()):
            each.refuse_other_than(_HARMLESS)
        if any(map(_quantizes_activations, (settings, *named.values()))):
            warn_of_activations()
    lowered = {layer.lower() for layer in layers}
    # Those of 16 bits are for layers that stay in float.
    others = [s for key, s in named.items() if key not in lowered and s.values.get("bits") != 16]
    distinct = {repr([s.values.get(key) for key in _LAYER_KEYS]): s for s in (settings, *others)}
    for layer in layers:
        choices = [named[layer.lower()]] if layer.lower() in named else list(distinct.values())
        with naming(f"{layer}.qweight"):
            entries[f"{layer}.weight"] = read_layer(entries, layer, choices)


def _quantizes_activations(settings: Settings) -> bool:
    return settings.has("activation") or settings.integer("act_bits", default=16) < 16


def _gptq_layout(choices: list[Settings]) -> str:
    keys = ("checkpoint_format", "format")
    layouts = {s.word(key) for s in choices for key in keys if s.has(key)} or {"gptq"}
    if choices[0].flag("is_marlin_format", default=False):
        layouts = {"marlin"}
    for layout in layouts - {"gptq", "gptq_v2"}:
        raise ValueError(f"the GPTQ layout {layout!r} is not supported; gptq and gptq_v2 are")
    if len(layouts) > 1:
        raise ValueError("format and checkpoint_format name both gptq and gptq_v2")
    return layouts.pop()


def _gptq_layer(entries: dict[str, Entry], layer: str, choices: list[Settings]) -> Entry:
    layout = _gptq_layout(choices)
    qweight = take(entries, f"{layer}.qweight", torch.int32, -1, -1)
    rows, n = qweight.shape
    g_idx = None
    if f"{layer}.g_idx" in entries or all(s.flag("desc_act", default=False) for s in choices):
        g_idx = take(entries, f"{layer}.g_idx", torch.int32, -1)
    stated = [s.integer("bits") for s in choices]
    stored = entries.get(f"{layer}.qzeros")
    fitting = (b for b in stated if stored and stored.shape[1:] == (words.word_count(n, b),))
    bits = next(fitting, stated[0])
    if bits not in words.BITS:
        raise ValueError(f"GPTQ with {bits} bits is not supported; 2, 3, 4 and 8 are")
    k = rows * 32 // bits
    if g_idx is not None and g_idx.shape != (k,):
        raise ValueError(f"it has {k} columns of {bits} bits, but g_idx has {g_idx.shape[0]}")
    sizes = [s.integer("group_size", default=-1) for s in choices if s.integer("bits") == bits]
    if g_idx is not None and len(sizes) > 1 and k:
        sizes = [int(g_idx.read_tensor().unique(return_counts=True)[1].max())]
    group_size, groups = _fitting_groups(sizes, k, entries.get(f"{layer}.scales"))
    scales = take(entries, f"{layer}.scales", None, groups, n)
    qzeros = take(entries, f"{layer}.qzeros", torch.int32, groups, words.word_count(n, bits))

    def read_zeros() -> Tensor:
        stored = qzeros.read_tensor()
        if layout == "gptq_v2":
            return words.unpack_words(stored, bits)
        # v1 stores zero - 1. GPTQModel subtracts from the whole word, so a zero point of 0 borrows
        # from its neighbour, and only adding to the whole word gives both back. Codes of 3 bits
        # cross words, and are lowered one by one.
        if bits == 3:
            return (words.unpack_words(stored, bits) + 1) & 7
        return words.unpack_words(stored + 0xFFFFFFFF // ((1 << bits) - 1), bits)

    def read() -> QuantizedWeight:
        return words.from_unsigned(
            words.as_bytes(qweight.read_tensor().T),
            scales.read_tensor().T,
            read_zeros()[:, :n].T,
            None if g_idx is None else g_idx.read_tensor(),
            bits=bits,
            group_size=group_size,
            in_features=k,
        )

    return Entry((n, k), None, read)


def _awq_layer(entries: dict[str, Entry], layer: str, choices: list[Settings]) -> Entry:
    choices = [s for s in choices if s.integer("bits", "w_bit") == 4] or choices
    settings = choices[0]
    layout = settings.word("version", "format", default="gemm")
    bits = settings.integer("bits", "w_bit")
    if (layout, bits) != ("gemm", 4):
        raise ValueError(f"AWQ {layout!r} with {bits} bits is not supported; 'gemm' with 4 is")
    if settings.word("backend", default="") == "llm-awq":
        raise ValueError("the layout of the llm-awq backend is not supported; AutoAWQ's is")
    qweight = take(entries, f"{layer}.qweight", torch.int32, -1, -1)
    k, n = qweight.shape[0], qweight.shape[1] * 8
    sizes = [s.integer("group_size", "q_group_size") for s in choices]
    group_size, groups = _fitting_groups(sizes, k, entries.get(f"{layer}.scales"))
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


def _fitting_groups(sizes: list[int], k: int, scales: Entry | None) -> tuple[int | None, int]:
    found = [_groups(size, k) for size in sizes]
    fitting = {pair for pair in found if scales is not None and scales.shape[:1] == pair[1:]}
    if len(fitting) > 1:
        raise ValueError(f"its scales fit more than one of the group sizes {sorted(set(sizes))}")
    return fitting.pop() if fitting else found[0]


def _groups(size: int, k: int) -> tuple[int | None, int]:
    """Our group_size for the config's, and the number of groups."""
    if size == -1 or size >= k:
        return None, 1
    if size <= 0:
        raise ValueError(f"group_size is {size}; it must be positive, or -1 for one group a row")
    return size, -(-k // size)
