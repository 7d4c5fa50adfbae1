"""ONNX Runtime's MatMulNBits at accuracy level 4, which rounds x to 8 bits."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from woqgemm.bench.contender import Call, fit
from woqgemm.bench.peers import Makers
from woqgemm.bench.peers.graph import Nodes
from woqgemm.bench.settings import Settings
from woqgemm.core.nibbles import join_nibbles
from woqgemm.measuring.layer import INT8_TOLERANCE, Layer, ceil_div
from woqgemm.measuring.timing import Unavailable

# Its builds for Linux report to a server, unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

# The time for a weight at each block size, relative to the fastest; 8 bits, on AVX2.
_BLOCK_COSTS = {256: 1.0, 128: 1.06, 64: 1.13}
_BLOCK_SIZES = (256, 128, 64, 32, 16)


def _external(name: str, array: Any) -> Any:
    """A tensor whose data the session takes from memory, not from the model."""
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=element_type, dims=array.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor


class OnnxRuntime:
    def __init__(self, layer: Layer, cold_bytes: int) -> None:
        if layer.integer_bits not in (4, 8):
            raise Unavailable("it has only int8 and int4")
        self._block = next(b for b in _BLOCK_SIZES if (layer.group_size or b) % b == 0)
        if layer.group_size is None:  # a short last block takes as long as a whole one
            self._block = min(
                _BLOCK_COSTS, key=lambda b: ceil_div(layer.k, b) * b * _BLOCK_COSTS[b]
            )
        self._layer = layer
        whole = layer.padded(1, self._block)
        blocks = whole.k // self._block
        self._arrays = {
            "codes": whole.unsigned_codes().reshape(layer.n, blocks, -1).numpy(),
            "scales": whole.by_block(whole.scales, self._block).float().contiguous().numpy(),
        }
        if whole.zeros is not None:
            zeros = whole.by_block(whole.zeros, self._block)
            zeros = zeros if layer.integer_bits == 8 else join_nibbles(zeros)
            self._arrays["zeros"] = zeros.contiguous().numpy()
        self._nodes = Nodes(layer.n, sum(a.nbytes for a in self._arrays.values()), cold_bytes)
        self._constants = {
            f"{name}{i}": onnxruntime.OrtValue.ortvalue_from_numpy(array[order])
            for name, array in self._arrays.items()
            for i, order in enumerate(self._nodes.orders)
        }
        self._threads = 0

    def _model(self) -> bytes:
        layer, copies = self._layer, range(len(self._nodes.orders))
        attributes = {"K": layer.k, "N": layer.n, "block_size": self._block, "accuracy_level": 4}
        attributes["bits"] = layer.row.bits
        nodes = [
            helper.make_node(
                "MatMulNBits",
                [f"{name}{i}" for name in ("x", *self._arrays)],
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
            [_external(f"{name}{i}", a) for name, a in self._arrays.items() for i in copies],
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

    def _prepare(self, operands: list[tuple[Tensor, Tensor]]) -> Callable[[], object]:
        binding = self._session.io_binding()
        for i, (x, y) in enumerate(operands):
            # An empty tensor gives no address, and the runtime wants one.
            x_address, y_address = (t.data_ptr() or t.untyped_storage().data_ptr() for t in (x, y))
            binding.bind_input(f"x{i}", "cpu", 0, np.float32, tuple(x.shape), x_address)
            binding.bind_output(f"y{i}", "cpu", 0, np.float32, tuple(y.shape), y_address)
        return partial(self._session.run_with_iobinding, binding)

    def bind(self, x: Tensor, threads: int) -> Call:
        if threads != self._threads:
            self._start_session(threads)
        nodes, kernel = self._nodes, f"MatMulNBits block {self._block}"
        nodes.bind(fit(x, self._layer, torch.float32), self._prepare)
        # Where it has no 8-bit kernel it quietly dequantizes to fp32.
        return Call(nodes.run, nodes.result, kernel, INT8_TOLERANCE, least_error=1e-5, pool="ORT")


def load(settings: Settings) -> tuple[str, Makers]:
    return onnxruntime.__version__, {"onnxruntime": OnnxRuntime}
