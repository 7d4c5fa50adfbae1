"""Builds the emulator and unpacks a guest kernel, both from Debian's packages. Needs no root."""

import fcntl
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATCH = HERE / "corrections.patch"

# Debian 13 is the first to have a Bochs with AMX. The patch is for exactly this source.
BOCHS_SUITE = "trixie"
BOCHS_SHA256 = "78f6c73d4a6472d5130a87ab9dc306d02c7c71ed8e25b3a8ef642e2a7acd282b"
CONFIGURE = (
    "--with-nogui",
    "--enable-x86-64",
    "--enable-cpu-level=6",
    "--enable-avx",
    "--enable-evex",
    "--enable-amx",
    "--enable-pci",
    "--enable-all-optimizations",
    "--disable-docbook",
    "--disable-readline",
    "--disable-plugins",
    "CXXFLAGS=-O2",
)

KERNEL_SUITE = "bookworm"
KERNEL_PACKAGE = "linux-image-cloud-amd64"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Unavailable(Exception):
    """This machine cannot get the packages that the emulator is made from."""


@dataclass(frozen=True)
class Installation:
    bochs: Path
    kernel: Path  # an uncompressed ELF file
    setup: Path  # the start of its bzImage, with the boot protocol's header


def install() -> Installation:
    """Makes what is missing under $DEPS (default .deps/), and reuses the rest."""
    root = Path(os.environ.get("DEPS") or HERE.parents[2] / ".deps").resolve() / "emulation"
    recipe = hashlib.sha256(PATCH.read_bytes() + " ".join(CONFIGURE).encode()).hexdigest()
    kernel = _once(root / f"linux-{KERNEL_SUITE}", _unpack_kernel)
    bochs = _once(root / f"bochs-{recipe[:12]}", _build_bochs)
    return Installation(bochs / "bochs", kernel / "vmlinux", kernel / "setup.bin")


def _once(target: Path, make: Callable[[Path, Path], None]) -> Path:
    """Calls make(scratch, out) unless `target` exists; it appears whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                out = Path(scratch, "out")
                out.mkdir()
                make(Path(scratch), out)
                out.rename(target)
    return target


def _call(*command: str | Path, cwd: Path, error: type[Exception] = RuntimeError) -> str:
    if shutil.which(cwd / command[0]) is None and shutil.which(command[0]) is None:
        raise Unavailable(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise error(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def _private_apt(scratch: Path, kind: str, suite: str) -> list[str]:
    """Options that point apt at one suite of the machine's mirror, and away from its own state."""
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    mirrors = _call(*query, cwd=scratch, error=Unavailable).split()
    if not mirrors:
        raise Unavailable("apt knows no Debian mirror; on Debian, run apt-get update")
    for folder in ("lists/partial", "cache", "empty"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "status").touch()
    (scratch / "sources.list").write_text(
        f"{kind} [arch=amd64 signed-by={KEYRING}] {mirrors[0]} {suite} main\n"
    )
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": scratch / "empty",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::status": scratch / "status",
        "Dir::Cache": scratch / "cache",
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    _call("apt-get", *options, "update", "--error-on=any", cwd=scratch, error=Unavailable)
    return options


def _build_bochs(scratch: Path, out: Path) -> None:
    apt = _private_apt(scratch, "deb-src", BOCHS_SUITE)
    download = ("source", "--download-only", "--tar-only", "bochs")
    _call("apt-get", *apt, *download, cwd=scratch, error=Unavailable)
    (tarball,) = scratch.glob("bochs_*.orig.tar.*")
    if hashlib.sha256(tarball.read_bytes()).hexdigest() != BOCHS_SHA256:
        raise RuntimeError(f"{tarball.name} is not the source that {PATCH.name} corrects")
    source = scratch / "source"
    source.mkdir()
    _call("tar", "--strip-components=1", "-xf", tarball, cwd=source)
    _call("patch", "-p1", "--fuzz=0", "-i", PATCH, cwd=source)
    _call("./configure", *CONFIGURE, cwd=source)
    _call("make", f"-j{len(os.sched_getaffinity(0))}", "bochs", cwd=source)
    shutil.copy(source / "bochs", out)


def _unpack_kernel(scratch: Path, out: Path) -> None:
    apt = _private_apt(scratch, "deb", KERNEL_SUITE)
    depends = _call("apt-cache", *apt, "depends", KERNEL_PACKAGE, cwd=scratch, error=Unavailable)
    package = re.findall(r"linux-image-\d\S+", depends)[0]
    _call("apt-get", *apt, "download", package, cwd=scratch, error=Unavailable)
    _call("dpkg-deb", "--extract", next(scratch.glob("*.deb")), "package", cwd=scratch)
    image = next(scratch.glob("package/boot/vmlinuz-*")).read_bytes()

    # Decompressing here spares every boot from doing so at emulated speed. The payload ends with
    # four bytes of length that are no part of the LZ4 stream.
    setup_size = (image[0x1F1] + 1) * 512
    offset, size = struct.unpack_from("<II", image, 0x248)
    (scratch / "vmlinux.lz4").write_bytes(image[setup_size + offset :][: size - 4])
    _call("lz4", "-d", "vmlinux.lz4", out / "vmlinux", cwd=scratch)
    (out / "setup.bin").write_bytes(image[:setup_size])
