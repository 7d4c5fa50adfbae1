"""ONNX Runtime's MatMulNBits at accuracy level 4, which rounds x to 8 bits."""

from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

from woqgemm.bench.contender import Call, fit
from woqgemm.bench.peers import Makers
from woqgemm.bench.settings import Settings
from woqgemm.measuring.layer import INT8_TOLERANCE, Layer, ceil_div
from woqgemm.measuring.limits import copy_count
from woqgemm.measuring.timing import Unavailable

# The time for a weight at each block size, relative to the fastest; 8 bits, on AVX2.
_BLOCK_COSTS = {256: 1.0, 128: 1.06, 64: 1.13}
_BLOCK_SIZES = (256, 128, 64, 32, 16)


def _external(name: str, element_type: int, shape: tuple[int, ...]) -> Any:
    """A tensor whose data the session takes from memory, not from the model."""
    tensor = TensorProto(name=name, data_type=element_type, dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor


class OnnxRuntime:
    """One graph has a node for each copy, so that the copies share a thread pool and a `Run`.

    Each node has an input of its own. One that is given no rows returns at once, which is how a
    run leaves nodes out. Each copy has its rows in another order: the runtime would keep only one
    of several equal weights, and read it from the cache.
    """

    def __init__(self, layer: Layer, cold_bytes: int) -> None:
        if layer.format not in ("int8", "int4"):
            raise Unavailable("it has only integer weights")
        self._block = next(b for b in _BLOCK_SIZES if (layer.group_size or b) % b == 0)
        if layer.group_size is None:  # a short last block takes as long as a whole one
            self._block = min(
                _BLOCK_COSTS, key=lambda b: ceil_div(layer.k, b) * b * _BLOCK_COSTS[b]
            )
        self._layer = layer
        whole = layer.padded(1, self._block)
        # Its codes are unsigned, with the zero point in the middle.
        codes = whole.codes.view(torch.uint8) ^ 0x80 if layer.format == "int8" else whole.codes
        self._codes = codes.reshape(layer.n, whole.k // self._block, -1).numpy()
        self._scales = whole.block_scales(self._block).float().contiguous().numpy()
        self._copies = copy_count(self._codes.nbytes + self._scales.nbytes, cold_bytes)
        rng = np.random.default_rng(0)
        self._orders = [rng.permutation(layer.n) for _ in range(self._copies)]
        self._constants = {
            f"{name}{i}": onnxruntime.OrtValue.ortvalue_from_numpy(array[order])
            for name, array in (("codes", self._codes), ("scales", self._scales))
            for i, order in enumerate(self._orders)
        }
        self._threads = 0
        self._next = 0

    def _model(self) -> bytes:
        layer, copies = self._layer, range(self._copies)
        attributes = {"K": layer.k, "N": layer.n, "block_size": self._block, "accuracy_level": 4}
        attributes["bits"] = 8 if layer.format == "int8" else 4
        nodes = [
            helper.make_node(
                "MatMulNBits",
                [f"x{i}", f"codes{i}", f"scales{i}"],
                [f"y{i}"],
                domain="com.microsoft",
                **attributes,
            )
            for i in copies
        ]
        graph = helper.make_graph(
            nodes,
            "copies",
            [
                helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [None, layer.k])
                for i in copies
            ],
            [
                helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, [None, layer.n])
                for i in copies
            ],
            [_external(f"codes{i}", TensorProto.UINT8, self._codes.shape) for i in copies]
            + [_external(f"scales{i}", TensorProto.FLOAT, self._scales.shape) for i in copies],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return bytes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        )

    def _start_session(self, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its optimizer has nothing to do here, and takes long over hundreds of nodes.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Long enough to bridge any two calls; by default, the others wait 75 ms for the cores.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "5000")
        options.add_external_initializers(list(self._constants), list(self._constants.values()))
        self._session = onnxruntime.InferenceSession(
            self._model(), options, providers=["CPUExecutionProvider"]
        )
        self._threads = threads

    def _binding(self, x: Tensor, ys: Tensor, first: int, count: int) -> Any:
        """Node `first` writes ys[0], and the next `count - 1` all write ys[1]."""
        binding = self._session.io_binding()
        for i in range(self._copies):
            rows = len(x) if (i - first) % self._copies < count else 0
            y = ys[int(i != first)]
            binding.bind_input(f"x{i}", "cpu", 0, np.float32, (rows, x.shape[1]), x.data_ptr())
            binding.bind_output(f"y{i}", "cpu", 0, np.float32, (rows, y.shape[1]), y.data_ptr())
        return binding

    def bind(self, x: Tensor, threads: int) -> Call:
        if threads != self._threads:
            self._start_session(threads)
        x = fit(x, self._layer, torch.float32)
        ys = torch.zeros(2, len(x), self._layer.n)
        self._bound = (x, ys)  # the peer holds only their addresses
        # The whole graph, unless that is long. Parts are so long that idle nodes cost nothing.
        flops = 2 * len(x) * self._layer.n * self._layer.k
        part = min(self._copies, ceil_div(max(10**9, self._copies * 10**7), flops))
        bindings = [self._binding(x, ys, first, part) for first in range(0, self._copies, part)]

        def run(count: int) -> int:
            runs = ceil_div(count, part)
            for _ in range(runs):
                self._next += 1
                self._session.run_with_iobinding(bindings[self._next % len(bindings)])
            return runs * part

        def result() -> Tensor:
            return ys[0][:, self._orders[self._next % len(bindings) * part].argsort()]

        kernel = f"MatMulNBits block {self._block}"
        # Where it has no 8-bit kernel it quietly dequantizes to fp32.
        return Call(run, result, kernel, INT8_TOLERANCE, least_error=1e-5, uses_openmp=False)


def load(settings: Settings) -> tuple[str, Makers]:
    return onnxruntime.__version__, {"onnxruntime": OnnxRuntime}
