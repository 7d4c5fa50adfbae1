"""woqgemm as a contender, called as a user calls it."""

import re
from dataclasses import replace

from torch import Tensor, contiguous_format

from woqgemm.bench.contender import Call, Rotation
from woqgemm.explaining import explain
from woqgemm.linear import woq_linear
from woqgemm.measuring.layer import FLOAT_TOLERANCE, INT8_TOLERANCE, Layer
from woqgemm.measuring.limits import copy_count
from woqgemm.weights import PackedWeight, QuantizedWeight


def _copy(layer: Layer, layout: str, count: int) -> list[QuantizedWeight | PackedWeight]:
    if layout == "packed":
        source = layer.weight()
        return [source.pack() for _ in range(count)]

    def copy(tensor: Tensor) -> Tensor:
        return (
            tensor.T.clone(memory_format=contiguous_format).T if layout == "kn" else tensor.clone()
        )

    return [
        replace(
            layer,
            codes=copy(layer.codes),
            scales=copy(layer.scales),
            zeros=None if layer.zeros is None else copy(layer.zeros),
        ).weight()
        for _ in range(count)
    ]


class Ours:
    """One layout's copies of the weight, which serve every precision and every x."""

    def __init__(self, layer: Layer, layout: str, cold_bytes: int) -> None:
        copies = _copy(layer, layout, copy_count(layer.nbytes, cold_bytes))
        self._first = copies[0]
        self._rotation = Rotation(copies)

    def bind(self, x: Tensor, precision: str) -> Call:
        """The call's kernel is the engine, "<isa> <arithmetic>", and its threads are torch's."""
        plan = explain(self._first, len(x), dtype=x.dtype, precision=precision)
        engine = re.search(r"^\s*engine:\s+(\w+)\s+(\w+)", plan, re.MULTILINE)
        if engine is None:
            raise RuntimeError(f"the plan names no engine:\n{plan}")
        return self._rotation.call(
            lambda weight: woq_linear(x, weight, precision=precision),
            " ".join(engine.groups()),
            INT8_TOLERANCE if precision == "int8" else FLOAT_TOLERANCE,
        )


def variant_name(precision: str, layout: str, x_source: str) -> str:
    """Names what differs from the default, as in `woqgemm/exact/kn`."""
    parts = [p for p in (precision, layout, x_source) if p not in ("auto", "packed", "random")]
    return "/".join(["woqgemm", *parts])
