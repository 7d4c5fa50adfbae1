"""`woqgemm emit` prints source that compiles, and that its sizes specialize."""

import re
import subprocess

import pytest

from woqgemm.cli.main import main
from woqgemm.codegen import ISAS


def tiles_of(capsys, folder, *options):
    """The rows and panels of each few-row tile in the object code."""
    assert main(["emit", "--format", "int8", "--isa", "avx2", *options]) == 0
    source = capsys.readouterr().out + "const void* used = &woq_layer::kStages;\n"
    command = ["c++", "-std=c++17", *ISAS["avx2"].compile_flags, "-c", "-xc++", "-", "-o", "unit.o"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    symbols = subprocess.check_output(["nm", "-C", "unit.o"], cwd=folder, text=True)
    return set(re.findall(r"multiply_codes_tile<(\d, \d)", symbols))


def test_n_leaves_out_the_tiles_that_it_never_needs(capsys, tmp_path):
    whole = tiles_of(capsys, tmp_path, "-n", "4096")
    assert whole == {"1, 4", "2, 2", "3, 1", "4, 1", "1, 1"}
    assert tiles_of(capsys, tmp_path, "-n", "4112") == whole | {"1, 2", "2, 1"}


@pytest.mark.parametrize("option", ["-n", "-k"])
def test_a_negative_size_is_named(capsys, option):
    assert main(["emit", option, "-1"]) == 2
    assert f"{option[1]} is -1" in capsys.readouterr().err
