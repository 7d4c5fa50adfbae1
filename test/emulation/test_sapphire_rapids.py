"""The library's release object code, with its own dispatch and OpenMP, on an emulated Xeon."""

import pytest
from bochs import Program
from builds import engines_run, isas_run, static_conformance, usable_isas, x86_engines, x86_isas

ISAS = x86_isas()
# The emulator has one CPU, on which a thread that spins only delays the one that it waits for.
ENVIRONMENT = {"OMP_WAIT_POLICY": "passive"}


def run_all(emulate, cases, size):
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
    programs["refused"] = Program(program, [*options, "--refuse-amx", "--cases", 200], ENVIRONMENT)
    programs["unrestricted"] = Program(program, ["--size", 64, "--case", 0], ENVIRONMENT)
    return dict(zip(programs, emulate(list(programs.values()), timeout=7200), strict=True))


@pytest.fixture(scope="module")
def results(emulate):
    return run_all(emulate, cases=120, size=60000)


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


@pytest.mark.slow
def test_many_more_and_larger_cases(emulate):
    for result in run_all(emulate, cases=1000, size=300000).values():
        assert result.status == 0, result.output
