"""The arguments that `generate` and `serve` share, and the model that they name."""

import argparse
from typing import Any

from woqgemm.cli._checkpoint_options import add_checkpoint_arguments, quantization_options
from woqgemm.core.names import DEFAULT_GROUP_SIZES, DTYPES, MODEL_PRECISION, PRECISIONS, RECIPE


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=(RECIPE, *DEFAULT_GROUP_SIZES),
        metavar="FORMAT",
        help="one of %(choices)s; by default a quantized checkpoint's own, or else int8",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        help=f"what a product may round; default: a saved model's own, or else {MODEL_PRECISION}",
    )
    parser.add_argument(
        "--dtype", type=str.lower, choices=DTYPES, help="of activations; default: the checkpoint's"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: torch's own count")


def require_counts(args: argparse.Namespace, *names: str) -> None:
    for name in names:
        if (value := getattr(args, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; it must be 1 or more")


def load(args: argparse.Namespace, **options: Any) -> tuple[Any, Any]:
    """A model that answers text, and its tokenizer. The options are `from_pretrained`'s."""
    import torch

    import woqgemm

    if args.threads:
        torch.set_num_threads(args.threads)
    model = woqgemm.from_pretrained(
        args.model,
        args.format,
        precision=args.precision,
        dtype=getattr(torch, DTYPES[args.dtype]) if args.dtype else None,
        revision=args.revision,
        **quantization_options(args),
        **options,
    )
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"{args.model} is a {type(model).__name__}, which cannot answer text")

    from woqgemm.checkpoints.source import Source
    from woqgemm.checkpoints.tokenizer import load_tokenizer

    return model, load_tokenizer(Source(args.model, args.revision), model.config)


def context_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
