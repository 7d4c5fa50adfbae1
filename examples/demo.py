"""Quantizes a small language model to int8, compiles it, and races it against the float model."""

import argparse
import copy
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import woqgemm

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")


def load(names: tuple[str, ...]) -> tuple[Any, Any]:
    """Returns the first model that can be had and its tokenizer, or a seeded Llama and None."""
    for name in names:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except OSError as error:
            print(f"{name} is not to be had: {str(error).splitlines()[0]}")
        else:
            print(f"Model: {name}")
            return model.eval(), tokenizer
    print("No model could be downloaded. Running a small seeded Llama, which answers in token ids.")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=8,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), None


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer is None:
        return list(prompt.encode())
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer(prompt).input_ids)


@torch.no_grad()
def generate(model: Any, step: Callable[..., Any], prompt: list[int], count: int) -> Iterator[int]:
    """Greedy decoding. `model` reads the prompt, and `step` each token after it."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=len(prompt) + count)
    ids, forward = torch.tensor([prompt]), model
    for position in range(len(prompt), len(prompt) + count):
        positions = torch.arange(position - ids.shape[1], position)[None]
        logits = forward(input_ids=ids, position_ids=positions, cache=cache).logits
        ids, forward = logits[:, -1:].argmax(-1), step
        yield int(ids)


def tokens_per_second(tokens: Iterator[int]) -> float:
    next(tokens)  # the prompt is not counted
    start = time.perf_counter()
    return sum(1 for _ in tokens) / (time.perf_counter() - start)


def stream(tokens: Iterator[int], tokenizer: Any) -> None:
    streamer = tokenizer and transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    for token in tokens:
        if tokenizer is None:
            print(token, end=" ", flush=True)
        elif token == tokenizer.eos_token_id:
            break
        else:
            streamer.put(torch.tensor([token]))
    if tokenizer is None:
        print()
    else:
        streamer.end()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    args = parser.parse_args()
    if args.tokens < 3 or not args.prompt:
        parser.error("the demo needs a prompt, and at least 3 tokens")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    float_model, tokenizer = load((args.model,) if args.model else MODELS)
    prompt = encode(tokenizer, args.prompt)

    model = woqgemm.quantize_model(copy.deepcopy(float_model), "int8")
    compiled = torch.compile(model, backend="woqgemm", fullgraph=True)
    print("Quantized to int8. Compiling; the first time, this takes a few minutes.", flush=True)
    for _ in generate(model, compiled, prompt, args.tokens):
        pass

    print(f"\n> {args.prompt}")
    stream(generate(model, compiled, prompt, args.tokens), tokenizer)

    runs = {
        "bf16, eager": (float_model, float_model),
        "fp32, eager": (wide := copy.deepcopy(float_model).float(), wide),
        "int8, eager": (model, model),
        "int8, compiled": (model, compiled),
    }
    print(f"\nDecoding on {torch.get_num_threads()} threads:")
    for name, (reader, step) in runs.items():
        rate = tokens_per_second(generate(reader, step, prompt, args.tokens))
        print(f"  {name:<16}{rate:7.1f} tokens/s", flush=True)
    print("\nThe compiled kernels that ran:")
    kernels = Counter(
        (f"{e.format} [{e.out_features}, {e.in_features}]", e.engines, e.status, e.reason)
        for e in woqgemm.report()
    )
    for (weight, engines, status, reason), count in kernels.items():
        print(f"  {count:3} x {weight:<19}{engines:<12} {status}: {reason}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
