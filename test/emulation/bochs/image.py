"""Lays out guest memory as Linux's 64-bit boot protocol wants it (Documentation/x86/boot.rst)."""

import stat
import struct
from collections.abc import Iterator, Mapping

MEMORY_MIB = 256

# Physical addresses. The kernel's segments say where they go: from 16 MiB up.
BASE = 0x100000
BOOT_PARAMS = BASE
COMMAND_LINE = BASE + 0x1000
PAGE = 0x1000

# The kernel unpacks the archive, so it is in memory twice.
MAX_ARCHIVE_BYTES = 64 << 20

KERNEL_OPTIONS = (
    # There is no firmware, and one CPU.
    "acpi=off pci=off noapic nolapic",
    # Fast short `rep movsb`: the kernel crashes on Bochs when it patches memmove to use it.
    "clearcpuid=580",
    # These cost only time.
    "mitigations=off cryptomgr.notests init_on_alloc=0",
    # A panic restarts by a triple fault, which ends the emulator.
    "panic=-1 reboot=triple",
    "quiet console=ttyS0,115200",
)


def entry_point(kernel: bytes) -> int:
    return int(struct.unpack_from("<Q", kernel, 24)[0])


def memory_image(kernel: bytes, setup: bytes, archive: bytes) -> bytes:
    """The contents of memory from BASE on."""
    if len(archive) > MAX_ARCHIVE_BYTES:
        raise ValueError(f"the programs take {len(archive)} bytes; {MAX_ARCHIVE_BYTES} fit")
    parts = list(_segments(kernel))
    kernel_end = max(address + len(data) for address, data in parts)
    archive_address = (kernel_end // PAGE + 1024) * PAGE  # with room for early page tables
    parts += [
        (BOOT_PARAMS, _boot_params(setup, archive_address, len(archive))),
        (COMMAND_LINE, " ".join(KERNEL_OPTIONS).encode()),
        (archive_address, archive),
    ]
    image = bytearray(archive_address + len(archive) - BASE)
    for address, data in parts:
        image[address - BASE : address - BASE + len(data)] = data
    return bytes(image)


def root_archive(files: Mapping[str, bytes], links: Mapping[str, str]) -> bytes:
    """The root file system, as a cpio archive in the `newc` format."""
    folders = {"dev", "proc", "sys", "tmp"}
    for name in (*files, *links):
        folders.update(name[:i] for i, c in enumerate(name) if c == "/")
    entries = [_entry(name, stat.S_IFDIR) for name in sorted(folders)]
    entries.append(_entry("dev/console", stat.S_IFCHR, device=(5, 1)))
    entries += [_entry(name, stat.S_IFREG, data) for name, data in files.items()]
    entries += [_entry(name, stat.S_IFLNK, target.encode()) for name, target in links.items()]
    entries.append(_entry("TRAILER!!!", 0))
    return b"".join(entries)


def _entry(name: str, kind: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    path = name.encode() + b"\0"
    # inode, mode, user, group, links, time, size, its device, the device it is, name size, checksum
    fields = (0, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, *device, len(path), 0)
    header = b"070701" + "".join(f"{field:08x}" for field in fields).encode() + path
    return b"".join(part + bytes(-len(part) % 4) for part in (header, data))


def _segments(elf: bytes) -> Iterator[tuple[int, bytes]]:
    (table,) = struct.unpack_from("<Q", elf, 32)
    stride, count = struct.unpack_from("<HH", elf, 54)
    for header in range(table, table + stride * count, stride):
        kind, _, offset, _, address, stored, size = struct.unpack_from("<IIQQQQQ", elf, header)
        if kind == 1:  # PT_LOAD
            yield address, elf[offset : offset + stored].ljust(size, b"\0")


def _boot_params(setup: bytes, archive_address: int, archive_size: int) -> bytes:
    params = bytearray(PAGE)
    header = slice(0x1F1, 0x202 + setup[0x201])
    params[header] = setup[header]
    params[0x210] = 0xFF  # type_of_loader: none that is registered
    struct.pack_into("<II", params, 0x218, archive_address, archive_size)
    struct.pack_into("<I", params, 0x228, COMMAND_LINE)
    usable = [(0, 0x9F000), (BASE, (MEMORY_MIB << 20) - BASE)]
    params[0x1E8] = len(usable)
    for i, (start, size) in enumerate(usable):
        struct.pack_into("<QQI", params, 0x2D0 + 20 * i, start, size, 1)  # the E820 table
    return bytes(params)
