"""`woqgemm bench --model`: who races, and on which file."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from woqgemm.bench.model.race import Entrant, describe, prepared, race
from woqgemm.bench.model.request import SENTENCES, Request
from woqgemm.bench.model.shapes import SHAPES
from woqgemm.core.names import DTYPES
from woqgemm.measuring.timing import Unavailable, interleave

PEERS = ("ggml", "inductor", "dense")
# What llama.cpp runs beside a format that it does not have.
_NEAREST = {"int8": "q8_0", "int4": "q4_0", "nf4": "q4_0", "mxfp4": "q4_0"}


def _check(args: argparse.Namespace) -> None:
    for name in ("layers", "prompt_tokens", "clients", "ranks"):
        least = 2 if name in ("clients", "ranks") else 1
        if (value := getattr(args, name)) is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; it must be {least} or more")
    for name in ("layers", "save"):
        if getattr(args, name) and args.model.lower() not in SHAPES:
            raise ValueError(f"--{name} is for the seeded models: {', '.join(SHAPES)}")
    if args.compile and args.clients:
        raise ValueError("--clients cannot be combined with --compile")
    if args.clients and args.ranks:
        raise ValueError("--clients cannot be combined with --ranks")
    if others := set(args.peers) - {"all", "none", *PEERS}:
        raise ValueError(f"{min(others)} runs no whole model; these do: {', '.join(PEERS)}")


def _describe_model(args: argparse.Namespace) -> tuple[dict[str, Any], Path | None, bool]:
    """Its config, its GGUF file if it is one, and whether it decodes."""
    if shape := SHAPES.get(args.model.lower()):
        layers = {"num_hidden_layers": args.layers} if args.layers else {}
        return shape.config | layers, None, True
    import transformers

    from woqgemm.checkpoints.reader import open_checkpoint
    from woqgemm.checkpoints.source import Source

    source = Source(args.model, None)
    stored = open_checkpoint(source).config
    config = transformers.AutoConfig.for_model(**stored).get_text_config()
    if config.is_encoder_decoder:
        raise ValueError(f"{args.model} has both an encoder and a decoder; one alone is timed")
    encodes = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    names = ("vocab_size", "max_position_embeddings")  # which some configs hold under other names
    known = {name: getattr(config, name, None) for name in names}
    gguf = source.find(source.gguf_name) if source.gguf_name else None
    return config.to_dict() | known, gguf, not encodes


def _with_files(request: Request, peers: list[str], folder: Path) -> Request:
    """Writes the seeded file that we need, or llama.cpp does. In a GGUF type, both read it."""
    from woqgemm.bench.model import seeded
    from woqgemm.bench.model.llama_cpp import find_shim

    file_types = seeded.file_types(request.config)
    file_type = request.format or (
        SHAPES[request.model.lower()].file_type if request.is_seeded else "int8"
    )
    file_type = file_type if file_type in file_types else _NEAREST.get(file_type, file_type)
    if request.is_seeded and file_type not in file_types:
        known = ", ".join(dict.fromkeys([*file_types, *_NEAREST]))
        raise ValueError(f"--format is {request.format}; a seeded model takes {known}")
    path = folder / f"seeded-{file_type}.gguf"
    if request.is_seeded:
        try:
            seeded.write_gguf(path, request.config, file_type)
        except Unavailable as error:
            raise ValueError(f"{request.model} cannot be {file_type}: {error}") from None
        format = None if request.format == file_type else request.format
        return replace(request, model=str(path), gguf=path, format=format)
    if request.gguf is not None or "ggml" not in peers or not request.decodes:
        return request
    try:
        find_shim(request.peers_dir)
        if file_type not in file_types:
            raise Unavailable(f"it has nothing like {request.format}")
        seeded.write_gguf(path, request.config, file_type)
    except Unavailable as error:
        print(f"MISSING llama.cpp: {error}", flush=True)
        return request
    return replace(request, gguf=path)


def _entrants(
    request: Request, args: argparse.Namespace, peers: list[str], folder: Path
) -> Iterator[Entrant]:
    many = replace(request, batch=args.clients or request.batch)
    for precision in args.precision or [None]:
        name = "woqgemm" if precision is None else f"woqgemm {precision}"
        one, all_at_once = (replace(r, precision=precision) for r in (request, many))
        if args.clients:
            yield Entrant(f"{name}, 1 client", "served.Served", one)
            yield Entrant(f"{name}, {args.clients} clients", "served.Served", all_at_once)
            continue
        yield Entrant(name, "torch_models.Ours", one, (False,))
        if args.compile:
            yield Entrant(f"{name}, compile=True", "torch_models.Ours", one, (True,))
        if args.ranks:
            meeting = (folder / f"ranks-{precision}",)
            yield Entrant(
                f"{name}, {args.ranks} ranks", "torch_models.Rank", one, meeting, args.ranks
            )
    if "ggml" in peers and request.gguf is not None:
        # Which attention and which layout are the faster depends on the CPU and on the phase.
        for flash, repack in itertools.product((True, False), repeat=2):
            name = "llama.cpp" + ", no flash" * (not flash) + ", no repacking" * (not repack)
            yield Entrant(name, "llama_cpp.LlamaCpp", many, (flash, repack))
    if "inductor" in peers and request.decodes and not args.clients:
        yield Entrant("torchao, Inductor", "torch_models.Torchao", request)
    for dtype in dict.fromkeys((request.dtype or "bfloat16", "bfloat16", "float32")):
        if "dense" in peers:
            yield Entrant(f"{dtype}, eager", "torch_models.Float", many, (dtype, False))
        if "inductor" in peers and not request.decodes:
            yield Entrant(f"{dtype}, Inductor", "torch_models.Float", many, (dtype, True))


def _read_limit(threads: int) -> float | None:
    """Bytes a second, from memory."""
    from woqgemm.measuring.limits import Probes, last_cache_bytes

    try:
        timer = Probes(2 * last_cache_bytes()).read(threads)
    except Unavailable:
        return None
    interleave([timer], 0.3, 9)
    return 1 / statistics.median(timer.samples)


def _save(request: Request, path: Path) -> None:
    """Written beside its place and then moved, so that half a file is never left there."""
    if path.suffix != ".gguf" or not path.parent.is_dir():
        raise ValueError(f"--save is {path}; it must be a .gguf in a folder that exists")
    with tempfile.TemporaryDirectory(prefix=".woqgemm-", dir=path.parent) as folder:
        request = _with_files(request, [], Path(folder))
        if request.format is not None:
            raise ValueError(f"--format is {request.format}; --save needs one of GGUF's types")
        Path(request.model).replace(path)
    print(f"Wrote {path}: {path.stat().st_size / 1e6:.0f} MB")


def run(args: argparse.Namespace) -> int:
    _check(args)
    import torch

    from woqgemm.checkpoints import require_extra

    require_extra()
    peers = [peer for peer in PEERS if {peer, "all"} & set(args.peers)]
    config, gguf, decodes = _describe_model(args)
    if not decodes and (args.clients or args.ranks):
        raise ValueError(f"{args.model} is an encoder; --clients and --ranks are for decoders")
    formats = [None] if gguf else args.format or [None]  # a file is timed as it is
    if args.save and len(formats) > 1:
        raise ValueError("--save writes one file, so it takes one --format")
    for format, threads in itertools.product(formats, args.threads or [torch.get_num_threads()]):
        request = Request(
            model=args.model,
            config=config,
            is_seeded=args.model.lower() in SHAPES,
            gguf=gguf,
            format=format,
            group_size="auto" if args.group_size is None else args.group_size or None,
            dtype=args.dtype and DTYPES[args.dtype],
            precision=None,
            threads=threads,
            prompt_tokens=args.prompt_tokens or (512 if decodes else 64),
            peers_dir=args.peers_dir,
            batch=1 if decodes else SENTENCES,
            decodes=decodes,
        )
        if args.save:
            _save(request, args.save)
            break
        if request.capacity > (context := config["max_position_embeddings"] or request.capacity):
            raise ValueError(
                f"the prompt and the answer need {request.capacity} tokens; the model takes "
                f"{context}, so lower --prompt-tokens"
            )
        if threads < (args.ranks or 1):
            raise ValueError(f"--ranks is {args.ranks}; there are only {threads} threads to share")
        with tempfile.TemporaryDirectory(prefix="woqgemm-") as folder:
            request = _with_files(request, peers, Path(folder))
            with prepared(list(_entrants(request, args, peers, Path(folder)))) as entrants:
                race(entrants, args.min_rounds)
                limit = _read_limit(threads) if decodes else None
                table = describe(entrants, limit)
        facts = [args.model, *filter(None, (format, request.dtype)), f"{threads} threads"]
        facts += [f"{config['num_hidden_layers']} layers"] if args.layers else []
        facts += [f"{request.batch} x {request.prompt_tokens} tokens", f"{args.min_rounds} rounds"]
        facts += [f"read limit {limit / 1e9:.1f} GB/s"] if limit else []
        print(", ".join(facts), *table, sep="\n", flush=True)
    return 0
