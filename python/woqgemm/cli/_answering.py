"""What `generate`, `chat` and `serve` share: drafting, and an answer in the terminal."""

import argparse
import sys
import time
import warnings
from typing import TYPE_CHECKING, Any

from woqgemm.cli._model_options import context_of, load

if TYPE_CHECKING:
    from woqgemm.serving.answer import Delta, Request
    from woqgemm.serving.prompts import Prompts
    from woqgemm.serving.scheduler import Scheduler


def add_draft_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        default="context",
        metavar="context|none|MODEL",
        help="where guesses at the next tokens come from: the text so far (the default), nowhere, "
        "or a smaller model with the same tokenizer",
    )


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, help="0 is greedy; default: the model's own")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")


def check_sampling_arguments(args: argparse.Namespace, *texts: str) -> None:
    if args.temperature is not None and not 0 <= args.temperature < float("inf"):
        raise ValueError(f"--temperature is {args.temperature}; it must be 0 or more")
    for name in ("system", *texts):
        require_utf8(f"--{name}", getattr(args, name) or "")


def require_utf8(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not UTF-8, from character {error.start + 1} on") from None


def start(args: argparse.Namespace, model: Any, tokenizer: Any, **options: Any) -> "Scheduler":
    """The options are the scheduler's."""
    from woqgemm.serving.scheduler import Scheduler

    draft = args.draft
    if draft not in ("context", "none"):
        own = dict.fromkeys(("revision", "format", "calibration", "group_size", "asymmetric"))
        own |= {"model": draft, "skip": []}
        draft, its_tokenizer = load(argparse.Namespace(**vars(args) | own))
        theirs, ours = its_tokenizer.get_vocab(), tokenizer.get_vocab()
        if not (theirs.items() <= ours.items() or ours.items() <= theirs.items()):
            raise ValueError(f"--draft {args.draft} has other tokens than {args.model}")
    options = {"context": context_of(model), "draft": draft} | options
    scheduler = Scheduler(model, tokenizer, **options)
    if not isinstance(draft, str) and not scheduler.can.drafts:
        raise ValueError(f"--draft: {args.model} cannot take back a wrong guess")
    if (beams := model.generation_config.num_beams or 1) > 1:
        warnings.warn(f"{args.model} asks for {beams} beams; a stream has one", stacklevel=1)
    return scheduler


def prompts_of(scheduler: "Scheduler") -> "Prompts":
    from woqgemm.serving.prompts import Prompts

    size = scheduler.model.config.get_text_config().vocab_size
    return Prompts(scheduler.tokenizer, size, scheduler.context)


class Printer:
    """Streams an answer to standard output, and its reasoning to standard error."""

    def __init__(self, request: "Request") -> None:
        from woqgemm.serving.forms import Parts

        self.parts = Parts()
        self._request, request.emit = request, self._print
        self._times = [time.perf_counter()]

    def _print(self, delta: "Delta") -> None:
        self._times.append(time.perf_counter())
        ends_reasoning = self.parts.reasoning and delta.parts.content and not self.parts.content
        if delta.parts.reasoning or ends_reasoning:
            print(
                delta.parts.reasoning,
                end="\n\n" * bool(ends_reasoning),
                file=sys.stderr,
                flush=True,
            )
        print(delta.parts.content, end="\n" if delta.finish_reason else "", flush=True)
        self.parts.extend(delta.parts)

    def speed(self) -> str:
        start, first, *_ = times = self._times
        count, request = len(times) - 1, self._request
        rate = f" at {(count - 1) / (times[-1] - first):.1f} tokens/s" if count > 1 else ""
        cached = f" ({request.cached_tokens} cached)" if request.cached_tokens else ""
        return (
            f"prompt: {len(request.prompt)} tokens{cached}, "
            f"first token after {first - start:.2f} s; answer: {count} tokens{rate}"
        )
