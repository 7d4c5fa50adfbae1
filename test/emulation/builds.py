"""Builds the conformance program for emulators, and reads what it prints."""

import fcntl
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WOQ_BUILD_DIR") or ROOT / "build")


def output_of(*command, cwd=ROOT):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def x86_engines():
    """{"avx2_fp32": "avx2", ...}, from the generator. It is run as CMake runs it: without torch."""
    script = "from codegen import ENGINES\nfor e in ENGINES: print(e.name, e.isa.name)"
    lines = output_of(sys.executable, "-B", "-c", script, cwd=ROOT / "python/woqgemm").splitlines()
    return dict(line.split() for line in lines)


def x86_isas():
    return list(dict.fromkeys(x86_engines().values()))


def engine_object(engine):
    return BUILD / f"CMakeFiles/woq_core.dir/generated/{engine}.cpp.o"


def static_conformance(folder=BUILD, *options):
    """Brings the program up to date in a build folder, linked against the release library."""
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DWOQ_BUILD_TESTS=ON", *options]
    python = f"-DPython_EXECUTABLE={sys.executable}"
    jobs = os.environ.get("JOBS") or str(len(os.sched_getaffinity(0)))
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "emulation.lock", "w") as lock:  # pytest's workers share the folder
        fcntl.flock(lock, fcntl.LOCK_EX)
        output_of("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", python, *settings)
        output_of("cmake", "--build", folder, "-j", jobs, "--target", "conformance_static")
    return folder / "test/cpp/conformance_static"


def link_static(program, *inputs):
    """Sources and objects, then the tests' support and the release library, as one program."""
    static_conformance()
    support = sorted(BUILD.glob("test/cpp/CMakeFiles/woq_test_support.dir/support/*.o"))
    folders = [ROOT / "test/cpp", ROOT / "csrc", ROOT / "csrc/include", ROOT / "templates"]
    folders.append(BUILD / "generated")
    flags = ["-std=c++17", "-O2", "-fopenmp", "-static", *(f"-I{folder}" for folder in folders)]
    output_of("c++", *flags, *inputs, *support, BUILD / "libwoq_core.a", "-o", program)
    return program


def usable_isas(output):
    return re.findall(r"(?m)^(\w+): yes", output)


def engines_run(output):
    """{"avx2_fp32": {"fused": 12, "vertical": 9, "horizontal": 8, "threaded": 29}, ...}"""
    return {
        engine: {way: int(count) for way, count in re.findall(r"(\w+)=(\d+)", counts)}
        for engine, counts in re.findall(r"(?m)^ran (\w+):(.*)", output)
    }


def isas_run(output):
    return {x86_engines()[engine] for engine in engines_run(output)}
