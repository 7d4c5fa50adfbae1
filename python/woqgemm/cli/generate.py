"""Load a model, stream its answer to a prompt, and print the speed.

The answer goes to standard output and all else to standard error. Under torchrun the ranks share
the model, and the first one prints.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from woqgemm.cli._checkpoint_options import (
    add_checkpoint_arguments,
    plain_notices,
    quantization_options,
)
from woqgemm.names import DEFAULT_GROUP_SIZES, DTYPES, PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--prompt", "-p", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=DEFAULT_GROUP_SIZES,
        help="default: the checkpoint's own, or int8 for a float one",
    )
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, default="auto")
    parser.add_argument(
        "--dtype", type=str.lower, choices=DTYPES, help="of activations; default: the checkpoint's"
    )
    parser.add_argument("--max-new-tokens", "-n", type=int, default=256, metavar="N")
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--threads", type=int, metavar="N", help="default: torch's own count")
    parser.add_argument(
        "--compile", action="store_true", help="start later, and spend less time on each token"
    )


def run(args: argparse.Namespace) -> int:
    for name in ("max_new_tokens", "threads"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; it must be 1 or more")
    if not 0 <= args.temperature < float("inf"):
        raise ValueError(f"--temperature is {args.temperature}; it must be 0 or more")

    import torch

    from woqgemm.integrations.pretrained import from_pretrained

    if args.threads:
        torch.set_num_threads(args.threads)
    with plain_notices(), _ranks() as group:
        model = from_pretrained(
            args.model,
            args.format,
            precision=args.precision,
            dtype=getattr(torch, DTYPES[args.dtype]) if args.dtype else None,
            revision=args.revision,
            process_group=group,
            **quantization_options(args),
        )
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise ValueError(f"{args.model} is a {type(model).__name__}, which cannot answer text")
        _answer(model, args, prints=group is None or group.rank() == 0)
    return 0


@contextlib.contextmanager
def _ranks() -> Iterator[Any]:
    import torch.distributed as dist

    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield None
        return
    dist.init_process_group("gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def _encode(tokenizer: Any, args: argparse.Namespace) -> Any:
    if args.raw or tokenizer.chat_template is None:
        return tokenizer(args.prompt, return_tensors="pt")["input_ids"]
    chat = [{"role": "user", "content": args.prompt}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return encoded["input_ids"]


class _Clock:
    """A streamer that notes when each token comes, and passes it on."""

    def __init__(self, printer: Any) -> None:
        self.printer = printer
        self.times: list[float] = []  # the first is the prompt's

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        self.printer.put(tokens)

    def end(self) -> None:
        self.printer.end()


def _answer(model: Any, args: argparse.Namespace, *, prints: bool) -> None:
    import torch
    import transformers

    from woqgemm.checkpoints.source import Source
    from woqgemm.checkpoints.tokenizer import load_tokenizer
    from woqgemm.models import decode, decode_llama

    tokenizer = load_tokenizer(Source(args.model, args.revision), model.config)
    prompt = _encode(tokenizer, args)
    length = prompt.shape[1]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    room = args.max_new_tokens if context is None else context - length
    if length == 0 or room < 1:
        limit = f"; the model takes 1 to {context - 1}" if context else ""
        raise ValueError(f"the prompt has {length} tokens{limit}")
    count = min(args.max_new_tokens, room)
    decoder = None
    if decode_llama.fits(model, length + count):
        decoder = decode.decoder_for(model, length + count, compile=args.compile)
        if args.compile:  # before the clock starts
            decoder.start(prompt, length + count)
    elif args.compile and prints:
        print("--compile is ignored: this model runs through model.generate", file=sys.stderr)
    clock = _Clock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    torch.manual_seed(args.seed % 2**63)  # ranks must draw the same tokens
    decode.generate(
        model,
        prompt,
        count,
        temperature=args.temperature,
        streamer=clock if prints else None,
        decoder=decoder,
    )
    if prints:
        print(_speed(length, clock.times), file=sys.stderr)


def _speed(prompt_length: int, times: list[float]) -> str:
    import resource

    start, first, count = times[0], times[1], len(times) - 1
    rate = f" at {(count - 1) / (times[-1] - first):.1f} tokens/s" if count > 1 else ""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"prompt: {prompt_length} tokens, first token after {first - start:.2f} s; "
        f"answer: {count} tokens{rate}; peak memory: {peak / 1e6:.0f} MB"
    )
