"""Serve a model over OpenAI's HTTP protocol, with streaming and continuous batching.

It has no authentication and no TLS: put a proxy in front before you give it another --host.
"""

import argparse
import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from typing import Any

from woqgemm.cli._checkpoint_options import plain_notices
from woqgemm.cli._model_options import add_model_arguments, context_of, load, require_counts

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


def run(args: argparse.Namespace) -> int:
    require_counts(args, "threads", "slots", "context")
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port is {args.port}; it must be from 0 to 65535")
    try:
        import uvicorn

        from woqgemm.integrations.serving.app import Server
        from woqgemm.integrations.serving.batching import Batcher
    except ImportError as error:
        raise ImportError(f"{error}; install woqgemm with its [serve] extra") from None

    ipv6 = ":" in args.host
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    with socket.create_server((args.host, args.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
        # OpenMP keeps a team for each thread that has used it, and stops spinning between regions
        # once the teams outnumber the CPUs. So the model loads on a thread that then ends.
        with plain_notices(), ThreadPoolExecutor(1) as loader:
            model, tokenizer = loader.submit(load, args).result()
        if model.config.is_encoder_decoder:
            raise ValueError(f"{args.model} has an encoder; only decoders can be served")
        most = context_of(model)
        if args.context and most and args.context > most:
            raise ValueError(f"--context is {args.context}; the model takes {most}")
        context = args.context or min(most or _CONTEXT, _CONTEXT)
        with closing(Batcher(model, args.slots, context)) as batcher:
            app = Server(args.model, model, tokenizer, batcher).app
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
            host = f"[{args.host}]" if ipv6 else args.host

            async def serve() -> None:
                await _try_out(batcher, args.model)
                address = f"http://{host}:{listener.getsockname()[1]}/v1"
                print(f"Serving {args.model} at {address}", file=sys.stderr, flush=True)
                await uvicorn.Server(config).serve([listener])

            asyncio.run(serve())
    return 0


async def _try_out(batcher: Any, name: str) -> None:
    """A model that continuous batching cannot run is refused now, and not at its first request."""
    from woqgemm.integrations.serving.sampling import Sampler

    try:
        async with aclosing(batcher.tokens(Sampler([0], temperature=0), 2)) as tokens:
            async for _ in tokens:
                pass
    except RuntimeError as error:
        raise ValueError(f"{name} cannot be served; {error}") from None
