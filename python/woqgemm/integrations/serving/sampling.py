"""Draws each request's next token by its own settings and from its own random numbers.

transformers' samplers for a batch sort the whole vocabulary for each request and each token, which
on a CPU takes as long as the model. Nor can they mix greedy requests with others.
"""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

# Below this, dividing by a temperature can overflow, and only a tie could tell it from 0.
LEAST_TEMPERATURE = 1e-5
_LIKELY = 256  # tokens, among which top_p's nearly always are


@dataclass
class Sampler:
    prompt: list[int]
    temperature: float = 1.0
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    suppressed: list[int] = field(default_factory=list)
    draws: random.Random = field(default_factory=random.Random)

    def choose(self, scores: Tensor, answer: list[int]) -> None:
        """Changes `scores`, a vector, so that the highest is the next token's."""
        if self.repetition_penalty != 1:
            seen = torch.tensor(list({*self.prompt, *answer}))
            before, penalty = scores[seen], self.repetition_penalty
            scores[seen] = torch.where(before < 0, before * penalty, before / penalty)
        if answer and (self.frequency_penalty or self.presence_penalty):
            seen, counts = torch.tensor(answer).unique(return_counts=True)
            scores[seen] -= counts * self.frequency_penalty + self.presence_penalty
        if self.suppressed:
            scores[self.suppressed] = -torch.inf
        if self.temperature >= LEAST_TEMPERATURE:
            scores[self._draw(scores)] = torch.inf

    def _draw(self, scores: Tensor) -> int:
        tokens = None
        if 0 < self.top_k < len(scores):
            scores, tokens = scores.topk(self.top_k)
        chances = (scores / self.temperature).softmax(0)
        if self.top_p < 1:
            likely, order = chances.topk(min(_LIKELY, len(chances)))
            if likely.sum() < self.top_p:
                likely, order = chances.sort(descending=True)
            chances = likely[: int((likely.cumsum(0) < self.top_p).sum()) + 1]
            tokens = order if tokens is None else tokens[order]
        ends = chances.cumsum(0, dtype=torch.float64)
        place = torch.searchsorted(ends, ends[-1] * self.draws.random(), right=True)
        place = place.clamp(max=len(ends) - 1)  # as it is if the scores hold a NaN
        return int(place if tokens is None else tokens[place])
