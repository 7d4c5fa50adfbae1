"""Source and packages that leave this process: AOTInductor's, and kernels for another CPU."""

import copy
import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    INDUCTOR_DEFAULTS,
    GatedMlp,
    HandWritten,
    assert_within_rounding,
    start_afresh,
    statuses,
)
from cross_compiling import generate_kernels
from torch import nn
from torch._inductor import config
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import woqgemm
from woqgemm import ops
from woqgemm.codegen import ISAS
from woqgemm.models import tie_embedding

TORCH = Path(torch.__file__).parent
COMPILER = [os.environ.get("CXX", "g++"), "-std=c++20", f"-I{TORCH}/include"]


@pytest.fixture(autouse=True)
def _enabled():
    start_afresh()
    with config.patch(INDUCTOR_DEFAULTS), torch.no_grad():
        woqgemm.enable()
        yield


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = woqgemm.WoqLinear(woqgemm.quantize(torch.randn(50, 64), "int8")).bfloat16()
        self.embedding = tie_embedding(nn.Embedding(50, 64), self.head)
        self.mlp = GatedMlp()

    def forward(self, ids):
        return self.head(self.mlp(self.embedding(ids)[None]))[0]

    def in_float64(self, ids):
        table = self.head.packed_weight.dequantize().double()
        return copy.deepcopy(self.mlp).double()(table[ids]) @ table.T


def package(model, example, path, **options):
    shapes = ({0: torch.export.Dim("rows", max=4096)},)
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    return torch._inductor.aoti_compile_and_package(
        program, package_path=str(path / "model.pt2"), inductor_configs=options
    )


def test_a_package_runs_from_cpp_without_python_or_woqgemm(tmp_path):
    model = TiedModel()
    path = package(model, torch.arange(5), tmp_path)
    assert statuses() == {f"mlp.{n}": "fused" for n in ("gate", "up", "down")} | {"head": "taken"}

    program, source = tmp_path / "run", Path(__file__).parents[1] / "package/run_package.cpp"
    libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-Wl,--no-as-needed"]
    libraries += ["-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run([*COMPILER, source, "-o", program, *libraries], check=True)

    def run(ids, **environment):
        command = [program, path, tmp_path / "out", *map(str, ids)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    # The second CPU is not the one that the package was compiled on.
    for ids, environment in (
        (torch.randint(50, (70,)), {}),
        (torch.tensor([3]), {"WOQGEMM_ISA": "portable"}),
    ):
        done = run(ids.tolist(), **environment)
        assert done.returncode == 0, done.stderr
        assert "libtorch_cpu" in done.stdout
        assert not any(name in done.stdout for name in ("libpython", "torch_python", "libwoqgemm"))
        y = torch.frombuffer(bytearray((tmp_path / "out").read_bytes()), dtype=torch.bfloat16)
        assert_within_rounding(y.view(-1, 50), model.in_float64(ids), roundings=6)

    refused = run([50])
    assert refused.returncode == 1
    assert "woqgemm: rows" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize("freezing", [False, True])
def test_an_exported_torchao_model_with_dynamic_rows(tmp_path, freezing):
    model = GatedMlp(nn.Linear).bfloat16()
    quantize_(model, Int8WeightOnlyConfig())
    path = package(model, torch.randn(3, 2, 64).bfloat16(), tmp_path, freezing=freezing)
    assert list(statuses().values()) == ["fused"] * 3
    assert all(entry.reason.startswith("packed") == freezing for entry in woqgemm.report())
    x = torch.randn(17, 2, 64).bfloat16()
    assert_within_rounding(torch._inductor.aoti_load_package(path)(x), model(x))


def gated(x, gate, gate_scales, up, up_scales):
    return F.silu(F.linear(x, gate.to(x.dtype)) * gate_scales) * (
        F.linear(x, up.to(x.dtype)) * up_scales
    )


def gated_inputs():
    layers = (HandWritten(64, 21), HandWritten(64, 21))
    return [
        torch.randn(5, 64).bfloat16(),
        *(t for layer in layers for t in (layer.codes, layer.scales)),
    ]


def test_kernels_are_generated_for_the_widest_isa_on_any_host():
    widest = list(ISAS)[-1]
    [kernel] = generate_kernels(gated, gated_inputs(), isa=widest)
    assert widest in {spec.isa for spec in kernel.micro_kernels}
    assert "std::exp" in kernel.layer
    assert woqgemm.report() == ()


@pytest.mark.slow
def test_kernels_for_another_isa_link_with_the_static_runtime(tmp_path):
    inputs = gated_inputs()
    [kernel] = generate_kernels(gated, inputs, isa="portable")
    source, library = tmp_path / "kernel.cpp", tmp_path / "kernel.so"
    source.write_text("\n".join([*kernel.micro_kernels.values(), kernel.layer]))
    archive = ops.LIBRARY_PATH.with_name("libwoq_core.a")
    flags = ["-O1", "-shared", "-fPIC", "-fopenmp", "-Wl,--no-undefined"]
    subprocess.run([*COMPILER, *flags, source, archive, "-o", library], check=True)

    y = torch.empty(5, 21, dtype=torch.bfloat16)
    tensors = {f"arg{i}_1": tensor for i, tensor in enumerate(inputs)}
    pointers = [ctypes.c_void_p(tensors.get(name, y).data_ptr()) for name in kernel.arguments[:-1]]
    getattr(ctypes.CDLL(str(library)), kernel.name)(*pointers, ctypes.c_int64(5))
    assert_within_rounding(y, gated(*(t.double() for t in inputs)))
