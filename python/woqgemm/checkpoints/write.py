"""Rewrites a float checkpoint as compressed-tensors, a tensor at a time."""

import math
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm

from woqgemm.checkpoints import compressed, reader, shards
from woqgemm.checkpoints.blueprint import Blueprint
from woqgemm.checkpoints.source import Source
from woqgemm.checkpoints.tokenizer import copy_side_files, write_json
from woqgemm.errors import naming
from woqgemm.weights import GroupSize, quantize

FORMATS = ("int8", "int4", "mxfp4")
SHARD_BYTES = 1 << 30  # a shard is in memory until it is written


def write_quantized(
    source: Source,
    out: Path,
    format: str,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    skip: Iterable[str] = (),
) -> compressed.Scheme:
    """`out` appears whole or not at all, and nothing that exists is replaced."""
    if format not in FORMATS:
        raise ValueError(f"compressed-tensors has no {format}; it has {', '.join(FORMATS)}")
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already; give a new or empty folder")
    checkpoint = reader.open_checkpoint(source)
    if checkpoint.quantized or source.gguf_name is not None:
        raise ValueError(
            f"{source.name} is GGUF or quantized already, and loads as it is; to quantize anew, "
            "give the float safetensors checkpoint"
        )
    blueprint = Blueprint(checkpoint, None, None)
    keys, ignore = _choose(blueprint, list(skip))
    _check_readable(blueprint, keys, symmetric)
    depths = {key: blueprint.entries[key].shape[1] for key in keys}
    scheme = compressed.Scheme(format, _group_size(format, group_size, depths), symmetric)
    config = blueprint.config.to_diff_dict()
    config["quantization_config"] = compressed.describe(scheme, ignore)
    if format == "mxfp4":
        config["dtype"] = "bfloat16"  # compressed-tensors decodes MXFP4 to nothing else

    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f".{out.name[:100]}.{secrets.token_hex(4)}.partial")
    partial.mkdir()
    try:
        copy_side_files(source, partial)
        write_json(partial / "config.json", config)
        _write_shards(partial, _tensors(blueprint, keys, scheme))
        for path in (*partial.iterdir(), partial):
            _flush(path)
        partial.rename(out)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    return scheme


def _choose(blueprint: Blueprint, skip: list[str]) -> tuple[set[str], list[str]]:
    """The entries to quantize, and the layers that stay in float.

    transformers reads quantized nn.Linear layers and experts stored one by one. It does not read
    Conv1D, stacked experts or a tied weight.
    """
    linear = [n for n, module in blueprint.model.named_modules() if isinstance(module, nn.Linear)]
    chosen = {
        name: blueprint.keys[f"{name}.weight"]
        for name in {names[0] for names in blueprint.layers(skip)}.intersection(linear)
        if len(blueprint.sharers(name)) == 1 and f"{name}.weight" in blueprint.keys
    }
    keys = set(chosen.values())
    for name in blueprint.experts(skip):
        if name not in blueprint.expert_keys:
            warnings.warn("experts stacked in one tensor stay in float in the file", stacklevel=3)
        keys.update(blueprint.expert_keys.get(name, {}).values())
    if not keys:
        raise ValueError(
            f"{type(blueprint.model).__name__} has no nn.Linear left to quantize; from_pretrained "
            "quantizes its other layers while it loads"
        )
    # Another class may have layers for more of the tensors, and names without the base prefix.
    unused = blueprint.entries.keys() - blueprint.keys.values() - keys
    ignore = {name for name in linear if name not in chosen} | {
        key.removesuffix(".weight") for key in unused if len(blueprint.entries[key].shape) == 2
    }
    prefix = f"{blueprint.model.base_model_prefix}."
    return keys, sorted(ignore | {name.removeprefix(prefix) for name in ignore})


def _check_readable(blueprint: Blueprint, keys: set[str], symmetric: bool) -> None:
    """Refuses what transformers could not open, before any of it is written."""
    for module, own in blueprint.expert_keys.items():
        if not symmetric or not keys.issuperset(own.values()):
            raise ValueError(
                f"{module}: transformers cannot read back experts that are skipped or have zero "
                "points; from_pretrained can do both while it loads"
            )
    stored = {id(blueprint.tensors[name]) for name in blueprint.keys}
    for name, parameter in blueprint.model.named_parameters():
        if id(parameter) not in stored and name.rpartition(".")[0] not in blueprint.expert_keys:
            raise ValueError(
                f"{name} is missing from the checkpoint, or is one that transformers rearranges "
                "while loading, which it cannot do in a compressed-tensors checkpoint"
            )


def _group_size(format: str, asked: GroupSize, depths: dict[str, int]) -> int | None:
    """compressed-tensors has no short last group, so the size must divide every K."""
    size = asked
    if size == "auto":
        if format == "int8":
            return None
        size = 32 if format == "mxfp4" else max(16, math.gcd(128, *depths.values()))
    for key, k in sorted(depths.items()):
        if size and k % size:
            raise ValueError(
                f"{key} has {k} columns, which compressed-tensors cannot cut into groups of "
                f"{size}; give another group size, or skip the layer"
            )
    return 32 if format == "mxfp4" and not size else size


def _tensors(
    blueprint: Blueprint, keys: set[str], scheme: compressed.Scheme
) -> Iterator[dict[str, Tensor]]:
    silent = not transformers.logging.is_progress_bar_enabled()
    for key, entry in tqdm(
        blueprint.entries.items(), "Quantizing", unit=" tensors", disable=silent
    ):
        if key not in keys:
            yield {key: entry.read_tensor()}
            continue
        with naming(key):
            weight = quantize(
                entry.read_tensor(),
                scheme.format,
                group_size=scheme.group_size,
                symmetric=scheme.symmetric,
            )
        yield compressed.encode(key, weight)


def _write_shards(folder: Path, layers: Iterable[dict[str, Tensor]]) -> None:
    written: list[list[str]] = []
    held: dict[str, Tensor] = {}
    held_bytes = total_bytes = 0

    def save() -> None:
        path = folder / str(len(written))
        try:
            safetensors.torch.save_file(held, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write in {folder.parent}: {error}") from error
        shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask
        written.append(list(held))
        held.clear()

    for tensors in layers:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if held and held_bytes + size > SHARD_BYTES:
            save()
            held_bytes = 0
        held |= tensors
        held_bytes, total_bytes = held_bytes + size, total_bytes + size
    save()
    if len(written) == 1:
        (folder / "0").rename(folder / shards.SINGLE_FILE)
        return
    homes: dict[str, str] = {}
    for i, names in enumerate(written):
        file = f"model-{i + 1:05}-of-{len(written):05}.safetensors"
        (folder / str(i)).rename(folder / file)
        homes |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": homes}
    write_json(folder / shards.INDEX_FILE, index)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
