"""What ran natively in a model's step, what stayed torch's, and why."""

from itertools import groupby
from typing import Any

import torch
from torch import nn

from woqgemm.hf.accelerate import runner_of
from woqgemm.hf.layers import LayerRunner
from woqgemm.program import native
from woqgemm.program.lowering import Executable

_PROBE_TOKENS = 4
_STEP_WORDS = {"experts": "mixture of experts", "append": "append to the cache", "top": "top-k"}


def explain_model(model: nn.Module, rows: int) -> str:
    if rows < 1:
        raise ValueError(f"m is {rows}; it must be 1 or more")
    runners = {
        name: runner for name, module in model.named_modules() if (runner := runner_of(module))
    }
    if not runners:
        return "This model has no list of quantized transformers layers, so torch runs its code.\n"
    if _probe(model, list(runners.values()), rows):
        lines = ["One decoding step:"]
    else:
        lines = ["The model's last call without gradients:"]
    for text, group in groupby(runners, lambda name: _describe(runners[name].last)):
        first, *rest = group
        lines.append(f"  {first}{f' to {rest[-1]}' if rest else ''}: {text}")
    lines.append("The rest, such as the embedding, the rotary tables and the masks, is torch's.")
    return "\n".join(lines) + "\n"


def _probe(model: Any, runners: list[LayerRunner], rows: int) -> bool:
    """Has a decoder of text write a few tokens. Another model would need inputs of its own kind."""
    takes_text = getattr(model, "main_input_name", None) == "input_ids"
    if not takes_text or not model.can_generate() or model.config.is_encoder_decoder:
        return False
    for runner in runners:
        runner.last = None
    prompt = torch.ones((rows, 2), dtype=torch.int64)
    options = {
        "min_new_tokens": _PROBE_TOKENS,
        "max_new_tokens": _PROBE_TOKENS,
        "do_sample": False,
        "use_cache": True,
    }
    model.generate(input_ids=prompt, attention_mask=prompt, **options)
    return True


def _describe(last: Executable | str | None) -> str:
    if not isinstance(last, Executable):
        return "not called" if last is None else f"torch's, because it {last}"
    counts = last.step_counts
    steps = [f"{counts[k]} {_STEP_WORDS.get(k, k)}" for k in native.STEP_KINDS if counts[k]]
    text = f"a native program, whose steps are {', '.join(steps) or 'none'}"
    for reason in dict.fromkeys(last.left_to_torch.values()):
        names = [name for name, own in last.left_to_torch.items() if own == reason]
        text += f"\n    torch runs {', '.join(names)}, because {reason}"
    return text
