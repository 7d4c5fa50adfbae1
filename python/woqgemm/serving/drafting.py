"""Guesses at the next tokens, which the model checks in one step.

Each token is still chosen from the model's own logits, in order, with the same random numbers. So a
guess changes only how many tokens a step yields. No clock is read, since ranks must guess alike.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import Any, Protocol

from woqgemm.models.experts import WoqExperts
from woqgemm.serving.abilities import Abilities
from woqgemm.serving.prefixes import common_length
from woqgemm.serving.reader import Reader, prepare

# Guesses in a step. There are few sizes, since each is a program of its own.
_COUNTS = (0, 3, 7, 15)
# Steps of 4, 8 and 16 tokens cost 1.55, 1.95 and 2.85 steps of one (SmolLM2-360M in int8, Zen 5).
# In a mixture, each token reads experts of its own.
_ANY_GUESS, _GUESS, _GUESS_WITH_EXPERTS = 0.3, 0.11, 0.5
# Recording a size takes up to 35 steps, so it is first used once it would have saved this many.
_BEFORE_FIRST_USE = 6.0
_LONGEST_MATCH = 12
_KEY_LENGTHS = (6, 3, 2)
_MEMORY = 0.97  # what is left of an outcome's weight after the next one


class Drafter(Protocol):
    def guess(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` is the same list in each call, and has grown."""


class Costs:
    """Chooses how many guesses a step of `model` should check. Costs are in steps of one token."""

    def __init__(self, model: Any) -> None:
        has_experts = any(isinstance(module, WoqExperts) for module in model.modules())
        self._per_guess = _GUESS_WITH_EXPERTS if has_experts else _GUESS
        self._missed = dict.fromkeys(_COUNTS, 0.0) | {0: _BEFORE_FIRST_USE}

    def best_count(self, chances: Iterable[float], most: int, making: float = 0) -> int:
        """Each chance is given those before it. `making` is the cost of making one guess."""
        reached = itertools.accumulate(chances, operator.mul, initial=1.0)
        tokens = list(itertools.accumulate(itertools.islice(reached, _COUNTS[-1] + 1)))
        cost = {n: 1 + _ANY_GUESS * (n > 0) + (self._per_guess + making) * n for n in _COUNTS}
        per_token = {n: cost[n] / tokens[n] for n in _COUNTS if n <= most}
        used = [n for n in per_token if self._missed[n] >= _BEFORE_FIRST_USE]
        best, usual = (min(counts, key=per_token.__getitem__) for counts in (per_token, used))
        self._missed[best] += (per_token[usual] - per_token[best]) * tokens[usual]
        return best if self._missed[best] >= _BEFORE_FIRST_USE else usual


class _Rate:
    """How often guesses were right of late."""

    def __init__(self, prior: float) -> None:
        self._right, self._all = 4 * prior, 4.0

    def add(self, is_right: bool) -> None:
        self._right, self._all = _MEMORY * self._right + is_right, _MEMORY * self._all + 1

    @property
    def chance(self) -> float:
        return self._right / self._all


class ContextDrafter:
    """Guesses that the text goes on as it did after the last place that ends like it.

    A longer match is right more often. How often is learned from every token of the answer, whether
    or not it was guessed, so a text that repeats nothing costs no wasted steps.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._indexed = 0
        self._rates = [_Rate(length / (length + 5)) for length in range(_LONGEST_MATCH + 1)]
        self._source = self._matched = 0  # tokens[source] is the guess, after so many equal ones

    def guess(self, tokens: list[int], most: int) -> list[int]:
        is_answer = self._indexed > 0
        for end in range(self._indexed + 1, len(tokens) + 1):
            if is_answer or end == len(tokens):
                self._follow(tokens, end)
            for length in _KEY_LENGTHS:
                self._ends[tuple(tokens[max(end - length, 0) : end])] = end
        self._indexed = len(tokens)
        if not self._matched:
            return []
        rates = (self._rates[min(n, _LONGEST_MATCH)] for n in itertools.count(self._matched))
        count = self._costs.best_count((rate.chance for rate in rates), most)
        return list(itertools.islice(itertools.cycle(tokens[self._source :][:count]), count))

    def _follow(self, tokens: list[int], end: int) -> None:
        if self._matched:
            is_right = tokens[self._source] == tokens[end - 1]
            self._rates[min(self._matched, _LONGEST_MATCH)].add(is_right)
            if is_right:
                self._source, self._matched = self._source + 1, self._matched + 1
                if self._matched > _LONGEST_MATCH:
                    return
        keys = (tuple(tokens[max(end - length, 0) : end]) for length in _KEY_LENGTHS)
        self._source = next((self._ends[key] for key in keys if key in self._ends), 0)
        before = (tokens[max(at - _LONGEST_MATCH, 0) : at][::-1] for at in (self._source, end))
        self._matched = common_length(*before)


class DraftModel:
    """A smaller model with the same tokens, and what `target` pays for each of its guesses."""

    def __init__(self, model: Any, target: Any) -> None:
        if not Abilities(model).drafts:
            raise ValueError("the draft model cannot take back a wrong guess; use --draft context")
        self.model = model
        self.cost = model.num_parameters() / target.num_parameters()
        configs = [m.config.get_text_config() for m in (model, target)]
        self.vocabulary: int = min(config.vocab_size for config in configs)
        self.context: int | None = getattr(configs[0], "max_position_embeddings", None)


class ModelDrafter:
    """Guesses the draft model's likeliest tokens. While they fail, it tries ever more seldom."""

    def __init__(self, draft: DraftModel, costs: Costs, chunk: int) -> None:
        self._draft, self._costs, self._chunk = draft, costs, chunk
        self._reader: Reader | None = None
        self._rate = _Rate(0.8)
        self._guesses: list[int] = []
        self._pause, self._next_try = 4, 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        draft = self._draft
        reader = self._reader = self._reader or Reader(draft.model, prepare(draft.model, tokens, 1))
        added = tokens[len(reader.tokens) :]
        right = common_length(self._guesses, added)
        for at in range(min(right + 1, len(self._guesses), len(added))):
            self._rate.add(at < right)
        reader.tokens += added
        self._guesses = []
        most = min(most, max((draft.context or len(tokens) + most) - len(tokens), 0))
        count = self._costs.best_count(itertools.repeat(self._rate.chance), most, draft.cost)
        if is_trial := not count and most > 0 and len(tokens) >= self._next_try:
            count, self._pause = 1, 2 * self._pause
            self._next_try = len(tokens) + self._pause
        if not count or max(tokens[reader.length :]) >= draft.vocabulary:
            return []
        while reader.length < len(tokens):
            logits = reader.read(min(len(tokens) - reader.length, self._chunk))
        with reader.tentatively():
            while True:
                self._guesses.append(int(logits[0, : draft.vocabulary].argmax()))
                if len(self._guesses) == count:
                    break
                reader.tokens.append(self._guesses[-1])
                logits = reader.read(1)
        return [] if is_trial else self._guesses  # the next token shows if a trial was right
