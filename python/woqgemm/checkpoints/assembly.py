"""Puts a checkpoint's weights into a model, quantizing and sharding them one at a time."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm

from woqgemm.checkpoints.blueprint import Blueprint
from woqgemm.checkpoints.entries import Checkpoint
from woqgemm.checkpoints.float_parts import load_float_parts
from woqgemm.checkpoints.source import Source
from woqgemm.errors import naming
from woqgemm.models import (
    WoqLinear,
    experts,
    selection,
    slices,
    tensor_parallel,
    tie_embedding,
)
from woqgemm.models.embedding import looks_up
from woqgemm.models.heap import release_free_memory
from woqgemm.weights import PackedWeight, QuantizedWeight


@dataclass(frozen=True)
class Request:
    format: str | None  # None leaves every layer as it is stored
    quantizer: Callable[[Tensor], QuantizedWeight]
    skip: list[str]
    options: dict[str, Any]  # of each layer
    ranks: tensor_parallel.Ranks | None


def assemble(blueprint: Blueprint, request: Request) -> Any:
    return _Assembly(blueprint, request).run()


def finish(model: Any, source: Source, checkpoint: Checkpoint) -> None:
    """Adds what is in neither the config nor the parameters."""
    model.name_or_path = model.config.name_or_path = source.name
    if checkpoint.rope_divisors is not None:
        for name, buffer in model.named_buffers():
            if name.endswith("inv_freq"):
                buffer /= checkpoint.rope_divisors
    if source.gguf_name is None and model.can_generate():
        values = source.read_json("generation_config.json")
        if values is not None:
            try:
                model.generation_config = transformers.GenerationConfig.from_dict(values)
            except (ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"generation_config.json is not valid: {error}") from error


class _Assembly:
    model: Any

    def __init__(self, blueprint: Blueprint, request: Request) -> None:
        self.blueprint, self.request = blueprint, request
        self.options: dict[str, Any] = request.options | {"dtype": blueprint.dtype}
        self.rounded_again = 0
        wanted = {names[0]: names for names in blueprint.layers(request.skip)}
        self.wanted = {*wanted, *blueprint.experts(request.skip)} if request.format else set()
        self.layers = {
            names[0]: wanted.get(names[0], names)
            for names in blueprint.layers()
            if names[0] in self.wanted or self._is_quantized(blueprint.key_of(names[0]))
        }
        self.experts = [
            name
            for name in blueprint.experts()
            if name in self.wanted
            or any(map(self._is_quantized, blueprint.expert_keys.get(name, {}).values()))
        ]
        self.embeddings = [
            name
            for name, module in blueprint.model.named_modules()
            if type(module) is nn.Embedding
            and len(blueprint.sharers(name)) == 1
            and self._is_quantized(blueprint.key_of(name))
        ]

    def run(self) -> Any:
        steps = self._steps()
        self.model = load_float_parts(self.blueprint, *self._withheld())
        ranks = self.request.ranks
        silent = not transformers.logging.is_progress_bar_enabled() or (ranks and ranks.rank > 0)
        # Largest first: its float copy is then gone before the rest of the model takes memory.
        steps.sort(key=lambda step: -step[0])
        total = sum(size for size, _ in steps)
        with tqdm(
            total=total, desc="Loading", unit=" weights", unit_scale=True, disable=bool(silent)
        ) as bar:
            for size, step in steps:
                step()
                release_free_memory()
                bar.update(size)
        if self.rounded_again:
            warnings.warn(
                f"{self.rounded_again} quantized weights were rounded again, to "
                f"{self.request.format}; format=None keeps a checkpoint's own",
                stacklevel=4,
            )
        return self.model.eval()

    def _is_quantized(self, key: str | None) -> bool:
        return key is not None and self.blueprint.entries[key].quantized

    def _steps(self) -> list[tuple[int, Callable[[], None]]]:
        """Each with its number of weights."""

        def size(*names: str) -> int:
            modules = map(self.blueprint.model.get_submodule, names)
            return sum(math.prod(p.shape) for module in modules for p in module.parameters())

        steps: list[tuple[int, Callable[[], None]]] = []
        whole = dict.fromkeys(self.layers)
        if self.request.ranks is not None:
            for block in tensor_parallel.find_blocks(self.blueprint.model):
                names = (*block.column_layers, block.row_layer)
                if all(self.layers.get(name) == [name] for name in names):
                    steps.append((size(*names), functools.partial(self._put_block, block)))
                    for name in names:
                        del whole[name]
            if not steps and not self.experts:
                raise ValueError(
                    f"{type(self.blueprint.model).__name__} has no quantized attention, MLP or "
                    "experts that its tensor-parallel plan splits by columns and rows"
                )
        for modules, put in (
            (list(whole), self._put_layer),
            (self.experts, self._put_experts),
            (self.embeddings, self._put_embedding),
        ):
            steps += [(size(name), functools.partial(put, name)) for name in modules]
        return steps

    def _withheld(self) -> tuple[set[str], set[str]]:
        """The parameters that transformers need not load, and the entries that they come from."""
        blueprint = self.blueprint
        names, keys = set(), set()
        for layer in (*self.layers, *self.embeddings):
            if blueprint.key_of(layer) is not None:
                sharers = blueprint.sharers(layer)
                names.add(sharers[0])
                keys |= {blueprint.keys[name] for name in sharers if name in blueprint.keys}
        for module in self.experts:
            stacked = {f"{module}.gate_up_proj", f"{module}.down_proj"}
            if module in blueprint.expert_keys:
                names |= stacked
                keys |= set(blueprint.expert_keys[module].values())
            else:
                names |= stacked & blueprint.keys.keys()
                keys |= {blueprint.keys[name] for name in stacked & blueprint.keys.keys()}
        return names, keys

    def _quantized(self, value: Tensor | QuantizedWeight, module: str) -> QuantizedWeight:
        if isinstance(value, Tensor):
            return self.request.quantizer(value)
        if module in self.wanted and value.format != self.request.format:
            self.rounded_again += 1
            return self.request.quantizer(value.dequantize())
        return value

    def _weight(self, layer: str, rows: Tensor | slice | None = None) -> QuantizedWeight:
        key = self.blueprint.key_of(layer)
        old = self.model.get_submodule(layer)
        with naming(key or layer):
            # With no entry of its own, the weight is one that transformers cut out of another.
            value = old.weight if key is None else self.blueprint.entries[key].read()
            if isinstance(value, Tensor):
                value = value.T if selection.is_conv1d(old) else value
                value = value if rows is None else value[rows]
            elif rows is not None:
                value = slices.take_rows(value, rows)
            return self._quantized(value, layer)

    def _put_layer(self, layer: str, rows: Tensor | slice | None = None) -> None:
        packed = self._weight(layer, rows).pack()
        head = None
        for name in self.layers[layer]:
            old = self.model.get_submodule(name)
            if isinstance(old, nn.Embedding):
                if head is not None and looks_up(tied := tie_embedding(old, head)):
                    self.model.set_submodule(name, tied)
            elif not isinstance(old, WoqLinear):
                bias = old.bias if rows is None or old.bias is None else old.bias.data[rows].clone()
                head = WoqLinear(packed, bias, **self.options)
                self.model.set_submodule(name, head)
        self._restore_sharers(layer)

    def _restore_sharers(self, layer: str) -> None:
        """Gives the float weight to a tied module that cannot use the packed one."""
        key, weight = self.blueprint.key_of(layer), None
        for name in self.blueprint.sharers(layer):
            owner, _, leaf = name.rpartition(".")
            parameters = self.model.get_submodule(owner)._parameters
            if key is not None and leaf in parameters:
                if weight is None:
                    values = self.blueprint.entries[key].read_tensor()
                    weight = nn.Parameter(values.to(parameters[leaf].dtype, copy=True))
                parameters[leaf] = weight

    def _put_embedding(self, name: str) -> None:
        table = WoqLinear(self._weight(name), **self.options)
        embedding = tie_embedding(self.model.get_submodule(name), table)
        embedding._modules["linear"] = table  # no other module saves or casts it
        self.model.set_submodule(name, embedding)

    def _put_block(self, block: tensor_parallel.Block) -> None:
        ranks = self.request.ranks
        assert ranks is not None
        bias = self.model.get_submodule(block.row_layer).bias
        shard = tensor_parallel.shard_row_layer(
            block, self._weight(block.row_layer), bias, ranks, **self.options
        )
        if shard is None:
            for name in (*block.column_layers, block.row_layer):
                self._put_layer(name)
            return
        row_layer, features = shard
        self.model.set_submodule(block.row_layer, row_layer)
        for name in block.column_layers:
            n = self.model.get_submodule(name).out_features
            rows = tensor_parallel.rows_of_heads(block, n, ranks) if features is None else features
            self._put_layer(name, rows)

    def _put_experts(self, name: str) -> None:
        old, entries = self.model.get_submodule(name), self.blueprint.entries

        def weight_of(expert: int, projection: str) -> PackedWeight:
            stacked = f"{name}.{experts.stacked_name(projection)}"
            with naming(f"{name}.{expert}.{projection}"):
                if name in self.blueprint.expert_keys:
                    value = entries[self.blueprint.expert_keys[name][expert, projection]].read()
                elif stacked in self.blueprint.keys:
                    tensor = entries[self.blueprint.keys[stacked]].read_tensor()
                    value = experts.unstack(old, tensor, projection)[expert]
                else:
                    tensor = self.model.get_parameter(stacked)
                    value = experts.unstack(old, tensor, projection)[expert]
                return self._quantized(value, name).pack()

        ranks, count = self.request.ranks, len(old.down_proj)
        new: nn.Module
        if ranks is None or count < ranks.size:
            new = experts.replace(old, weight_of, range(count), **self.request.options)
        else:
            own = ranks.own(ranks.bounds(count))
            part = experts.replace(old, weight_of, own, **self.request.options)
            new = tensor_parallel.ParallelExperts(part, own.start, ranks)
        self.model.set_submodule(name, new)
