"""Installs what pyproject.toml asks for and this environment lacks, with a CPU build of torch."""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# pip's own copies: the only ones that a new environment has.
from pip._vendor.packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TORCH = "torch==2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def pip_install(*arguments: str, quiet: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "-q", *arguments]
    return subprocess.run(command, capture_output=quiet).returncode == 0


def is_installed(text: str) -> bool:
    requirement = Requirement(text)
    try:
        version = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return requirement.specifier.contains(version, prereleases=True)


def requirements_of(extra: str) -> list[str]:
    found = []
    for text in PROJECT["project"]["optional-dependencies"][extra]:
        requirement = Requirement(text)
        if requirement.name == "woqgemm":
            found += [r for nested in requirement.extras for r in requirements_of(nested)]
        else:
            found.append(text)
    return found


def install_torch() -> bool:
    """Tries pip's own sources for a CPU build, then PyTorch's index, then takes any build."""
    print(f"Installing {TORCH}", flush=True)
    from_index = ["--retries=1", "--timeout=20", "--index-url", TORCH_CPU_INDEX, TORCH]
    return (
        pip_install(f"{TORCH}+cpu", quiet=True)
        or pip_install(*from_index, quiet=True)
        or pip_install(TORCH)
    )


def link_checkout() -> None:
    """Does what an editable install would, without a second build."""
    site = Path(sysconfig.get_path("purelib"))
    (site / "woqgemm.pth").write_text(f"{ROOT / 'python'}\n")
    info = site / "woqgemm-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: woqgemm\nVersion: 0\n")
    backend = PROJECT["project"]["entry-points"]["torch_dynamo_backends"]["woqgemm"]
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nwoqgemm = {backend}\n")
    command = Path(sysconfig.get_path("scripts")) / "woqgemm"
    command.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m woqgemm "$@"\n')
    command.chmod(0o755)
    # With a record of the files, `pip install .` can replace all this.
    files = [site / "woqgemm.pth", command, *{*info.iterdir(), info / "RECORD"}]
    (info / "RECORD").write_text("".join(f"{os.path.relpath(f, site)},,\n" for f in files))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="optional dependencies to include")
    parser.add_argument("--link", action="store_true", help="make the checkout importable")
    args = parser.parse_args()

    if not is_installed("torch") and not install_torch():
        return 1
    wanted = PROJECT["project"]["dependencies"] + PROJECT["build-system"]["requires"]
    wanted += [r for extra in args.extras for r in requirements_of(extra)]
    if shutil.which("cmake"):
        wanted = [r for r in wanted if Requirement(r).name != "cmake"]
    missing = [r for r in dict.fromkeys(wanted) if not is_installed(r)]
    if missing:
        print("Installing", *missing, flush=True)
        if not pip_install(*missing):
            return 1
    if args.link and not (Path(sysconfig.get_path("purelib")) / "woqgemm").exists():
        link_checkout()
    return 0


if __name__ == "__main__":
    sys.exit(main())
