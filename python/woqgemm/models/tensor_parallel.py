"""Tensor parallelism: which part of each layer a rank holds, and the sums that join the parts.

A sublayer is an attention or MLP module. Its column-parallel layers (q, k, v; gate, up) each give
a rank some output features, and its one row-parallel layer (o; down) makes a partial sum of them.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from woqgemm.linear import woq_linear
from woqgemm.models import slices
from woqgemm.models.experts import WoqExperts
from woqgemm.models.linear import WoqLinear
from woqgemm.weights import QuantizedWeight

_ROW_STEP = 16  # with one group a row, K may be cut anywhere; the kernels' step wastes nothing


@dataclass(frozen=True)
class Ranks:
    """This process among those that share a model."""

    rank: int
    size: int
    group_name: str  # not the group itself, which can be neither copied nor traced

    @staticmethod
    def of(group: Any) -> "Ranks":
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"process_group has type {type(group).__name__}; it must be a ProcessGroup, such "
                "as torch.distributed.group.WORLD after init_process_group('gloo')"
            )
        return Ranks(group.rank(), group.size(), group.group_name)

    def bounds(self, total: int, step: int = 1) -> list[int]:
        """Where each rank's share of `total` starts, at a multiple of `step`, and then `total`."""
        steps = -(-total // step)
        return [min(steps * rank // self.size * step, total) for rank in range(self.size + 1)]

    def own(self, bounds: list[int]) -> range:
        return range(bounds[self.rank], bounds[self.rank + 1])

    def sum(self, part: Tensor) -> Tensor:
        # The functional collectives are the ones that torch.compile traces.
        pending = torch.ops._c10d_functional.all_reduce(part.detach(), "sum", self.group_name)
        total: Tensor = torch.ops._c10d_functional.wait_tensor(pending)
        if part.requires_grad and not torch.compiler.is_compiling():
            total = _WithoutGradient.apply(total, part)  # type: ignore[no-untyped-call]
        return total


class _WithoutGradient(torch.autograd.Function):
    """A backward pass would otherwise go round each sublayer, and give wrong gradients."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, part: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("a model that ranks share has no gradient; it is for inference")


@dataclass(frozen=True)
class Sublayer:
    column_layers: list[str]
    row_layer: str
    heads: int | None  # attention is cut between key-value heads; an MLP, anywhere


def find_sublayers(model: Any) -> list[Sublayer]:
    """The sublayers that the model's own plan splits in the plain way. The rest is replicated."""
    plan = model.tp_plan or {}
    sublayers = []
    for name, module in model.named_modules():
        styles = {
            f"{name}.{child}": style
            for child in (*module._modules, *module._parameters)
            for pattern, style in plan.items()
            if fnmatchcase(f"{name}.{child}", pattern) and not style.startswith("replicated")
        }
        columns = [layer for layer, style in styles.items() if style == "colwise"]
        rows = [layer for layer, style in styles.items() if style == "rowwise"]
        if not columns or len(rows) != 1 or len(styles) != len(columns) + 1 or module._parameters:
            continue
        layers = [model.get_submodule(layer) for layer in (*columns, *rows)]
        if not all(isinstance(layer, nn.Linear) for layer in layers):
            continue
        if hasattr(module, "head_dim"):
            heads = min(layer.out_features for layer in layers[:-1]) // module.head_dim
            if all(layer.out_features % heads == 0 for layer in layers[:-1]):
                sublayers.append(Sublayer(columns, rows[0], heads))
        elif all(layer.out_features == layers[-1].in_features for layer in layers[:-1]):
            sublayers.append(Sublayer(columns, rows[0], None))
    return sublayers


class RowParallelLinear(nn.Module):
    """A rank's groups of a layer's K. The partial results are summed in fp32 and rounded once.

    `place` is for an input that is split elsewhere than the groups are: it gives the features
    before and after the rank's own, and `columns` those that the rank's groups need of the whole.
    """

    columns: Tensor | None

    def __init__(
        self,
        linear: WoqLinear,
        ranks: Ranks,
        place: tuple[int, int] | None = None,
        columns: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.linear, self.ranks, self.place = linear, ranks, place
        self.register_buffer("columns", columns, persistent=False)

    @property
    def weight(self) -> Any:
        return self.linear.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.place is not None:
            # A sum with zeros is an exact gather, and takes shares of unequal sizes.
            x = self.ranks.sum(nn.functional.pad(x, self.place))[..., self.columns]
        precision = self.linear.precision
        if precision == "auto" and x.dtype == torch.bfloat16:
            precision = "int16"  # with an fp32 result "auto" is exact, and the sum ends in bf16
        part = woq_linear(
            x,
            self.linear.packed_weight,
            self.linear.bias,
            precision=precision,
            out_dtype=torch.float32,
            batch_invariant=self.linear.batch_invariant,
        )
        return self.ranks.sum(part).to(x.dtype)


def shard_row_layer(
    sublayer: Sublayer, weight: QuantizedWeight, bias: Tensor | None, ranks: Ranks, **options: Any
) -> tuple[RowParallelLinear, Tensor | None] | None:
    """This rank's part of the row-parallel layer, and for an MLP the features that it reads.

    An MLP's column-parallel layers compute just those, so act-order costs it nothing. None means
    that the sublayer has too few groups or heads for every rank to get one.
    """
    k = weight.in_features
    bounds = ranks.bounds(k, slices.columns_per_scale(weight) or _ROW_STEP)
    if len(set(bounds)) <= ranks.size or (sublayer.heads or k) < ranks.size:
        return None
    place = None
    if sublayer.heads is not None:
        by_heads = ranks.bounds(k, k // sublayer.heads)
        if weight.group_size is None:
            bounds = by_heads
        elif bounds != by_heads or weight.g_idx is not None:
            place = (by_heads[ranks.rank], k - by_heads[ranks.rank + 1])
    own = ranks.own(bounds)
    columns = slices.columns_of(weight, own.start, own.stop)
    part = slices.take_groups(weight, own.start, own.stop)
    linear = WoqLinear(part, bias if ranks.rank == 0 else None, **options)
    layer = RowParallelLinear(linear, ranks, place, columns if place else None)
    return layer, columns if sublayer.heads is None else None


def rows_of_heads(sublayer: Sublayer, out_features: int, ranks: Ranks) -> slice:
    """This rank's rows of a column-parallel layer of attention."""
    own = ranks.own(ranks.bounds(out_features, out_features // (sublayer.heads or 1)))
    return slice(own.start, own.stop)


class ParallelExperts(nn.Module):
    """A rank's share of a layer's experts, from expert `first` on."""

    def __init__(self, experts: WoqExperts, first: int, ranks: Ranks) -> None:
        super().__init__()
        self.experts, self.first, self.ranks = experts, first, ranks

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        index, count = top_k_index - self.first, self.experts.num_experts
        index = torch.where((index >= 0) & (index < count), index, count)
        part = self.experts(hidden_states, index, top_k_weights, out_dtype=torch.float32)
        return self.ranks.sum(part).to(hidden_states.dtype)
