"""Serve a model over OpenAI's HTTP protocol, to several clients at once.

It has no TLS: put a proxy in front before you give it another --host.
"""

import argparse
import os
import socket
import sys
from typing import Any

from woqgemm.cli import _answering
from woqgemm.cli._checkpoint_options import plain_notices, quantization_options
from woqgemm.cli._model_options import add_model_arguments, context_of, load, require_counts
from woqgemm.core.names import DTYPES

_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument(
        "--slots", type=int, default=8, metavar="N", help="requests that run at once (default: 8)"
    )
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help=f"tokens of a prompt and its answer (default: {_CONTEXT}, or the model's if less)",
    )
    _answering.add_draft_argument(parser)
    parser.add_argument(
        "--api-key", metavar="KEY", help="that clients must send (default: $WOQGEMM_API_KEY)"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name for the Host and Origin headers, such as a proxy's; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    require_counts(args, "threads", "slots", "context")
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port is {args.port}; it must be from 0 to 65535")
    key = os.environ.get("WOQGEMM_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise ValueError("--api-key or WOQGEMM_API_KEY is empty; give a key, or leave it out")
    try:
        from woqgemm.serving.access import Access
        from woqgemm.serving.app import Server, listening
    except ImportError as error:
        raise ImportError(f"{error}; install woqgemm with its [serve] extra") from None

    ipv6 = ":" in args.host
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    with socket.create_server((args.host, args.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
        with plain_notices():
            server = Server(args.model, _engine(args))
        address, port = listener.getsockname()[:2]
        with listening(Access(server.app, (args.host, address), args.allow_host, key), listener):
            host = f"[{args.host}]" if ipv6 else args.host
            print(f"Serving {args.model} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
            server.work()
    return 0


def _scheduler(args: argparse.Namespace) -> Any:
    from woqgemm.serving.answer import Request

    model, tokenizer = load(args)
    most = context_of(model)
    if args.context and most and args.context > most:
        raise ValueError(f"--context is {args.context}; the model takes {most}")
    context = args.context or min(most or _CONTEXT, _CONTEXT)
    scheduler = _answering.start(args, model, tokenizer, slots=args.slots, context=context)
    try:  # a model that cannot answer is refused now, and not at its first request
        scheduler.complete(Request([0], max_tokens=2))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{args.model} cannot be served: {error}") from error
    if args.slots > 1 and not scheduler.can.batches:
        how = "take turns step by step" if scheduler.slots > 1 else "run one at a time"
        print(
            f"woqgemm: note: this model's requests cannot be batched; they {how}", file=sys.stderr
        )
    return scheduler


def _engine(args: argparse.Namespace) -> Any:
    """A sentence-transformers folder or an encoder embeds, and any other model generates."""
    from woqgemm.checkpoints.config import parse_config
    from woqgemm.checkpoints.source import Source
    from woqgemm.serving.abilities import is_encoder

    source = Source(args.model, args.revision)
    if source.gguf_name is not None or (values := source.read_json("config.json")) is None:
        return _scheduler(args)
    config = parse_config(values)
    if not is_encoder(config) and source.find("modules.json") is None:
        return _scheduler(args)
    return _embedder(args)


def _embedder(args: argparse.Namespace) -> Any:
    import torch

    import woqgemm
    from woqgemm.serving.embeddings import Embedder

    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ImportError(f"{error}; install woqgemm with its [embeddings] extra") from None

    if args.threads:
        torch.set_num_threads(args.threads)
    config = woqgemm.WoqConfig(args.format, precision=args.precision, **quantization_options(args))
    options = {"quantization_config": config}
    options |= {"dtype": getattr(torch, DTYPES[args.dtype])} if args.dtype else {}
    encoder = SentenceTransformer(
        args.model, device="cpu", revision=args.revision, model_kwargs=options
    )
    return Embedder(encoder, args.slots, args.context)
