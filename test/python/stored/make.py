"""Saves what users store, as this release does: `python make.py FOLDER`. A sample never changes.

bench.json is from `woqgemm bench 64x128 -m 1 --peers aten --json`.
bench-schema-2.json adds `-m 64 --format int4 --zeros --precision auto,int8 --peers aten,openvino`.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import woqgemm
from woqgemm.models.experts import WoqExperts

FORMATS = ("int8", "int4", "mxfp4", "nf4")


class Program(nn.Module):
    def __init__(self, layers, experts):
        super().__init__()
        self.layers, self.experts = layers, experts

    def forward(self, x, index, scores):
        ys = {name: self.layers[name](x) for name in FORMATS}
        return ys | {"rows": self.layers["rows"](index), "experts": self.experts(x, index, scores)}


def main(folder):
    torch.manual_seed(0)
    weights = {name: woqgemm.quantize(torch.randn(8, 64), name) for name in FORMATS}
    layers = nn.ModuleDict({n: woqgemm.WoqLinear(w, torch.randn(8)) for n, w in weights.items()})
    tied = nn.ModuleDict({"rows": nn.Embedding(8, 64), "head": nn.Linear(64, 8, bias=False)})
    tied.head.weight = tied.rows.weight
    layers.update(woqgemm.quantize_model(tied))
    parts = [woqgemm.quantize(torch.randn(s) / 8, "int4") for s in [(16, 64), (16, 64), (64, 16)]]
    experts = WoqExperts([part.pack() for part in parts], biases=[None] * 3, clamp=None)

    x, index, scores = inputs = torch.randn(3, 64), torch.zeros(3, 1).long(), torch.rand(3, 1)
    gate, up, down = (part.dequantize().double() for part in parts)
    expected = {
        name: x.double() @ weight.dequantize().double().T + layers[name].bias.detach()
        for name, weight in weights.items()
    }
    expected["rows"] = layers.head.packed_weight.dequantize().double()[index]
    expected["experts"] = (nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
    expected["experts"] *= scores

    folder.mkdir()
    packed = {name: weight.pack() for name, weight in weights.items()}
    objects = {"layers": layers, "experts": experts, "weights": weights, "packed": packed}
    torch.save(objects, folder / "objects.pt")
    torch.save(layers.state_dict(), folder / "state_dict.pt")
    torch.save((inputs, expected), folder / "expected.pt")
    program = torch.export.export(Program(layers, experts), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    torch.export.save(program, folder / "program.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
