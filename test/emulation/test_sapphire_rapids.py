"""The library's release object code, with its own dispatch and OpenMP, on an emulated Xeon."""

import re
import signal
from pathlib import Path

import pytest
from bochs import Program
from builds import (
    BUILD,
    engines_run,
    isas_run,
    link_static,
    static_conformance,
    usable_isas,
    x86_engines,
    x86_isas,
)

ISAS = x86_isas()
# The emulator has one CPU, on which a thread that spins only delays the one that it waits for.
ENVIRONMENT = {"OMP_WAIT_POLICY": "passive"}


def with_planted_fault(folder):
    """Conformance, where ldtilecfg admits to reading only 8 bytes, as GCC 12's intrinsic does.

    The source still fills in the whole configuration, so no model of the source could object.
    """
    source = (BUILD / "generated/amx_bf16.cpp").read_text()
    honest = '"ldtilecfg (%0)" : : "r"(config) : "memory"'
    assert source.count(honest) == 1
    faulty = '"ldtilecfg %0" : : "m"(*static_cast<const char(*)[8]>(config))'
    (folder / "planted.cpp").write_text(source.replace(honest, faulty))
    flags = re.search(r"Compile with: (.*)", source)[1].split()
    main = BUILD / "test/cpp/CMakeFiles/woq_conformance_main.dir/conformance.cpp.o"
    return link_static(folder / "planted", *flags, folder / "planted.cpp", main)


def run_all(emulate, cases, size, **more):
    program = static_conformance()
    options = ["--size", size, "--threads", 2]
    programs = {
        isa: Program(
            program,
            [*options, "--isa", isa, "--cases", cases * (3 if isa == "amx" else 1)],
            {**ENVIRONMENT, "WOQGEMM_ISA": isa},
        )
        for isa in ISAS
    }
    programs["refused"] = Program(program, [*options, "--refuse-amx", "--cases", 600], ENVIRONMENT)
    programs["unrestricted"] = Program(program, ["--size", 64, "--case", 0], ENVIRONMENT)
    programs |= more
    return dict(zip(programs, emulate(list(programs.values()), timeout=7200), strict=True))


@pytest.fixture(scope="module")
def results(emulate, tmp_path_factory):
    static_conformance()
    folder = tmp_path_factory.mktemp("programs")
    shared = link_static(folder / "shared", Path(__file__).with_name("shared_tiles.cpp"))
    return run_all(
        emulate,
        cases=120,
        size=60000,
        shared_tiles=Program(shared, [], ENVIRONMENT),
        planted=Program(with_planted_fault(folder), ["--isa", "amx", "--cases", 24], ENVIRONMENT),
    )


def test_dispatch_finds_every_instruction_set(results):
    assert sorted(usable_isas(results["unrestricted"].output)) == sorted(ISAS)


@pytest.mark.parametrize("isa", ISAS)
def test_every_engine_is_right_in_each_loop_order_on_two_threads(results, isa):
    result = results[isa]
    assert result.status == 0, result.output  # it fails if an engine or a loop order did not run
    own = [ways for name, ways in engines_run(result.output).items() if x86_engines()[name] == isa]
    assert own, result.output
    assert all(ways["threaded"] > 0 for ways in own), result.output


def test_the_next_instruction_set_serves_when_linux_refuses_amx(results):
    result = results["refused"]
    assert result.status == 0, result.output
    assert "amx: no, the kernel refused permission" in result.output
    assert isas_run(result.output) == set(ISAS) - {"amx"}


def test_our_tiles_and_those_of_other_code_on_the_thread_leave_each_other_alone(results):
    result = results["shared_tiles"]
    assert result.status == 0, result.output
    assert result.output.count("it still works") == list(x86_engines().values()).count("amx")


def test_stores_that_the_compiler_drops_are_caught(results):
    result = results["planted"]
    assert result.status in (-signal.SIGILL, -signal.SIGSEGV), result.output
    assert "CRASHED in case" in result.output


@pytest.mark.slow
def test_many_more_and_larger_cases(emulate):
    for result in run_all(emulate, cases=1000, size=300000).values():
        assert result.status == 0, result.output
