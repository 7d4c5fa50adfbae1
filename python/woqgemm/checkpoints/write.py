"""Rewrites a float checkpoint as compressed-tensors, a tensor at a time."""

import math
import shutil
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn
from transformers.utils import logging

from woqgemm.checkpoints import compressed, config, conversions, shards
from woqgemm.checkpoints.blueprint import Blueprint
from woqgemm.checkpoints.entries import Checkpoint
from woqgemm.checkpoints.tokenizer import write_json
from woqgemm.core.errors import naming
from woqgemm.models import selection
from woqgemm.models.request import Request
from woqgemm.weights import GroupSize, quantize

FORMATS = ("int8", "int4", "mxfp4")
SHARD_BYTES = 1 << 30  # a shard is in memory until it is written


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    keys: set[str]  # of the entries to quantize
    ignore: list[str]  # the layers that stay in float
    scheme: compressed.Scheme


def plan(checkpoint: Checkpoint, request: Request) -> Plan | None:
    """None where transformers could not read the result."""
    format = request.format or "int8"
    if format not in FORMATS:
        return None
    settings = config.parse_config(checkpoint.config)
    dtype = config.own_dtype(settings, checkpoint.entries)
    model = config.empty_model(config.own_class(settings), settings, dtype)
    blueprint = Blueprint(model, checkpoint.entries, conversions.rules_of(model))
    if blueprint.untied and not model.all_tied_weights_keys:
        for section in (model.config, model.config.get_text_config()):
            section.tie_word_embeddings = False
    if conversions.may_be_tied(model, blueprint.untied):
        return None
    alone = selection.left_alone(model, request.skip)
    keys, ignore = _choose(blueprint, alone)
    depths = {blueprint.entries[key].shape[1] for key in keys}
    size = _group_size(format, request.group_size, depths)
    # It has no short last group.
    if not keys or any(k % (size or 1) for k in depths):
        return None
    if not _is_readable(blueprint, alone, keys, request.symmetric):
        return None
    if any(n not in blueprint.expert_keys for n, *_ in selection.names_of_experts(model, alone)):
        warnings.warn("experts stacked in one tensor stay in float in the file", stacklevel=2)
    return Plan(blueprint, keys, ignore, compressed.Scheme(format, size, request.symmetric))


def write(plan: Plan, folder: Path) -> None:
    values = plan.blueprint.model.config.to_diff_dict()
    values["quantization_config"] = compressed.describe(plan.scheme, plan.ignore)
    if plan.scheme.format == "mxfp4":
        values["dtype"] = "bfloat16"  # compressed-tensors decodes MXFP4 to nothing else
    write_json(folder / "config.json", values)
    _write_shards(folder, _tensors(plan))


def _choose(blueprint: Blueprint, alone: set[str]) -> tuple[set[str], list[str]]:
    """transformers reads quantized nn.Linear layers and experts stored one by one.

    It does not read stacked experts or a tied weight.
    """
    model = blueprint.model
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    wanted = {names[0] for names in selection.layers_by_weight(model, alone)}
    chosen = {
        name: blueprint.keys[f"{name}.weight"]
        for name in wanted.intersection(linear)
        if len(blueprint.sharers(name)) == 1 and f"{name}.weight" in blueprint.keys
    }
    keys = set(chosen.values())
    for name, *_ in selection.names_of_experts(model, alone):
        keys.update(blueprint.expert_keys.get(name, {}).values())
    # Another class may have layers for more of the tensors, and names without the base prefix.
    unused = blueprint.entries.keys() - blueprint.keys.values() - keys
    ignore = {name for name in linear if name not in chosen} | {
        key.removesuffix(".weight") for key in unused if len(blueprint.entries[key].shape) == 2
    }
    prefix = f"{model.base_model_prefix}."
    return keys, sorted(ignore | {name.removeprefix(prefix) for name in ignore})


def _is_readable(blueprint: Blueprint, alone: set[str], keys: set[str], symmetric: bool) -> bool:
    """transformers reads no Conv1D or FalconLinear, nor experts that are skipped or have zero
    points, and cannot rearrange other tensors of such a checkpoint while it loads them."""
    model = blueprint.model
    layers = [model.get_submodule(names[0]) for names in selection.layers_by_weight(model, alone)]
    stored = {id(blueprint.tensors[name]) for name in blueprint.keys}
    return (
        all(type(layer).forward is nn.Linear.forward for layer in layers)
        and all(symmetric and keys >= set(own.values()) for own in blueprint.expert_keys.values())
        and all(
            id(parameter) in stored or name.rpartition(".")[0] in blueprint.expert_keys
            for name, parameter in model.named_parameters()
        )
    )


def _group_size(format: str, asked: GroupSize, depths: set[int]) -> int | None:
    if format == "mxfp4":
        return 32
    if asked != "auto":
        return asked
    return None if format == "int8" else max(16, math.gcd(128, *depths))


def _tensors(plan: Plan) -> Iterator[dict[str, Tensor]]:
    scheme = plan.scheme
    for key, entry in logging.tqdm(plan.blueprint.entries.items(), "Quantizing", unit=" tensors"):
        if key not in plan.keys:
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
