"""Runs clang-tidy on all that a build compiles, and on a sample of the rendered kernels."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Rendered units repeat a few templates. One in this many, by name, is checked.
SAMPLE_STEP = 3

# A rendered unit has the text of whole headers, of which it uses a part.
RENDERED_FLAGS = ["--extra-arg=-Wno-unused-function", "--extra-arg=-Wno-unused-const-variable"]


def sources(build: Path) -> list[Path]:
    commands = json.loads((build / "compile_commands.json").read_text())
    files = sorted({Path(command["file"]) for command in commands})
    rendered = [f for f in files if f.is_relative_to(build / "generated")]
    written = [f for f in files if f.is_relative_to(ROOT) and not f.is_relative_to(build)]
    return rendered[::SAMPLE_STEP] + written


def openmp_header(build: Path) -> list[str]:
    """clang-tidy's wheel has no omp.h. GCC's serves, but for an attribute that Clang lacks."""
    found = subprocess.run(
        ["c++", "-print-file-name=include/omp.h"], capture_output=True, text=True
    )
    folder = build / "tidy-include"
    folder.mkdir(exist_ok=True)
    lines = ["#define __malloc__(...) __malloc__", f'#include "{found.stdout.strip()}"']
    (folder / "omp.h").write_text("\n".join([*lines, "#undef __malloc__\n"]))
    return [f"--extra-arg=-isystem{folder}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured and built CMake tree")
    parser.add_argument("files", type=Path, nargs="*", help="check only these")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    build = args.build.resolve()
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", f"-p={build}"]
    command += ["--extra-arg=-Wno-unknown-warning-option", *openmp_header(build)]

    def passes(file: Path) -> bool:
        extra = RENDERED_FLAGS if file.resolve().is_relative_to(build) else []
        done = subprocess.run([*command, *extra, str(file)], capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(passes, args.files or sources(build)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
