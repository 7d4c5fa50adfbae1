"""Writes the library's kernels, and the list of them that CMake reads."""

import argparse
from pathlib import Path

from .engines import ENGINES, ISA_NAMES, ISAS, Isa
from .formats import FORMATS
from .render import render, render_engine
from .streams import render_streams, streamed_formats


def library_sources(last_isa: str) -> dict[str, tuple[str, Isa | None]]:
    """The text of each file, and the ISA that it is compiled for."""
    isas = [isa for isa in ISAS.values() if isa.id <= ISA_NAMES.index(last_isa)]
    engines = [engine for engine in ENGINES if engine.isa in isas]
    tables = render(
        "units/tables.h.jinja", formats=FORMATS.values(), isa_names=ISA_NAMES, engines=ENGINES
    )
    streams = {engine: rows for engine in engines if (rows := streamed_formats(engine))}
    registry = render("units/registry.cpp.jinja", isas=isas, engines=engines, streams=streams)
    sources: dict[str, tuple[str, Isa | None]] = {
        "tables.h": (tables, None),
        "registry.cpp": (registry, None),
    }
    for isa in isas:
        if isa.name in (isa.data_isa, isa.widen_isa):
            sources[f"{isa.name}_data.cpp"] = (render("units/data.cpp.jinja", isa=isa), isa)
    for engine in engines:
        text = render_engine(engine, f"woq::kernel::{engine.name}")
        sources[f"{engine.name}.cpp"] = (text, engine.isa)
    for engine in streams:
        sources[f"{engine.name}_stream.cpp"] = (render_streams(engine), engine.isa)
    return sources


def _write_if_changed(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--x86", action="store_true", help="add the x86-64 engines")
    parser.add_argument(
        "--last-isa", choices=ISA_NAMES, default=ISA_NAMES[-1], help="leave out those after it"
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for name, (text, isa) in library_sources(args.last_isa if args.x86 else "portable").items():
        _write_if_changed(args.out / name, text)
        flags = " ".join(isa.compile_flags) if isa else ""
        lines.append(f"woq_add_generated({name} {flags})\n")
    _write_if_changed(args.out / "sources.cmake", "".join(lines))


if __name__ == "__main__":
    main()
