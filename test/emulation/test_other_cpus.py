"""Under qemu-user: x86 CPUs that lack the wider instructions, and aarch64."""

import os
import signal
import subprocess

import pytest
from builds import BUILD, isas_run, output_of, static_conformance, usable_isas

# qemu's model, what the library may use on it, and an instruction that the model must refuse.
CPUS = {
    "qemu64": (["portable"], "pshufb %xmm0, %xmm0"),
    "SandyBridge": (["portable"], "vpaddd %ymm0, %ymm0, %ymm0"),
    "Haswell": (["portable", "avx2"], "vpaddd %zmm0, %zmm0, %zmm0"),
}


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "WOQGEMM_ISA"}
    env["OMP_WAIT_POLICY"] = "passive"
    return subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=900, check=False
    )


def assert_conforms(*command, isas):
    done = run(*command, "--cases", "400", "--size", "60000")
    assert done.returncode == 0, done.stdout + done.stderr
    assert usable_isas(done.stdout) == isas
    assert isas_run(done.stdout) == set(isas)


@pytest.fixture(scope="module")
def conformance(tool):
    tool("qemu-x86_64")
    return static_conformance()


@pytest.mark.parametrize("cpu", CPUS)
def test_nothing_runs_that_the_cpu_lacks(tool, conformance, cpu):
    assert_conforms(tool("qemu-x86_64"), "-cpu", cpu, conformance, isas=CPUS[cpu][0])


@pytest.mark.parametrize("cpu", CPUS)
def test_an_instruction_that_the_cpu_lacks_would_be_noticed(tool, tmp_path, cpu):
    qemu = tool("qemu-x86_64")
    (tmp_path / "wide.cpp").write_text(f'int main() {{ asm("{CPUS[cpu][1]}"); }}')
    output_of("c++", "-static", "wide.cpp", "-o", "wide", cwd=tmp_path)
    assert run(qemu, "-cpu", cpu, "./wide", cwd=tmp_path).returncode == -signal.SIGILL


def test_the_portable_engine_builds_and_is_right_on_aarch64(tool):
    qemu = tool("qemu-aarch64")
    program = static_conformance(
        BUILD / "aarch64",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={tool('aarch64-linux-gnu-g++')}",
        "-DCMAKE_CXX_FLAGS=-Werror",
    )
    assert_conforms(qemu, program, isas=["portable"])
