"""The emulator is checked before anything is checked with it."""

import signal
import subprocess
from pathlib import Path

import pytest
from bochs import Program, Result

INSTRUCTIONS = Path(__file__).with_name("instructions")

ECHO = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char** argv) {
  if (argc == 1) abort();
  fprintf(stderr, "%s|%s|%s", argv[1], argv[2], getenv("NAME"));
  return argc;
}
"""


@pytest.fixture(scope="module")
def results(emulate, tmp_path_factory):
    folder = tmp_path_factory.mktemp("instructions")
    (folder / "echo.cpp").write_text(ECHO)
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-static", "-pthread"]
    for source in [*INSTRUCTIONS.glob("*.cpp"), folder / "echo.cpp"]:
        subprocess.run(["c++", *flags, source, "-o", folder / source.stem], check=True)
    programs = {
        "abort": Program(folder / "echo"),
        "echo": Program(folder / "echo", ["two words", ""], {"NAME": "a=$b\n"}),
        "tiles": Program(folder / "tiles"),
        "vectors": Program(folder / "vectors"),
    }
    return dict(zip(programs, emulate(list(programs.values())), strict=True))


def test_arguments_environment_output_and_status_arrive_unchanged(results):
    assert results["echo"] == Result(3, "two words||a=$b\n")


def test_a_crash_is_reported_as_its_signal(results):
    assert results["abort"].status == -signal.SIGABRT


@pytest.mark.parametrize(
    ("name", "instruction"), [("tiles", "tdpbf16ps"), ("vectors", "vdpbf16ps")]
)
def test_instructions_match_scalar_references(results, name, instruction):
    assert results[name].status == 0, results[name].output
    assert instruction in results[name].output
