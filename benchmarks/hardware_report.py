"""Checks and times every engine that this CPU has, and writes one file to send in."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WOQGEMM = [sys.executable, "-m", "woqgemm"]


class Report:
    """Grows a step at a time, so that a run which is stopped keeps what it has."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failures: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("# woqgemm hardware report\n", encoding="utf-8")

    def add(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)

    def run(self, title: str, command: list[str], isa: str = "") -> str:
        print(f"{title} ...", flush=True)
        done = subprocess.run(
            command,
            env={**os.environ, "WOQGEMM_ISA": isa},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode != 0:
            self.failures.append(title)
            title += f": FAILED with status {done.returncode}"
        line = shlex.join([Path(command[0]).name, *command[1:]])
        setting = f"WOQGEMM_ISA={isa} " if isa else ""
        self.add(f"\n## {title}\n\n```\n$ {setting}{line}\n{done.stdout.rstrip()}\n```\n")
        return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", type=Path, default=ROOT / "build", help="where the C++ tests were built")
    add("--out", type=Path, default=ROOT / "build/hardware-report.md")
    add("--peers-dir", type=Path, default=ROOT / ".deps/peers")
    add("--peers", default="all", help="timed beside the last instruction set (default: all)")
    add("--cases", type=int, default=50000, help="conformance cases (default: %(default)s)")
    add("--shape", default="4096x4096", help="NxK (default: %(default)s)")
    add("-m", default="1,4,5,16,64,256,1024", help="rows of x (default: %(default)s)")
    add("--budget", default="60", help="seconds for each instruction set (default: %(default)s)")
    args = parser.parse_args()
    conformance, suites = (args.build / "test/cpp" / name for name in ("conformance", "woq_tests"))
    for program in (conformance, suites):
        if not program.is_file():
            parser.error(f"{program} is missing; `make hardware-report` builds it")

    report = Report(args.out)
    isas = re.findall(r"(?m)^(\w+): yes", report.run("Machine", [*WOQGEMM, "info"]))
    report.run("Small cases", [str(conformance), "--cases", str(args.cases)])
    large = ["--cases", str(max(args.cases // 25, 200)), "--size", str(400 * args.cases)]
    report.run("Large cases", [str(conformance), *large, "--seed", "2"])
    report.run("Test suites", [str(suites), "--gtest_brief=1"])
    # Between them, these precisions reach each engine that the planner would use on this CPU.
    bench = [*WOQGEMM, "bench", args.shape, "-m", args.m, "--budget", args.budget]
    bench += ["--format", "int8,int4,mxfp4,nf4", "--precision", "auto,exact,int8"]
    for isa in isas[1:] or isas:  # portable serves only where nothing else does
        peers = [args.peers, "--peers-dir", str(args.peers_dir)] if isa == isas[-1] else ["none"]
        report.run(f"Speed with {isa}", [*bench, "--peers", *peers], isa)

    verdict = f"FAILED: {', '.join(report.failures)}" if report.failures else "Every check passed"
    report.add(f"\n{verdict}.\n")
    print(f"{verdict}. The report is {args.out}")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
