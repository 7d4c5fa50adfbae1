"""The samplers that a GGUF file can ask for and transformers lacks, as logits processors."""

import math
import re
from typing import Any

import torch
import transformers
from torch import Tensor

_FITTED = 100  # likeliest tokens, from which Mirostat 1 estimates Zipf's exponent


class RecentPenalty:
    """A repetition penalty on the last `count` tokens."""

    def __init__(self, penalty: Any, count: int) -> None:
        self._penalty, self._count = penalty, count

    def __call__(self, ids: Tensor, scores: Tensor) -> Any:
        return self._penalty(ids[:, -self._count :], scores) if self._count else scores


class Xtc:
    """Now and then drops all the tokens above a threshold but the least likely of them."""

    def __init__(self, probability: float, threshold: float, generator: torch.Generator) -> None:
        self._probability, self._threshold, self._generator = probability, threshold, generator

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        likely = scores[scores.softmax(1) >= self._threshold]
        if torch.rand((), generator=self._generator) > self._probability or len(likely) < 2:
            return scores
        return scores.masked_fill(scores > likely.min(), -math.inf)


class Mirostat:
    """Keeps as many tokens as hold the text's surprise at `tau` bits a token."""

    def __init__(self, version: int, tau: float, eta: float) -> None:
        self._version, self._tau, self._eta = version, tau, eta
        self._limit = 2 * tau
        self._last: Tensor | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._last is not None:
            surprise = -float(self._last.log_softmax(1)[0, ids[0, -1]]) / math.log(2)
            self._limit -= self._eta * (surprise - self._tau)
        if self._version == 1:
            count = self._count_by_zipf(scores[0])
        else:
            count = int((scores.log_softmax(1) >= -self._limit * math.log(2)).sum())
        least = scores.topk(max(count, 1)).values[0, -1]
        self._last = scores.masked_fill(scores < least, -math.inf)
        return self._last

    def _count_by_zipf(self, scores: Tensor) -> int:
        top = scores.topk(min(_FITTED, int(scores.isfinite().sum()))).values.double()
        steps = torch.arange(1, len(top) + 1).double().log().diff()
        exponent = steps @ -top.diff() / (steps @ steps)
        excess = exponent - 1
        count = (excess * 2**self._limit / (1 - len(scores) ** -excess)) ** (1 / exponent)
        return int(count.nan_to_num(1).clamp(max=len(scores)))


_NAMES = {
    transformers.RepetitionPenaltyLogitsProcessor: ("penalties",),
    RecentPenalty: ("penalties",),
    transformers.TopKLogitsWarper: ("topk",),
    transformers.TypicalLogitsWarper: ("typp", "typ"),
    transformers.TopPLogitsWarper: ("topp", "nucleus"),
    transformers.MinPLogitsWarper: ("minp",),
    Xtc: ("xtc",),
    transformers.TemperatureLogitsWarper: ("temperature", "temp"),
}


def with_llama_samplers(
    processors: list[Any], config: Any, generator: torch.Generator
) -> list[Any]:
    def setting(name: str, usual: Any) -> Any:
        return usual if (value := getattr(config, name, None)) is None else value

    if (count := setting("penalty_last_n", -1)) >= 0:
        penalty = transformers.RepetitionPenaltyLogitsProcessor
        processors = [RecentPenalty(p, count) if type(p) is penalty else p for p in processors]
    if not config.do_sample:
        return processors
    if version := setting("mirostat", 0):
        mirostat = Mirostat(version, setting("mirostat_tau", 5.0), setting("mirostat_eta", 0.1))
        return [*_in_order(processors, "temperature"), mirostat]
    if probability := setting("xtc_probability", 0):
        processors = [*processors, Xtc(probability, setting("xtc_threshold", 0.1), generator)]
    return _in_order(processors, order) if (order := setting("sequence", "")) else processors


def _in_order(processors: list[Any], sequence: str) -> list[Any]:
    """A sampler that `sequence` could name, and does not, is left out."""
    names = re.sub(r"[-_\s]", "", sequence.lower()).split(";")
    named = [p for name in names for p in processors if name in _NAMES.get(type(p), ())]
    return [*(p for p in processors if type(p) not in _NAMES), *named]
