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

from woqgemm.cli._checkpoint_options import plain_notices
from woqgemm.cli._model_options import add_model_arguments, context_of, load, require_counts

# Beyond these, dividing fp32 scores by a temperature overflows, and changes no token's chance.
_COLDEST, _HOTTEST = 1e-5, 1e30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", "-p", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument("--max-new-tokens", "-n", type=int, default=256, metavar="N")
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--compile", action="store_true", help="compile the layers that have no fused form"
    )


def run(args: argparse.Namespace) -> int:
    require_counts(args, "max_new_tokens", "threads")
    if not 0 <= args.temperature < float("inf"):
        raise ValueError(f"--temperature is {args.temperature}; it must be 0 or more")
    try:
        args.prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"--prompt is not UTF-8, from character {error.start + 1} on") from None

    with plain_notices(), _ranks() as group:
        model, tokenizer = load(args, compile=args.compile, process_group=group)
        _answer(model, tokenizer, args, prints=group is None or group.rank() == 0)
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


def _answer(model: Any, tokenizer: Any, args: argparse.Namespace, *, prints: bool) -> None:
    import torch
    import transformers

    prompt = _encode(tokenizer, args)
    length = prompt.shape[1]
    context = context_of(model)
    room = args.max_new_tokens if context is None else context - length
    if length == 0 or room < 1:
        limit = f"; the model takes 1 to {context - 1}" if context else ""
        raise ValueError(f"the prompt has {length} tokens{limit}")
    options: dict[str, Any] = {
        "do_sample": args.temperature >= _COLDEST,
        "num_beams": 1,
        "num_return_sequences": 1,
    }
    if options["do_sample"]:
        options["temperature"] = min(args.temperature, _HOTTEST)
    count = min(args.max_new_tokens, room)

    def generate(tokens: Any, most: int, streamer: Any = None) -> None:
        mask = torch.ones_like(tokens)
        model.generate(
            tokens, attention_mask=mask, max_new_tokens=most, streamer=streamer, **options
        )

    if args.compile:  # before the clock starts. A short prompt makes the graphs for any other
        generate(prompt[:, :7], min(count, 2))
    clock = _Clock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    torch.manual_seed(args.seed % 2**63)  # ranks must draw the same tokens
    generate(prompt, count, clock if prints else None)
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
