"""Quantizes a small language model to int8, races it against the float one, and compiles a part."""

import argparse
import copy
import itertools
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import transformers

import woqgemm

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TIMED_TOKENS = 16


def load(names: tuple[str, ...], spare: str) -> tuple[str, Any, Any]:
    """The name, model and tokenizer of the first to be had, or a seeded Llama, saved in `spare`."""
    for name in names:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except OSError as error:
            print(f"{name} is not to be had: {str(error).splitlines()[0]}")
        else:
            print(f"Model: {name}")
            return name, model, tokenizer
    print("No model could be downloaded. Running a small seeded Llama, which answers in token ids.")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=8,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(spare)
    return spare, model, None


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer is None:
        return list(prompt.encode())
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    elif prompt.endswith("?"):  # a base model would follow a bare question with blank lines
        prompt = f"Question: {prompt}\nAnswer:"
    return list(tokenizer(prompt).input_ids)


class IdStreamer:
    """Prints the answer of a model that has no tokenizer."""

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1:  # the prompt comes first, as a matrix
            print(int(tokens), end=" ", flush=True)

    def end(self) -> None:
        print()


def generate(model: Any, prompt: torch.Tensor, count: int, **options: Any) -> None:
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)


class Clock(list[float]):
    """A streamer that notes when the prompt comes, and then each token."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def seconds_a_token(model: Any, prompt: torch.Tensor) -> list[float]:
    clock = Clock()
    generate(model, prompt, TIMED_TOKENS, eos_token_id=None, streamer=clock)
    return [after - before for before, after in itertools.pairwise(clock[1:])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("the demo needs a prompt, and at least 1 token")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as spare:
        name, float_model, tokenizer = load((args.model,) if args.model else MODELS, spare)
        model = woqgemm.from_pretrained(name, "int8", dtype=torch.bfloat16)
    prompt = torch.tensor([encode(tokenizer, args.prompt)])
    capacity = prompt.shape[1] + max(args.tokens, TIMED_TOKENS)
    if capacity > (context := getattr(float_model.config, "max_position_embeddings", capacity)):
        parser.error(f"the prompt and the answer need {capacity} tokens; the model takes {context}")

    print(f"\n> {args.prompt}")
    streamer: Any = IdStreamer()
    if tokenizer is not None:
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    generate(model, prompt, args.tokens, streamer=streamer)

    models = {"bf16": float_model, "fp32": copy.deepcopy(float_model).float(), "int8": model}
    times: dict[str, list[float]] = {name: [] for name in models}
    for name in [*models, *reversed(models)]:  # in turns, as a machine's speed drifts
        times[name] += seconds_a_token(models[name], prompt)
    print(f"\nDecoding through `generate`, on {torch.get_num_threads()} threads:")
    for name, samples in times.items():
        print(f"  {name:<6}{1 / statistics.median(samples):7.1f} tokens/s")

    mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
    if mlps:
        print("\nCompiling one MLP; the first time, this takes about half a minute.", flush=True)
        x = torch.randn(1, 8, model.config.hidden_size, dtype=torch.bfloat16)
        with torch.no_grad():
            torch.compile(mlps[0], backend="woqgemm")(x)
        print(woqgemm.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
