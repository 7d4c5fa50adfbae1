"""Rewrites a checkpoint as compressed-tensors, for other runtimes, a tensor at a time."""

import math
import shutil
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.utils import logging

from woqgemm.checkpoints import compressed, config, shards
from woqgemm.checkpoints.compressed import Scheme
from woqgemm.checkpoints.entries import Checkpoint, Entry
from woqgemm.core.errors import naming
from woqgemm.core.json_files import write_json
from woqgemm.core.memory import SMALLER_MODEL, fitting
from woqgemm.hf.loading import conversions
from woqgemm.hf.loading.blueprint import Blueprint
from woqgemm.models import experts, selection
from woqgemm.models.request import Request
from woqgemm.weights import PackedWeight, QuantizedWeight, as_integers, quantize

FORMATS = ("int8", "int4", "mxfp4")
SHARD_BYTES = 1 << 30  # a shard is in memory until it is written


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    keys: set[str]  # of the entries to write quantized
    stacked: list[str]  # the modules whose experts are written as float stacks
    ignore: list[str]  # the layers that stay in float
    scheme: Scheme


def describe(scheme: Scheme) -> str:
    size = scheme.group_size
    return f"{scheme.format} with {f'groups of {size}' if size else 'a scale a row'}"


def _note(change: str) -> None:
    warnings.warn(change, stacklevel=3)


def _refusal(cause: str) -> ValueError:
    return ValueError(f"this cannot be exported as compressed-tensors: {cause}")


def plan(checkpoint: Checkpoint, request: Request) -> Plan:
    """Refuses what transformers could not read back, and warns of what it has to change."""
    if request.format not in (None, *FORMATS):
        raise _refusal(f"the format is {request.format}; it must be {', '.join(FORMATS)}")
    settings = config.parse_config(checkpoint.config)
    dtype = config.own_dtype(settings, checkpoint.entries)
    model = config.empty_model(config.own_class(settings), settings, dtype)
    blueprint = Blueprint(model, checkpoint.entries, conversions.rules_of(model))
    if blueprint.untied and not model.all_tied_weights_keys:
        for section in (model.config, model.config.get_text_config()):
            section.tie_word_embeddings = False
    if conversions.may_be_tied(model, blueprint.untied):
        raise _refusal(f"{blueprint.untied[0]} has values of its own, and would be tied")
    alone = selection.left_alone(model, request.skip)
    keeps = request.format is None and any(e.quantized for e in blueprint.entries.values())
    keys, stacked = _choose(blueprint, alone, keeps=keeps)
    if not keys:
        raise ValueError(f"{type(model).__name__} has no layer left to quantize")
    scheme = _choose_scheme([blueprint.entries[key] for key in keys], request)
    _require_readable(blueprint, stacked, scheme)
    ignore = _left_in_float(blueprint, keys)
    if scheme.format == "mxfp4" and dtype != torch.bfloat16:
        _note("the dtype becomes bfloat16, the only one that compressed-tensors decodes mxfp4 to")
        model.config.dtype = torch.bfloat16
    return Plan(blueprint, keys, stacked, ignore, scheme)


def write(plan: Plan, folder: Path) -> None:
    values = plan.blueprint.model.config.to_diff_dict()
    values["quantization_config"] = compressed.describe(plan.scheme, plan.ignore)
    write_json(folder / "config.json", values)
    with fitting("a shard of the export", SMALLER_MODEL):
        _write_shards(folder, _tensors(plan))


def _choose(blueprint: Blueprint, alone: set[str], *, keeps: bool) -> tuple[set[str], list[str]]:
    """transformers reads quantized nn.Linear layers, and experts that it expects one by one."""
    model, keys, stacked = blueprint.model, set(), []

    def is_wanted(name: str, key: str | None) -> bool:
        is_quantized = key is not None and blueprint.entries[key].quantized
        return name not in alone and (is_quantized or not keeps)

    for name, *others in selection.names_by_weight(model, set()):
        layer, key = model.get_submodule(name), blueprint.key_of(name)
        if not is_wanted(name, key) or not alone.isdisjoint(others) or key is None:
            if key is not None and blueprint.entries[key].quantized:
                _note(f"{name} is written in float")
        elif isinstance(layer, nn.Embedding):
            if blueprint.entries[key].quantized:
                _note(f"{name} is written in float, as it is an embedding")
        elif type(layer).forward is not nn.Linear.forward:
            raise _refusal(f"{name} is a {type(layer).__name__}, and not an nn.Linear")
        elif len(blueprint.sharers(name)) > 1:
            _note(f"{name} stays in float, as its weight is tied")
        else:
            keys.add(key)
    in_float = 0
    for name, *_ in selection.names_of_experts(model, set()):
        own = list(blueprint.expert_keys.get(name, {}).values())
        if not own or not blueprint.renamer.merges(own[0]):
            stacked += [name] if own else []
            in_float += name not in alone
        elif all(is_wanted(name, key) for key in own):
            keys.update(own)
        else:
            raise _refusal(f"{name} would stay in float, and it reads all experts as quantized")
    if in_float:
        _note(f"{in_float} modules of experts stay in float, as each is one stacked tensor")
    return keys, stacked


def _choose_scheme(entries: list[Entry], request: Request) -> Scheme:
    """A quantized checkpoint's own, unless another is asked for or there is no one such."""
    depths = {entry.shape[1] for entry in entries}
    own = [_scheme_of(_plain(entry.read())) for entry in entries if entry.quantized]
    asked = (request.format, request.group_size, request.symmetric)
    only = own[0] if len(set(own)) == 1 else None
    if only and asked in ((None, "auto", True), (only.format, "auto", True)):
        return only
    format, size = request.format or "int8", request.group_size
    if format == "mxfp4":
        size = 32
    elif size == "auto":
        size = None if format == "int8" else max(16, math.gcd(128, *depths))
        if size not in (None, 128):
            _note(f"groups have {size} weights and not 128, so that they divide each row")
    if short := [k for k in depths if k % (size or 1)]:
        raise _refusal(f"groups of {size} do not divide a row of {min(short)}")
    scheme = Scheme(format, size, request.symmetric)
    if count := len(own) - own.count(scheme):
        _note(f"{count} quantized weights are rounded again, to {describe(scheme)}")
    return scheme


def _plain(value: Tensor | QuantizedWeight | PackedWeight) -> Tensor | QuantizedWeight:
    plain = value.unpack() if isinstance(value, PackedWeight) else value
    return plain if isinstance(plain, Tensor) else as_integers(plain)


def _scheme_of(weight: Tensor | QuantizedWeight) -> Scheme | None:
    """The one that holds it exactly, if any."""
    if isinstance(weight, Tensor) or weight.format not in FORMATS:
        return None
    (n, k), zeros = weight.shape, weight.zeros
    grid = (n, k // (weight.group_size or k))
    fits = k % (weight.group_size or 1) == 0 and weight.scales.shape == grid
    if zeros is not None:
        fits &= zeros.shape == grid and zeros.dtype == weight.codes.dtype
        fits &= weight.format == "int8" or int(zeros.max()) < 16
    if not fits or weight.offsets is not None or weight.g_idx is not None:
        return None
    return Scheme(weight.format, weight.group_size, zeros is None)


def _require_readable(blueprint: Blueprint, stacked: list[str], scheme: Scheme) -> None:
    if not scheme.symmetric and blueprint.expert_keys.keys() - set(stacked):
        raise _refusal("transformers reads no experts with zero points")
    stored = {id(blueprint.tensors[name]) for name in blueprint.keys}
    for name, parameter in blueprint.model.named_parameters():
        if id(parameter) not in stored and name.rpartition(".")[0] not in blueprint.expert_keys:
            raise _refusal(f"transformers would have to rearrange {name} while it loads it")


def _left_in_float(blueprint: Blueprint, keys: set[str]) -> list[str]:
    """Under the model's names and the file's, since readers differ in which they match."""
    model = blueprint.model
    weights = {
        f"{name}.weight": module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and blueprint.keys.get(f"{name}.weight") not in keys
    }
    names = {*weights, *(blueprint.keys[name] for name in weights if name in blueprint.keys)}
    tied = {name: weight for name, weight in weights.items() if name not in blueprint.keys}
    names.update(conversions.as_published(model, tied))
    # Another class may have layers for more of the tensors, and names without the base prefix.
    names.update(key for key in blueprint.unused if len(blueprint.entries[key].shape) == 2)
    names |= {name.removeprefix(f"{model.base_model_prefix}.") for name in names}
    return sorted({name.removesuffix(".weight") for name in names})


def _tensors(plan: Plan) -> Iterator[dict[str, Tensor]]:
    blueprint, scheme, dtype = plan.blueprint, plan.scheme, plan.blueprint.model.dtype
    in_stacks = {key for name in plan.stacked for key in blueprint.expert_keys[name].values()}
    for key, entry in logging.tqdm(blueprint.entries.items(), "Quantizing", unit=" tensors"):
        if key in plan.keys:
            with naming(key):
                weight = _plain(entry.read())
                if isinstance(weight, Tensor) or _scheme_of(weight) != scheme:
                    weight = quantize(
                        weight if isinstance(weight, Tensor) else weight.dequantize(),
                        scheme.format,
                        group_size=scheme.group_size,
                        symmetric=scheme.symmetric,
                    )
            yield {name: t.contiguous() for name, t in compressed.encode(key, weight).items()}
        elif key not in in_stacks and key not in blueprint.zero_biases:
            values = entry.read_tensor()
            yield {key: (values.to(dtype) if entry.quantized else values).contiguous()}
    for name in [f"{moe}.{stack}" for moe in plan.stacked for stack in experts.STACKS]:
        stack = conversions.as_published(blueprint.model, {name: blueprint.read(name)})
        yield {key: values.contiguous() for key, values in stack.items()}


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
