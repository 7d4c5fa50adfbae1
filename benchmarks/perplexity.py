"""Prints a model's perplexity in float, and for each weight format and precision.

The text is the part of the Python Language Reference that the standard library carries as
`pydoc_data.topics` (copyright the Python Software Foundation, under the PSF License).
Calibration gets a text of another kind, that licence.
"""

import argparse
import hashlib
import math
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import woqgemm

# The topics that are mostly prose.
TOPICS = ("objects", "execmodel", "types", "specialnames")
WEIGHTS: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "4bit": {"format": "4bit"},
    "4bit, calibrated": {"format": "4bit", "calibration": True},
    "int4": {"format": "int4"},
    "int4, groups of 32, zero points": {"format": "int4", "group_size": 32, "symmetric": False},
    "mxfp4": {"format": "mxfp4"},
    "nf4": {"format": "nf4"},
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# With fp32 activations a row shows its precision alone, and "auto" would be "exact".
ARITHMETIC = {"exact": "fp32", "bf16": "fp32", "int16": "fp32", "int8": "fp32", "auto": "bf16"}
CALIBRATION_TOKENS = 512


def log_probabilities(model: Any, windows: Tensor) -> Iterator[Tensor]:
    """For each window, of the token after each but the last."""
    for window in windows:
        yield model(window[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)


def bits_a_parameter(model: Any, count: int) -> float:
    """Packed weights at their size in memory, and the other parameters at 16 bits."""
    layers = [layer for layer in model.modules() if isinstance(layer, woqgemm.WoqLinear)]
    packed = {layer.packed_weight.data.data_ptr(): layer.packed_weight for layer in layers}
    rest = count - sum(weight.shape.numel() for weight in packed.values())
    return (8 * sum(weight.data.nbytes for weight in packed.values()) + 16 * rest) / count


def calibration_text(tokenizer: Any) -> str:
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8")
    tokens = tokenizer(" ".join(licence.split()), add_special_tokens=False, verbose=False).input_ids
    return tokenizer.decode(tokens[:CALIBRATION_TOKENS])


def print_row(label: str, found: Iterator[Tensor], baseline: list[Tensor], windows: Tensor) -> None:
    loss = divergence = agreements = 0.0
    for ours, theirs, window in zip(found, baseline, windows, strict=True):
        loss -= float(ours.gather(1, window[1:, None]).sum())
        divergence += float((theirs.exp() * (theirs - ours)).sum())
        agreements += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
    count = windows[:, 1:].numel()
    figures = f"{math.exp(loss / count):.2f} | {divergence / count:.5f} | {agreements / count:.1%}"
    print(f"| {label} | {figures} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS, metavar="NAME")
    parser.add_argument("--precisions", nargs="+", choices=ARITHMETIC, default=ARITHMETIC)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, verbose=False).input_ids
    count = args.windows * args.window_tokens
    if args.windows < 1 or args.window_tokens < 2 or count > len(tokens):
        parser.error(f"give 1 or more windows of 2 or more tokens; the text has {len(tokens)}")
    windows = torch.tensor(tokens[:count]).view(args.windows, -1)
    digest = hashlib.sha256(tokenizer.decode(tokens[:count]).encode()).hexdigest()[:12]
    print(
        f"{args.model}; {count} tokens from Python {platform.python_version()}, sha256 {digest}\n"
    )
    print(
        "| weights | bits | activations | precision | perplexity | KL divergence | same top token |"
    )
    print("|---|---:|---|---|---:|---:|---:|")

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    baseline = list(log_probabilities(model, windows))
    parameters = model.num_parameters()
    print_row("float | | fp32 |", iter(baseline), baseline, windows)
    for name in args.weights:
        options = WEIGHTS[name]
        if "calibration" in options:
            options = options | {"calibration": calibration_text(tokenizer)}
        for precision in args.precisions:
            activations = ARITHMETIC[precision]
            model = woqgemm.from_pretrained(
                args.model, precision=precision, dtype=DTYPES[activations], **options
            )
            bits = bits_a_parameter(model, parameters)
            label = f"{name} | {bits:.2f} | {activations} | `{precision}`"
            print_row(label, log_probabilities(model, windows), baseline, windows)


if __name__ == "__main__":
    main()
