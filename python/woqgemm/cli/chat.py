"""Talk with a model in the terminal. Each turn reads only what is new.

A line is a message, and one that ends in a backslash goes on in the next. /clear starts anew,
Ctrl-C cuts an answer short, and Ctrl-D or /exit ends the chat.
"""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

from woqgemm.cli import _answering
from woqgemm.cli._checkpoint_options import plain_notices
from woqgemm.cli._model_options import add_model_arguments, load, require_counts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--max-new-tokens", "-n", type=int, metavar="N", help="in each answer")
    _answering.add_sampling_arguments(parser)
    parser.add_argument("--seed", type=int, help="for sampling (default: a random one)")
    _answering.add_draft_argument(parser)


def run(args: argparse.Namespace) -> int:
    require_counts(args, "max_new_tokens", "threads")
    _answering.check_sampling_arguments(args)
    with plain_notices():
        scheduler = _answering.start(args, *load(args))
        prompts = _answering.prompts_of(scheduler)
        prompts.template(None)
        opening = [] if args.system is None else [{"role": "system", "content": args.system}]
        messages = opening
        for line in _lines():
            if line == "/exit":
                break
            if line == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                _answering.require_utf8("the message", line)
                messages = [*asked, _answer(scheduler, prompts, asked, args)]
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"woqgemm: error: {error}; /clear starts anew", file=sys.stderr)
    return 0


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " * is_terminal)
            while line.endswith("\\"):
                line = f"{line[:-1]}\n{input('  ' * is_terminal)}"
            if line.strip():
                yield line.strip()


def _answer(
    scheduler: Any, prompts: Any, messages: list[dict[str, str]], args: argparse.Namespace
) -> dict[str, str]:
    from woqgemm.serving.answer import Request
    from woqgemm.serving.sampling import temperature_settings

    chat = prompts.chat(messages)
    request = Request(
        chat.tokens,
        max_tokens=args.max_new_tokens,
        settings=temperature_settings(args.temperature),
        seed=args.seed,
        parser=prompts.parser(chat),
        history=chat.history,
    )
    printer = _answering.Printer(request)
    with _cancelled_by_interrupt(request):
        scheduler.complete(request)
    print("" if request.is_cancelled else printer.speed(), file=sys.stderr)
    return {"role": "assistant", "content": printer.parts.content}


@contextlib.contextmanager
def _cancelled_by_interrupt(request: Any) -> Iterator[None]:
    """The step is finished first, so that the cache is still of use."""
    previous = signal.signal(signal.SIGINT, lambda *_: setattr(request, "is_cancelled", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
