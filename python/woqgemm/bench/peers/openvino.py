"""OpenVINO's FullyConnected on compressed weights, with x as floats and rounded to 8 bits."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from woqgemm.bench.contender import Call, fit
from woqgemm.bench.peers import Makers
from woqgemm.bench.peers.graph import Nodes
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import FLOAT_TOLERANCE, INT8_TOLERANCE, Layer, ceil_div
from woqgemm.measuring.timing import Unavailable

# Importing OpenVINO's model converter reports to a server. The runtime loads without it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
from openvino import opset13 as op  # noqa: E402

_CODE_TYPES = {"int8": "i8", "int4": "i4", "mxfp4": "f4e2m1", "nf4": "nf4", "fp8": "f8e4m3"}
_X_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# How many values of x may share a scale, and about the relative time for a weight at each.
_X_GROUP_COSTS = {256: 1.0, 128: 1.06, 64: 1.19, 32: 1.3, 16: 1.6}


def _view(tensor: Tensor, element_type: str, shape: list[int]) -> Any:
    """It holds only the address, so `tensor` must outlive it."""
    if not tensor.numel():
        return ov.Tensor(getattr(ov.Type, element_type), shape)
    data = tensor.view(torch.uint8).numpy()
    return ov.Tensor(data, ov.Shape(shape), getattr(ov.Type, element_type))


def _constant(tensor: Tensor, element_type: str, shape: list[int]) -> Any:
    return ov.op.Constant(_view(tensor, element_type, shape), shared_memory=False)


def _weight(layer: Layer, order: Tensor) -> Any:
    """The pattern that NNCF writes for a compressed weight, and the CPU plugin fuses."""
    shape = [layer.n, layer.k]
    if layer.group_size:
        shape = [layer.n, layer.k // layer.group_size, layer.group_size]
    # Signed codes need no zero point, which makes them up to a fifth faster.
    codes, code_type = layer.signed_codes(), _CODE_TYPES[layer.row.code.name]
    if layer.zeros is not None:
        codes, code_type = layer.unsigned_codes(), code_type.replace("i", "u")
    weight = op.convert(_constant(codes[order], code_type, shape), ov.Type.f16)
    groups = [*shape[:-1], 1]
    if layer.zeros is not None:
        zeros = _constant(layer.zeros[order], "u8", groups)
        weight = op.subtract(weight, op.convert(zeros, ov.Type.f16))
    if layer.scales.is_floating_point():
        scales = _constant(layer.scales[order].half(), "f16", groups)
    else:
        scales = op.convert(_constant(layer.scales[order], "f8e8m0", groups), ov.Type.f16)
    weight = op.multiply(weight, scales)
    if layer.group_size:
        weight = op.reshape(weight, [layer.n, layer.k], special_zero=False)
    return op.convert(weight, ov.Type.f32)


class OpenVino:
    def __init__(self, core: Any, rounds_x: bool, layer: Layer, cold_bytes: int) -> None:
        if layer.row.block or layer.row.code.name not in _CODE_TYPES:
            raise Unavailable(f"it has no {layer.format}")
        self._core = core
        self._x_group, self._x_type = 0, "f32"
        if rounds_x:
            groups = (g for g in _X_GROUP_COSTS if (layer.group_size or g) % g == 0)
            self._x_group = min(groups, key=lambda g: ceil_div(layer.k, g) * g * _X_GROUP_COSTS[g])
        elif core.get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16:
            self._x_type = "bf16"
        self._layer = layer = layer.padded(1, layer.group_size or self._x_group or 32)
        self._nodes = Nodes(layer.n, layer.nbytes, cold_bytes)
        self._threads = 0

    def _model(self) -> Any:
        """In fp32, with x and y converted at its ends: a graph in bf16 is not fused."""
        x_type = getattr(ov.Type, self._x_type)
        xs = [op.parameter([-1, self._layer.k], x_type) for _ in self._nodes.orders]
        ys = []
        for x, order in zip(xs, self._nodes.orders, strict=True):
            weight = _weight(self._layer, torch.from_numpy(order))
            y = op.matmul(op.convert(x, ov.Type.f32), weight, False, True)
            ys.append(op.convert(y, x_type))
        return ov.Model(ys, xs)

    def _compile(self, threads: int) -> None:
        options = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "INFERENCE_PRECISION_HINT": self._x_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": self._x_group,
        }
        self._compiled = self._core.compile_model(self._model(), "CPU", options)
        self._threads = threads

    def _prepare(self, operands: list[tuple[Tensor, Tensor]]) -> Callable[[], object]:
        request = self._compiled.create_infer_request()
        for i, (x, y) in enumerate(operands):
            request.set_input_tensor(i, _view(x, self._x_type, list(x.shape)))
            request.set_output_tensor(i, _view(y, self._x_type, list(y.shape)))
        run = partial(request.infer, share_outputs=True)
        run()  # a node makes its kernel and repacks its weight in its first run
        return run

    def _kernel(self) -> str:
        """Refuses a graph that does anything but multiply by the codes in a generated kernel."""
        kernels = set()
        for node in self._compiled.get_runtime_model().get_ops():
            kind, kernel = (
                node.get_rt_info()[key].astype(str) for key in ("layerType", "primitiveType")
            )
            if kind in ("Input", "Const", "Output"):
                continue
            if kind != "FullyConnected" or node.get_input_element_type(1).bitwidth > 8:
                raise Unavailable("it did not keep the weight compressed")
            if not kernel.startswith("brgemm"):
                raise Unavailable(f"only its kernel {kernel} serves this call")
            kernels.add(kernel)
        return ", ".join(sorted(kernels))

    def bind(self, x: Tensor, threads: int) -> Call:
        try:
            if threads != self._threads:
                self._compile(threads)
            self._nodes.bind(fit(x, self._layer, _X_TYPES[self._x_type]), self._prepare)
        except RuntimeError as error:
            raise Unavailable(f"it failed: {str(error).strip().splitlines()[-1]}") from None
        call = partial(Call, self._nodes.run, self._nodes.result, pool="TBB")
        if not self._x_group:
            return call(self._kernel(), FLOAT_TOLERANCE)
        # Where it has no 8-bit kernel it quietly multiplies in fp32.
        return call(f"{self._kernel()}, x by {self._x_group}", INT8_TOLERANCE, least_error=1e-5)


def load(settings: Settings) -> tuple[str, Makers]:
    core = ov.Core()
    return ov.__version__.partition("-")[0], {
        "openvino": partial(OpenVino, core, False),
        "openvino-int8": partial(OpenVino, core, True),
    }
