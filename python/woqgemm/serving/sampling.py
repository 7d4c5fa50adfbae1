"""Chooses a request's tokens with transformers' processors, and its own random numbers."""

import collections
import math
from typing import Any

import torch
import transformers
from torch import Tensor

from woqgemm.serving.llama_samplers import with_llama_samplers

# Beyond these, dividing fp32 scores by a temperature overflows, and changes no token's chance.
_COLDEST, _HOTTEST = 1e-5, 1e30


def temperature_settings(temperature: float | None) -> dict[str, Any]:
    """`generate`'s arguments for it. None leaves the choice to the model."""
    if temperature is None:
        return {}
    if temperature < _COLDEST:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": float(min(temperature, _HOTTEST))}


class Bias:
    """OpenAI's `logit_bias`, and its penalties on the tokens of the answer."""

    def __init__(self, bias: dict[int, float], frequency: float, presence: float) -> None:
        self._bias, self._frequency, self._presence = bias, frequency, presence
        self._start: int | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._start = self._start or ids.shape[1]
        changes = collections.defaultdict(float, self._bias)
        for token, count in collections.Counter(ids[0, self._start :].tolist()).items():
            changes[token] -= count * self._frequency + self._presence
        scores[0, list(changes)] += torch.tensor(list(changes.values()))
        return scores


class _AmongTheRest:
    """Gives a filter only the tokens that are left. Sorting a whole vocabulary for `top_p` takes as
    long as a small model's step.
    """

    def __init__(self, warper: Any) -> None:
        self._warper = warper

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        left = torch.from_numpy((scores[0].numpy() > -math.inf).nonzero()[0])
        scores[:, left] = self._warper(ids, scores[:, left])
        return scores


_FILTERS = (
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
)


class Sampler:
    """With a seed, it draws what `generate` draws after `torch.manual_seed(seed)`."""

    def __init__(self, processors: Any, config: Any, seed: int | None) -> None:
        self._samples, self._is_seeded = config.do_sample, seed is not None
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed % 2**63)
        processors = with_llama_samplers(list(processors), config, self._generator)
        self._processors = [_AmongTheRest(p) if isinstance(p, _FILTERS) else p for p in processors]

    def choose(self, ids: Tensor, logits: Tensor) -> int:
        scores = logits.to(torch.float32, copy=bool(self._processors))[None]
        for processor in self._processors:
            scores = processor(ids, scores)
        best = int(scores.numpy().argmax())  # ten times as fast as torch's
        if not scores[0, best] > -math.inf:
            raise ValueError("the request's settings leave no token, or the model gave NaN")
        if not self._samples:
            return best
        if self._is_seeded:
            return int(scores.softmax(1).multinomial(1, generator=self._generator))
        left = (scores[0].numpy() > -math.inf).nonzero()[0]  # it takes a random number for each
        return int(left[int(scores[0, left].softmax(0).multinomial(1, generator=self._generator))])
