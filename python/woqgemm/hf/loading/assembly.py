"""Puts a checkpoint's weights into a model, quantizing and sharding them one at a time."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from woqgemm.core.errors import naming
from woqgemm.core.memory import SMALLER_MODEL, fitting
from woqgemm.hf.loading import conversions
from woqgemm.hf.loading.blueprint import Blueprint
from woqgemm.hf.loading.calibration import tokenize_calibration
from woqgemm.hf.loading.float_parts import HiddenParameters
from woqgemm.hf.loading.streaming import streaming_weights
from woqgemm.models import WoqLinear, experts, selection, slices, tensor_parallel, tie_embedding
from woqgemm.models.convert import is_head
from woqgemm.models.heap import release_free_memory
from woqgemm.models.replacement import record_original
from woqgemm.models.request import Request
from woqgemm.weights import PackedWeight, QuantizedWeight

Weight = QuantizedWeight | PackedWeight


class Assembly:
    """Made before transformers loads the model's floats, and run after."""

    def __init__(
        self,
        blueprint: Blueprint,
        request: Request,
        dtype: torch.dtype,
        ranks: tensor_parallel.Ranks | None = None,
    ) -> None:
        self.blueprint, self.request, self.ranks = blueprint, request, ranks
        self.model = model = blueprint.model
        self.in_fp32 = conversions.kept_in_fp32(model, dtype)
        self.rounded_again = 0
        alone = selection.left_alone(model, request.skip)
        wanted = {names[0]: names for names in selection.layers_by_weight(model, alone)}
        moes = [names[0] for names in selection.names_of_experts(model, alone)]
        keeps = request.format is None and any(e.quantized for e in blueprint.entries.values())
        self.wanted = set() if keeps else {*wanted, *moes}
        self.layers = {
            names[0]: wanted.get(names[0], names)
            for names in selection.names_by_weight(model, set())
            if names[0] in self.wanted or self._is_quantized(blueprint.key_of(names[0]))
        }
        self.experts = [
            name
            for name, *_ in selection.names_of_experts(model, set())
            if name in self.wanted
            or any(map(self._is_quantized, blueprint.expert_keys.get(name, {}).values()))
        ]
        # transformers stacks experts only where the keys are those of the architecture.
        self.float_experts = sorted(blueprint.expert_keys.keys() - set(self.experts))
        # Largest first: its float copy is then gone before the rest of the model takes memory.
        self.steps = sorted(self._steps(), key=lambda step: -step[0])
        self.hidden = HiddenParameters(
            blueprint, self._own_names(), self.experts + self.float_experts
        )

    def run(self) -> None:
        with fitting("what stays in float of the model", SMALLER_MODEL):
            self.hidden.release()
        if self.request.calibration is not None:
            tokenize_calibration(self.request, self.model)
            with streaming_weights(self.model, lambda n: self.blueprint.read(n).to(self._dtype(n))):
                self.request.calibrate(self.model)
        silent = True if self.ranks and self.ranks.rank > 0 else None  # None asks for a terminal
        total, done = sum(size for size, _ in self.steps), 0
        with logging.tqdm(
            total=total, desc="Quantizing", unit=" weights", unit_scale=True, disable=silent
        ) as bar:
            for size, step in self.steps:
                share = f"{done / 1e6:,.0f} of its {total / 1e6:,.0f} M weights"
                with fitting(f"the model, after {share},", SMALLER_MODEL):
                    step(self)
                done += size
                release_free_memory()
                bar.update(size)
        if self.rounded_again:
            warnings.warn(
                f"{self.rounded_again} quantized weights were rounded again, to "
                f"{self.request.format}; format=None keeps a checkpoint's own",
                stacklevel=2,
            )

    def usual_options(self) -> dict[str, Any]:
        return self._saved_options(next(filter(self._is_quantized, self.blueprint.entries), None))

    def _is_quantized(self, key: str | None) -> bool:
        return key is not None and self.blueprint.entries[key].quantized

    def _steps(self) -> list[tuple[int, Callable[["Assembly"], None]]]:
        """Each with its number of weights."""

        def size(*names: str) -> int:
            modules = map(self.model.get_submodule, names)
            return sum(math.prod(p.shape) for module in modules for p in module.parameters())

        steps: list[tuple[int, Callable[[Assembly], None]]] = []
        whole = dict.fromkeys(self.layers)
        if self.ranks is not None:
            for sublayer in tensor_parallel.find_sublayers(self.model):
                names = (*sublayer.column_layers, sublayer.row_layer)
                if all(self.layers.get(name) == [name] for name in names):
                    steps.append(
                        (size(*names), functools.partial(Assembly._put_sublayer, sublayer=sublayer))
                    )
                    for name in names:
                        del whole[name]
            if not steps and not self.experts:
                raise ValueError(
                    f"{type(self.model).__name__} has no quantized attention, MLP or "
                    "experts that its tensor-parallel plan splits by columns and rows"
                )
        for modules, put in (
            (whole, Assembly._put_layer),
            (self.experts, Assembly._put_experts),
            (self.float_experts, Assembly._stack_experts),
        ):
            steps += [(size(name), functools.partial(put, name=name)) for name in modules]
        return steps

    def _own_names(self) -> set[str]:
        """The parameters that transformers need not load."""
        blueprint, names = self.blueprint, set()
        for layer in self.layers:
            if blueprint.key_of(layer) is not None:
                names.update(blueprint.sharers(layer))
        for module in self.experts + self.float_experts:
            stacked = {f"{module}.gate_up_proj", f"{module}.down_proj"}
            names |= stacked if module in blueprint.expert_keys else stacked & blueprint.keys.keys()
        return names

    def _dtype(self, parameter: str) -> torch.dtype:
        in_fp32 = selection.is_listed(parameter, self.in_fp32)
        return torch.float32 if in_fp32 else self.blueprint.tensors[parameter].dtype

    def _options(self, layer: str) -> dict[str, Any]:
        options = self._saved_options(self.blueprint.key_of(layer))
        return options | {"dtype": self._dtype(f"{layer}.weight")}

    def _saved_options(self, key: str | None) -> dict[str, Any]:
        return self.request.options_over(self.blueprint.entries[key].options if key else {})

    def _quantized(self, value: Tensor | Weight, module: str, part: str = "") -> Weight:
        head = not part and is_head(self.model, self.layers[module])
        if not isinstance(value, Tensor):
            if module not in self.wanted or self.request.accepts(
                value, module + part, is_head=head
            ):
                return value
            self.rounded_again += 1
            value = value.dequantize()
        return self.request.quantize(value, module + part, is_head=head)

    def _weight(self, layer: str, rows: Tensor | slice | None = None) -> Weight:
        key = self.blueprint.key_of(layer)
        old = self.model.get_submodule(layer)
        with naming(key or layer):
            # With no entry of its own, the weight is one that transformers cut out of another.
            value = old.weight if key is None else self.blueprint.entries[key].read()
            if isinstance(value, Tensor):
                value = value.T if selection.is_conv1d(old) else value
                value = value if rows is None else value[rows]
            elif rows is not None:
                value = slices.take_rows(_plain(value), rows)
            return self._quantized(value, layer)

    def _put_layer(self, name: str, rows: Tensor | slice | None = None) -> None:
        packed, options = _packed(self._weight(name, rows)), self._options(name)
        replacements: dict[nn.Module, nn.Module] = {}
        head: WoqLinear | None = None
        for sharer in self.layers[name]:
            old = self.model.get_submodule(sharer)
            if isinstance(old, WoqLinear):
                continue  # a parent with two names has led here twice
            if old not in replacements and isinstance(old, nn.Embedding):
                table = head or WoqLinear(packed, **options)
                replacements[old] = tie_embedding(old, table)
                if head is None:  # no other module saves or casts it
                    head = replacements[old]._modules["linear"] = table
            elif old not in replacements:
                bias = old.bias if rows is None or old.bias is None else old.bias.data[rows].clone()
                replacements[old] = head = WoqLinear(packed, bias, **options)
                record_original(head, old)
            self.model.set_submodule(sharer, replacements[old])
        self._restore_sharers(name, options["dtype"])

    def _restore_sharers(self, layer: str, dtype: torch.dtype) -> None:
        """Gives the float weight to a tied module that cannot use the packed one."""
        key, weight = self.blueprint.key_of(layer), None
        for name in self.blueprint.sharers(layer):
            owner, _, leaf = name.rpartition(".")
            parameters = self.model.get_submodule(owner)._parameters
            if key is not None and leaf in parameters:
                if weight is None:
                    weight = nn.Parameter(self.blueprint.read(name).to(dtype, copy=True))
                parameters[leaf] = weight

    def _put_sublayer(self, sublayer: tensor_parallel.Sublayer) -> None:
        ranks, name = self.ranks, sublayer.row_layer
        assert ranks is not None
        bias = self.model.get_submodule(name).bias
        shard = tensor_parallel.shard_row_layer(
            sublayer, _plain(self._weight(name)), bias, ranks, **self._options(name)
        )
        if shard is None:
            for layer in (*sublayer.column_layers, name):
                self._put_layer(layer)
            return
        row_layer, features = shard
        self.model.set_submodule(name, row_layer)
        for layer in sublayer.column_layers:
            n = self.model.get_submodule(layer).out_features
            rows = (
                tensor_parallel.rows_of_heads(sublayer, n, ranks) if features is None else features
            )
            self._put_layer(layer, rows)

    def _stack_experts(self, name: str) -> None:
        module = self.model.get_submodule(name)
        for stack in experts.STACKS:
            setattr(module, stack, nn.Parameter(self.blueprint.read(f"{name}.{stack}")))

    def _put_experts(self, name: str) -> None:
        old, entries = self.model.get_submodule(name), self.blueprint.entries

        def weight_of(expert: int, projection: str) -> PackedWeight:
            stacked, part = f"{name}.{experts.stacked_name(projection)}", f".{expert}.{projection}"
            with naming(name + part):
                if name in self.blueprint.expert_keys:
                    value = entries[self.blueprint.expert_keys[name][expert, projection]].read()
                elif stacked in self.blueprint.keys:
                    tensor = entries[self.blueprint.keys[stacked]].read_tensor()
                    value = experts.unstack(old, tensor, projection)[expert]
                else:
                    tensor = self.model.get_parameter(stacked)
                    value = experts.unstack(old, tensor, projection)[expert]
                return _packed(self._quantized(value, name, part))

        ranks, count = self.ranks, len(old.down_proj)
        options = self._saved_options(self.blueprint.expert_keys.get(name, {}).get((0, "up_proj")))
        new: nn.Module
        if ranks is None or count < ranks.size:
            new = experts.replace(old, weight_of, range(count), **options)
        else:
            own = ranks.own(ranks.bounds(count))
            part = experts.replace(old, weight_of, own, **options)
            new = tensor_parallel.ParallelExperts(part, own.start, ranks)
        self.model.set_submodule(name, new)


def _packed(weight: Weight) -> PackedWeight:
    return weight if isinstance(weight, PackedWeight) else weight.pack()


def _plain(weight: Weight) -> QuantizedWeight:
    return weight.unpack() if isinstance(weight, PackedWeight) else weight
