"""Load a model, stream its answer to a prompt, and print the speed.

The answer goes to standard output and all else to standard error. Under torchrun the ranks share
the model, and the first one prints.
"""

import argparse
import contextlib
import os
import resource
import sys
from collections.abc import Iterator
from typing import Any

from woqgemm.cli import _answering
from woqgemm.cli._checkpoint_options import plain_notices
from woqgemm.cli._model_options import add_model_arguments, load, require_counts
from woqgemm.core.memory import SHORTER_TEXT, fitting

_NEW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", "-p", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument(
        "--max-new-tokens",
        "-n",
        type=int,
        metavar="N",
        help=f"default: the model's own, or else {_NEW_TOKENS}",
    )
    _answering.add_sampling_arguments(parser)
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: 0)")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    _answering.add_draft_argument(parser)
    parser.add_argument("--compile", action="store_true", help="load the model with compile=True")


def run(args: argparse.Namespace) -> int:
    require_counts(args, "max_new_tokens", "threads")
    _answering.check_sampling_arguments(args, "prompt")
    if args.raw and args.system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out")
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


def _answer(model: Any, tokenizer: Any, args: argparse.Namespace, *, prints: bool) -> None:
    from woqgemm.serving.answer import Request
    from woqgemm.serving.sampling import temperature_settings

    scheduler = _answering.start(args, model, tokenizer, remembers=False)
    prompts = _answering.prompts_of(scheduler)
    if args.raw or (tokenizer.chat_template is None and args.system is None):
        request = Request(prompts.text(args.prompt))
    else:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        chat = prompts.chat([*system, {"role": "user", "content": args.prompt}])
        request = Request(chat.tokens, history=chat.history)
    request.max_tokens = (
        args.max_new_tokens or model.generation_config.max_new_tokens or _NEW_TOKENS
    )
    request.settings, request.seed = temperature_settings(args.temperature), args.seed
    printer = _answering.Printer(request) if prints else None
    with fitting(f"a prompt of {len(request.prompt)} tokens and its answer", SHORTER_TEXT):
        scheduler.complete(request)
    if printer is not None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"{printer.speed()}; peak memory: {peak / 1e6:.0f} MB", file=sys.stderr)
