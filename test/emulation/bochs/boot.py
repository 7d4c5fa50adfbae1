"""Boots the emulator once for a list of programs, and collects what each of them did."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import image
from .install import HERE, install

SETTINGS = f"""\
cpu: model=sapphire_rapids, ips=50000000, reset_on_triple_fault=0
memory: guest={image.MEMORY_MIB}, host={image.MEMORY_MIB}
romimage: file=rom.bin
vgaromimage: file=video.bin
optramimage1: file=memory.bin, address={image.BASE:#x}
display_library: nogui
clock: sync=none, time0=1700000000
com1: enabled=1, mode=file, dev=console.log
port_e9_hack: enabled=1
speaker: enabled=0
log: bochs.log
panic: action=fatal
info: action=ignore
"""

# Bochs insists on a video ROM, which nothing calls: a signature, one block, and a checksum of 0.
VIDEO_ROM = b"\x55\xaa\x01".ljust(512, b"\0")


@dataclass(frozen=True)
class Program:
    """A statically linked executable. Its environment is `env` and nothing else."""

    path: Path | str
    args: Sequence[object] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    status: int  # the exit status, or minus the signal that ended the program
    output: str  # standard output and standard error


def run(programs: Sequence[Program], *, timeout: float = 600) -> list[Result]:
    """Runs the programs in order on one emulated CPU. `timeout` is in the host's seconds.

    Raises Unavailable if the emulator cannot be had, and RuntimeError if it stops early.
    """
    installed = install()
    kernel = installed.kernel.read_bytes()
    with tempfile.TemporaryDirectory(prefix="woqgemm-bochs-") as name:
        folder = Path(name)
        archive = _archive(_build_init(folder), programs)
        memory = image.memory_image(kernel, installed.setup.read_bytes(), archive)
        (folder / "memory.bin").write_bytes(memory)
        (folder / "video.bin").write_bytes(VIDEO_ROM)
        (folder / "bochsrc").write_text(SETTINGS)
        _build_rom(folder, image.entry_point(kernel))

        # The exit status of Bochs is 1 whatever happened, so only the marks of init.cpp count.
        ending = "stopped"
        with open(folder / "output.log", "wb") as output:
            try:
                subprocess.run(
                    [installed.bochs, "-q", "-f", "bochsrc"],
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=timeout,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                ending = f"was killed after {timeout:g} s"
        jobs = re.findall(
            r"(?s)\x1ebegin\x1e(.*?)\x1eend (-?\d+)\x1e", _read(folder / "output.log")
        )
        if len(jobs) != len(programs):
            logs = (f"--- {log.name}\n{_read(log)[-3000:]}" for log in sorted(folder.glob("*.log")))
            raise RuntimeError(
                f"the emulator {ending} with {len(jobs)} of {len(programs)} programs done\n"
                + "\n".join(logs)
            )
    return [Result(int(status), text) for text, status in jobs]


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _strings(items: Iterable[object]) -> bytes:
    return b"".join(os.fsencode(str(item)) + b"\0" for item in items)


def _archive(init: bytes, programs: Sequence[Program]) -> bytes:
    files = {"init": init}
    links = {}
    stored: dict[Path, str] = {}  # a program that runs many times is stored once
    for i, program in enumerate(programs):
        path = Path(program.path).resolve()
        if path not in stored:
            stored[path] = f"bin/{len(stored)}"
            files[stored[path]] = path.read_bytes()
        links[f"jobs/{i}/program"] = "/" + stored[path]
        files[f"jobs/{i}/arguments"] = _strings([path.name, *program.args])
        files[f"jobs/{i}/environment"] = _strings(f"{k}={v}" for k, v in program.env.items())
    return image.root_archive(files, links)


def _build_init(folder: Path) -> bytes:
    command = ["c++", "-std=c++17", "-O1", "-static", "-s", str(HERE / "init.cpp"), "-o", "init"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "init").read_bytes()


def _build_rom(folder: Path, entry: int) -> None:
    symbols = [f"--defsym=KERNEL_ENTRY={entry}", f"--defsym=BOOT_PARAMS={image.BOOT_PARAMS}"]
    subprocess.run(["as", *symbols, str(HERE / "rom.S"), "-o", "rom.o"], cwd=folder, check=True)
    flatten = ["objcopy", "-O", "binary", "-j", ".text", "rom.o", "rom.bin"]
    subprocess.run(flatten, cwd=folder, check=True)
