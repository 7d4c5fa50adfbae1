"""One sequence's way through a model: the calls that `generate` makes, a step at a time."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from woqgemm.serving import caches

# The scheduler does these jobs itself, or they would only change how `generate` returns its tokens.
_OVERRIDES = {
    "use_cache": True,
    "cache_implementation": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "stop_strings": None,
    "output_attentions": False,
    "output_hidden_states": False,
    "max_length": None,
}


class Prepared(NamedTuple):
    """What `generate` has made of a request when it enters its loop."""

    tokens: list[int]  # the decoder's, so only its start token if there is an encoder
    processors: Any
    config: Any
    arguments: dict[str, Any]


def prepare(model: Any, prompt: list[int], most: int, **settings: Any) -> Prepared:
    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Prepared:
        return Prepared(input_ids[0].tolist(), logits_processor, generation_config, arguments)

    tokens = torch.tensor([prompt])
    prepared: Prepared = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=most,
        custom_generate=loop,
        **_OVERRIDES | settings,
    )
    return prepared


class Reader:
    """The cache holds the first `length` of `tokens`."""

    def __init__(self, model: Any, prepared: Prepared) -> None:
        self.model, self.arguments = model, dict(prepared.arguments)
        self.tokens, self.length = list(prepared.tokens), 0
        self.checkpoint: caches.Checkpoint | None = None
        self._cache_name = "cache" if "cache" in self.arguments else "past_key_values"
        self._empty = copy.deepcopy(self.cache)
        self._ids = torch.tensor([self.tokens])

    @property
    def cache(self) -> Any:
        return self.arguments.get(self._cache_name)

    @cache.setter
    def cache(self, cache: Any) -> None:
        self.arguments[self._cache_name] = cache

    def empty_cache(self) -> Any:
        return copy.deepcopy(self._empty)

    def ids(self) -> Tensor:
        """`tokens` as a batch of one. Converting the whole list for each step would take longer."""
        if added := self.tokens[self._ids.shape[1] :]:
            self._ids = torch.cat([self._ids, torch.tensor([added])], 1)
        return self._ids

    def read(self, count: int, keep: int = 1) -> Tensor:
        """Reads the next `count` tokens, and gives the logits that follow the last `keep`."""
        logits = self._forward(self.ids()[:, : self.length + count], count, keep)
        self.length += count
        return logits

    def try_out(self, guesses: list[int]) -> Tensor:
        """Reads the last token and `guesses`, which `settle` must then keep or take back."""
        caches.record(self.cache)
        ids = torch.cat([self.ids(), torch.tensor([guesses], dtype=torch.long)], 1)
        count = ids.shape[1] - self.length
        logits = self._forward(ids, count, len(guesses) + 1)
        self.length += count
        return logits

    def settle(self, length: int) -> None:
        caches.take_back(self.cache, self.length - length)
        self.length = length

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Tokens that are added and read inside are gone afterwards."""
        length, count, ids = self.length, len(self.tokens), self.ids()
        caches.record(self.cache)
        yield
        self.settle(length)
        self.tokens[count:], self._ids = [], ids

    def _forward(self, ids: Tensor, count: int, keep: int) -> Tensor:
        changes = {}
        if not self.model.config.is_encoder_decoder:
            changes = self._placed(torch.arange(ids.shape[1])[None])
            if self.arguments.get("attention_mask") is not None:
                changes["attention_mask"] = torch.ones_like(ids)
        if "logits_to_keep" in self.arguments:
            changes["logits_to_keep"] = keep
        outputs = self._call(ids, count, changes)
        self.arguments |= self.model._update_model_kwargs_for_generation(outputs, {})
        logits: Tensor = outputs.logits[0, -keep:]
        return logits

    def _placed(self, positions: Tensor) -> dict[str, Any]:
        """Some models have several rows of positions, and some take none."""
        first = self.arguments.get("position_ids")
        return {} if first is None else {"position_ids": first[..., :1] + positions}

    def _call(self, ids: Tensor, count: int, changes: dict[str, Any]) -> Any:
        inputs = self.model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=count if self.length else None,
            is_first_iteration=not self.length,
            **self.arguments | changes,
        )
        return self.model(**inputs, return_dict=True)


def read_together(readers: list[Reader]) -> dict[Reader, Tensor]:
    """Reads whole prompts as one batch, padded at the left, with one pass over the weights."""
    first, lengths = readers[0], torch.tensor([[len(r.tokens)] for r in readers])
    positions = torch.arange(-int(lengths.max()), 0) + lengths
    ids = torch.cat([r.ids()[:, at.clamp(min=0)] for r, at in zip(readers, positions, strict=True)])
    cache = first.empty_cache()
    changes = {first._cache_name: cache, "attention_mask": (positions >= 0).long()}
    changes |= first._placed(positions.clamp(min=0))
    logits = first._call(ids, ids.shape[1], changes).logits[:, -1]
    rows = [[caches.Row(cache, at, len(r.tokens))] for at, r in enumerate(readers)]
    caches.move(rows, [reader.cache for reader in readers])
    for reader in readers:
        reader.length = len(reader.tokens)
    return dict(zip(readers, logits, strict=True))


class Batch:
    """Readers that step together. Their caches are the rows of one, padded at the left."""

    def __init__(self) -> None:
        self.readers: list[Reader] = []
        self._cache: Any = None

    def regroup(self, readers: list[Reader]) -> None:
        """Those who leave get a cache of their own again. Each change copies all the rows."""
        if set(readers) == set(self.readers):
            return
        old, joining = self.readers, [r for r in readers if r not in self.readers]
        leaving = [r for r in old if r not in readers]
        rows = {r: caches.Row(self._cache, at, r.length) for at, r in enumerate(old)}
        rows |= {r: caches.Row(r.cache, 0, r.length) for r in joining}
        groups = [group for group in (readers, *([r] for r in leaving)) if group]
        targets = [group[0].empty_cache() for group in groups]
        caches.move([[rows[r] for r in group] for group in groups], targets)
        self.readers, self._cache = list(readers), targets.pop(0) if readers else None
        for reader, cache in zip(leaving, targets, strict=True):
            reader.cache = cache
        for reader in joining:
            reader.cache = None

    def step(self) -> dict[Reader, Tensor]:
        """Each reads one token."""
        first = self.readers[0]
        lengths = torch.tensor([[r.length] for r in self.readers])
        mask = torch.arange(int(lengths.max()), -1, -1) <= lengths
        ids = torch.tensor([[r.tokens[r.length]] for r in self.readers])
        changes = {first._cache_name: self._cache, "attention_mask": mask.long()}
        logits = first._call(ids, 1, changes | first._placed(lengths)).logits[:, -1]
        for reader in self.readers:
            reader.length += 1
        return dict(zip(self.readers, logits, strict=True))
