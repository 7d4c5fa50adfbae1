"""The kernels that the Inductor lowering generates for AMX and AVX-512, with a fused epilogue."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import reference
import torch
from bochs import Program
from builds import BUILD, ROOT, link_static, output_of, static_conformance
from cross_compiling import generate_kernels
from model import on_model
from torch._inductor.cpp_builder import CppTorchOptions

import woqgemm
from woqgemm.codegen import ISAS
from woqgemm.inductor.source import stage_name

HERE = Path(__file__).parent
N, K = 40, 208  # tails in both
ROWS = (3, 37, 300)
WRAP = "-Wl,--wrap=woq_runtime"


class Layer(NamedTuple):
    format: str
    group_size: int | None
    dtype: torch.dtype
    precision: str
    engine: str  # the one that it is there for


LAYERS = (
    Layer("int8", None, torch.bfloat16, "auto", "amx_bf16"),
    Layer("int4", 32, torch.bfloat16, "auto", "amx_folded_bf16"),
    Layer("int8", None, torch.float16, "int8", "amx_int8"),
    Layer("int4", 32, torch.float32, "int8", "amx_folded_bf16"),
    Layer("int4", 32, torch.float32, "int8", "amx_folded_int8"),
    Layer("nf4", 64, torch.float32, "auto", "avx512_fp32"),
)


class Case:
    """Doubling and negating round nothing, so the epilogue leaves the linear's bound as it is."""

    def __init__(self, index, layer):
        torch.manual_seed(index)
        self.layer, self.name = layer, f"layer_{index}"
        fields = reference.random_fields(layer.format, N, K, group_size=layer.group_size)
        self.weight = woqgemm.QuantizedWeight(**fields)
        self.x = torch.randn(max(ROWS), K).to(layer.dtype)
        self.factors = torch.tensor([2.0, -1.0, -4.0, 0.5, 1.0]).repeat(N // 5).to(layer.dtype)
        self.inputs = [self.x, fields.pop("codes"), fields.pop("scales"), self.factors]

        def function(x, codes, scales, factors):
            weight = woqgemm.QuantizedWeight(codes, scales, **fields)
            return woqgemm.woq_linear(x, weight, precision=layer.precision) * factors

        [self.kernel] = generate_kernels(function, self.inputs, isa="amx")

    def calls(self):
        """C++ that runs the kernel for each count of rows, and prints y."""
        lines = []
        for i, tensor in enumerate(self.inputs):
            values = ",".join(map(str, tensor.contiguous().view(torch.uint8).flatten().tolist()))
            lines.append(f"static const unsigned char data{i}[] = {{{values}}};")
            lines.append(f"Bytes arg{i}_1{{{{data{i}, data{i} + sizeof(data{i})}}}};")
        arguments = [name if name.startswith("arg") else "y" for name in self.kernel.arguments[:-1]]
        for m in ROWS:
            y = f"Bytes y{{std::vector<unsigned char>({m * N * self.x.itemsize}, 0xFF)}};"
            call = f"{self.name}({', '.join(arguments)}, {m});"
            lines.append(f'{{ {y} {call} y.print("{self.name}:{m}"); }}')
        return "{\n" + "\n".join(lines) + "\n}\n"

    def check(self, output):
        engines = {spec.engine.name: stage_name(spec) for spec in self.kernel.micro_kernels}
        assert f"ran {engines[self.layer.engine]}\n" in output
        for m in ROWS:
            data = bytearray.fromhex(re.search(rf"{self.name}:{m} (\w+)", output)[1])
            y = torch.frombuffer(data, dtype=self.layer.dtype).view(m, N) / self.factors
            reference.assert_linear_close(
                y, self.x[:m], self.weight, precision=self.layer.precision
            )


@pytest.fixture(scope="module")
def cases(tool):
    tool("c++")
    static_conformance()
    return [Case(*pair) for pair in enumerate(LAYERS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


def compile_as_inductor(folder, name, source, *more):
    """With Inductor's own flags, but for those that name this host's CPU."""
    options = CppTorchOptions(compile_only=True)
    flags = [f"-{flag}" for flag in options.get_cflags() if not flag.startswith("march")]
    flags += [f"-I{path}" for path in (*options.get_include_dirs(), HERE, ROOT / "templates")]
    (folder / f"{name}.cpp").write_text(source)
    output_of("c++", *flags, *more, "-c", f"{name}.cpp", cwd=folder)
    return folder / f"{name}.o"


def micro_kernels_of(cases):
    return "\n".join({text: 0 for case in cases for text in case.kernel.micro_kernels.values()})


@pytest.fixture(scope="module")
def driver(cases, folder):
    layers = [case.kernel.layer.replace(case.kernel.name, case.name) for case in cases]
    main = "int main() {\n" + "".join(case.calls() for case in cases) + "}\n"
    source = "\n".join([*layers, '#include "generated_driver.h"', main])
    return compile_as_inductor(folder, "driver", source)


def test_they_are_right_on_the_model(cases, folder, driver):
    output_of("cmake", "--build", BUILD, "--target", "woq_model")
    # The model has the instructions that each unit asks the compiler for.
    source = re.sub(
        r"(?m)^#if !defined\(__ASSOCIATIVE_MATH__\).*", "#if 1", micro_kernels_of(cases)
    )
    sanitized = ["-Og", "-mavx2", "-mfma", "-fsanitize=address"]
    kernels = compile_as_inductor(folder, "modelled", on_model(source), *sanitized)
    model = sorted(BUILD.glob("test/cpp/model/CMakeFiles/woq_model.dir/*.o"))
    objects = [driver, kernels, *model, BUILD / "libwoq_core.a"]
    output_of("c++", "-fopenmp", "-fsanitize=address", WRAP, *objects, "-o", folder / "modelled")
    output = subprocess.check_output(folder / "modelled", env={}, text=True)
    for case in cases:
        case.check(output)


def test_they_are_right_under_the_emulator(emulate, cases, folder, driver):
    flags = ISAS["amx"].compile_flags
    kernels = compile_as_inductor(folder, "native", micro_kernels_of(cases), *flags)
    [result] = emulate([Program(link_static(folder / "native", WRAP, driver, kernels))])
    assert result.status == 0, result.output
    for case in cases:
        case.check(result.output)
