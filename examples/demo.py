"""Quantizes a small language model to int8, compiles it, and races it against the float model."""

import argparse
import copy
import statistics
import sys
import time
from typing import Any

import torch
import transformers

import woqgemm
from woqgemm.models import decode

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TIMED_TOKENS = 16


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


def seconds_a_token(decoder: decode.Decoder, prompt: torch.Tensor, capacity: int) -> list[float]:
    """Times a few tokens of the greedy answer."""
    logits, times = decoder.start(prompt, capacity), []
    for _ in range(TIMED_TOKENS):
        start = time.perf_counter()
        logits = decoder.step(decode.most_likely(logits))
        times.append(time.perf_counter() - start)
    return times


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
    float_model, tokenizer = load((args.model,) if args.model else MODELS)
    prompt = torch.tensor([encode(tokenizer, args.prompt)])
    capacity = prompt.shape[1] + max(args.tokens, TIMED_TOKENS)
    if capacity > (context := getattr(float_model.config, "max_position_embeddings", capacity)):
        parser.error(f"the prompt and the answer need {capacity} tokens; the model takes {context}")

    model = woqgemm.quantize_model(copy.deepcopy(float_model), "int8")
    print("Quantized to int8. Compiling; the first time, this takes about a minute.", flush=True)
    # This is torch.compile(..., backend="woqgemm"), on one layer that serves for all.
    compiled = decode.decoder_for(model, capacity, compile=True)
    seconds_a_token(compiled, prompt, capacity)

    print(f"\n> {args.prompt}")
    streamer: Any = IdStreamer()
    if tokenizer is not None:
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    decode.generate(model, prompt, args.tokens, streamer=streamer, decoder=compiled)

    decoders = {
        "bf16, eager": decode.ForwardDecoder(float_model),
        "fp32, eager": decode.ForwardDecoder(copy.deepcopy(float_model).float()),
        "int8, eager": decode.ForwardDecoder(model),
        "int8, compiled": compiled,
    }
    times: dict[str, list[float]] = {name: [] for name in decoders}
    for name in [*decoders, *reversed(decoders)]:  # in turns, as a machine's speed drifts
        times[name] += seconds_a_token(decoders[name], prompt, capacity)
    print(f"\nDecoding on {torch.get_num_threads()} threads:")
    for name, samples in times.items():
        print(f"  {name:<16}{1 / statistics.median(samples):7.1f} tokens/s")
    print(f"\nThe compiled kernels that ran:\n{woqgemm.report()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
