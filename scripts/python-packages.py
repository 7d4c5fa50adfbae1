"""Installs what pyproject.toml asks for and this environment lacks, with a CPU build of torch."""

import argparse
import importlib.metadata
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
DEFAULT_TORCH = "2.13.0"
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


def at_lower_bound(text: str) -> str:
    requirement = Requirement(text)
    (bound,) = [clause.version for clause in requirement.specifier if clause.operator == ">="]
    return f"{requirement.name}=={bound}"


def install_torch(version: str) -> bool:
    """Tries pip's own sources for a CPU build, then PyTorch's index, then takes any build."""
    wanted = f"torch=={version}"
    print(f"Installing {wanted}", flush=True)
    from_index = ["--retries=1", "--timeout=20", "--index-url", TORCH_CPU_INDEX, wanted]
    return (
        pip_install(f"{wanted}+cpu", quiet=True)
        or pip_install(*from_index, quiet=True)
        or pip_install(wanted)
    )


def declare_backend() -> None:
    """Lets torch.compile find backend="woqgemm" wherever the checkout is on Python's path."""
    info = ROOT / "python/woqgemm.egg-info"
    info.mkdir(exist_ok=True)
    backend = PROJECT["project"]["entry-points"]["torch_dynamo_backends"]["woqgemm"]
    (info / "PKG-INFO").write_text("Metadata-Version: 2.1\nName: woqgemm\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nwoqgemm = {backend}\n")


def link_checkout() -> None:
    """Does what an editable install would, without a second build."""
    (Path(sysconfig.get_path("purelib")) / "woqgemm.pth").write_text(f"{ROOT / 'python'}\n")
    command = Path(sysconfig.get_path("scripts")) / "woqgemm"
    command.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m woqgemm "$@"\n')
    command.chmod(0o755)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="optional dependencies to include")
    parser.add_argument("--link", action="store_true", help="make the checkout importable")
    parser.add_argument("--torch", help="install this release, whichever is there")
    parser.add_argument("--oldest", action="store_true", help="install every lower bound")
    args = parser.parse_args()

    has_torch = is_installed(f"torch=={args.torch}" if args.torch else "torch")
    if not has_torch and not install_torch(args.torch or DEFAULT_TORCH):
        return 1
    wanted = PROJECT["project"]["dependencies"] + PROJECT["build-system"]["requires"]
    wanted += [r for extra in args.extras for r in requirements_of(extra)]
    if args.oldest:
        wanted = [at_lower_bound(r) for r in wanted]
    elif shutil.which("cmake"):
        wanted = [r for r in wanted if Requirement(r).name != "cmake"]
    missing = [r for r in dict.fromkeys(wanted) if not is_installed(r)]
    if missing:
        print("Installing", *missing, flush=True)
        if not pip_install(*missing):
            return 1
    declare_backend()
    if args.link:
        link_checkout()
    return 0


if __name__ == "__main__":
    sys.exit(main())
