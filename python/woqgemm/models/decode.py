"""Generates one sequence with as little as possible between a model's matrix products."""

import inspect
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from woqgemm.models import decode_llama


class Decoder(Protocol):
    """Both methods return the fp32 logits of the next token, as [1, vocabulary]."""

    def start(self, prompt: Tensor, capacity: int) -> Tensor:
        """Begins a sequence, of at most `capacity` tokens, with a prompt of shape [1, length]."""

    def step(self, token: Tensor) -> Tensor:
        """Adds a token of shape [1, 1]."""


class ForwardDecoder:
    """Calls a causal language model as it is. A compiled one needs a static cache."""

    def __init__(self, model: Any, *, compile: bool = False) -> None:
        self._model = self._step = model
        if compile:
            from woqgemm.inductor import backend

            self._step = torch.compile(model, backend=backend)
        # transformers has renamed the argument, and the result's field with it.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._cache: Any = None
        self._length = 0

    def start(self, prompt: Tensor, capacity: int) -> Tensor:
        self._cache, self._length = None, 0
        if self._step is not self._model:
            self._cache = transformers.StaticCache(self._model.config, max_cache_len=capacity)
        return self._call(self._model, prompt)

    def step(self, token: Tensor) -> Tensor:
        return self._call(self._step, token)

    @torch.no_grad()
    def _call(self, forward: Any, tokens: Tensor) -> Tensor:
        start, self._length = self._length, self._length + tokens.shape[1]
        output = forward(
            input_ids=tokens,
            position_ids=torch.arange(start, self._length)[None],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1].float()
        return logits


def decoder_for(model: Any, length: int, *, compile: bool = False) -> Decoder:
    """The fastest decoder that computes what `model` does on up to `length` tokens."""
    if not decode_llama.fits(model, length):
        return ForwardDecoder(model, compile=compile)
    stages = decode_llama.compiled_stages() if compile else decode_llama.Stages()
    return decode_llama.LlamaDecoder(model, stages)


def most_likely(scores: Tensor) -> Tensor:
    """The token of shape [1, 1] with the highest score. torch's argmax is a scalar loop."""
    return torch.from_numpy(scores.numpy().argmax(-1, keepdims=True))


def generate(
    model: Any,
    prompt: Tensor,
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    streamer: Any = None,
    decoder: Decoder | None = None,
) -> Tensor:
    """`model.generate` for one prompt, with `decoder` in place of its loop if there is one.

    transformers still turns the model's generation config into penalties, filters and stop rules.
    """
    options: dict[str, Any] = {"temperature": temperature} if temperature else {}
    if decoder is None:
        options["streamer"] = streamer
    else:
        options["custom_generate"] = _loop(decoder, prompt.shape[1] + max_new_tokens, streamer)
    tokens: Tensor = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_new_tokens,
        do_sample=bool(temperature),
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        **options,
    )
    return tokens


def _loop(decoder: Decoder, capacity: int, streamer: Any) -> Any:
    def loop(
        _: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        if streamer is not None:
            streamer.put(input_ids)
        logits = decoder.start(input_ids, capacity)
        while True:
            scores = logits_processor(input_ids, logits)
            if generation_config.do_sample:
                token = torch.multinomial(scores.softmax(-1), 1)
            else:
                token = most_likely(scores)
            input_ids = torch.cat((input_ids, token), dim=-1)
            if streamer is not None:
                streamer.put(token[0])
            if stopping_criteria(input_ids, None):
                break
            logits = decoder.step(token)
        if streamer is not None:
            streamer.end()
        return input_ids

    return loop
