"""The inner loops of the release object code keep their vectors in registers and their tiles."""

import re

import pytest
from builds import engine_object, output_of, static_conformance, x86_engines
from disassembly import MULTIPLIES, functions_of

KERNELS = re.compile(r"::(multiply_codes_tile<|multiply_passes<|multiply_pass[<(])")
TILE_MULTIPLIES = re.compile("tdp")
CONFIGURES = ("ldtilecfg", "sttilecfg", "tilerelease")

FAULTY = """
void kernel(int count) {
  do {
    asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0; FAULT");
  } while (--count > 0);
}
"""


def faults_in(function, multiplies):
    loops = function.loops_around(multiplies)
    assert loops, f"{function.name} has no loop that multiplies"
    return [
        str(instruction)
        for loop in loops
        for instruction in function.spills_in(loop)
        + [i for i in loop if i.name in (*CONFIGURES, "call")]
    ]


@pytest.fixture(scope="module")
def built(tool):
    tool("objdump")
    static_conformance()


@pytest.mark.parametrize("engine", [name for name in x86_engines() if "portable" not in name])
def test_no_inner_loop_spills_calls_or_reconfigures(built, engine):
    functions = functions_of(engine_object(engine))
    kernels = [f for f in functions if KERNELS.search(f.name) and ".cold" not in f.name]
    if x86_engines()[engine] == "avx2":  # its few-row tiles are sized by timing, spills and all
        kernels = [kernel for kernel in kernels if "multiply_passes" in kernel.name]
    assert kernels
    multiplies = TILE_MULTIPLIES if engine.startswith("amx") else MULTIPLIES
    faults = {kernel.name: faults_in(kernel, multiplies) for kernel in kernels}
    assert not {name: found for name, found in faults.items() if found}
    for function in functions:
        if any(instruction.name in CONFIGURES for instruction in function.code):
            assert re.search(r"::(configure|restore)_tiles\(", function.name)


@pytest.mark.parametrize(
    "fault", ["vmovups %zmm0, 64(%rsp)", "vmovdqu %ymm3, (%rsp,%rax)", "ldtilecfg (%rax)", "nop"]
)
def test_a_planted_fault_is_found(tool, tmp_path, fault):
    tool("objdump")
    (tmp_path / "faulty.cpp").write_text(FAULTY.replace("FAULT", fault))
    output_of("c++", "-O2", "-c", "faulty.cpp", cwd=tmp_path)
    (kernel,) = functions_of(tmp_path / "faulty.o")
    assert len(faults_in(kernel, TILE_MULTIPLIES)) == (fault != "nop")
