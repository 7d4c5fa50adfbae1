"""Which short cuts leave a model's logits as `generate` has them. The model itself is asked: each
is tried on a few tokens, when it is first needed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from woqgemm.serving import caches
from woqgemm.serving.reader import Batch, Reader, prepare

# Of the change that another context makes to the logits. Rounding is up to 0.05 of it, with 8-bit
# activations; a lost state or a wrong position is near 1.
_TOLERANCE = 0.15


def _trial(test: Callable[["Abilities"], bool]) -> "functools.cached_property[bool]":
    @functools.wraps(test)
    def run(self: "Abilities") -> bool:
        try:
            with torch.no_grad():
                return test(self)
        except MemoryError:
            raise
        except Exception:  # a model may raise anything for a call that `generate` never makes
            return False

    return functools.cached_property(run)


def _is_close(found: Tensor, expected: Tensor, other: Tensor) -> bool:
    found, expected, other = (t.float().log_softmax(-1) for t in (found, expected, other))
    return bool((found - expected).std() < _TOLERANCE * (other - expected).std())


def _steady_length(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    name = "original_max_position_embeddings"
    lengths = [kind[name] for kind in kinds if kind.get("rope_type") == "longrope"]
    return float(min(lengths, default=math.inf))


class Abilities:
    """Past `steady_length` tokens, LongRoPE turns all of a call's positions by other angles.
    Dynamic RoPE changes only past the model's context, which no request reaches.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config(decoder=True)
        self.steady_length = _steady_length(config)
        self._model = model
        self._tokens = [(11 + 37 * i) % min(config.vocab_size, 1000) for i in range(12)]

    def _reader(self, tokens: list[int], count: int = 0) -> Reader:
        reader = Reader(self._model, prepare(self._model, tokens, 1))
        if count:
            reader.read(count)
        return reader

    @functools.cached_property
    def _whole(self) -> tuple[Tensor, Tensor]:
        """The logits of four tokens after four others, and after none."""
        after = self._reader(self._tokens[:8]).read(8, keep=4)
        return after, self._reader(self._tokens[4:8]).read(4, keep=4)

    @_trial
    def chunks(self) -> bool:
        """Several tokens can be added to a cache. A prompt that is read both ways cannot be cut."""
        if self._model.config.is_encoder_decoder:
            return False
        reader = self._reader(self._tokens[:8], 4)
        return caches.is_dynamic(reader.cache) and _is_close(reader.read(4, keep=4), *self._whole)

    @_trial
    def drafts(self) -> bool:
        """Tokens can be taken back."""
        if not self.chunks:
            return False
        reader = self._reader(self._tokens[:5], 4)
        if caches.has_recurrent_state(reader.cache) or not caches.has_rows(reader.cache):
            return False
        reader.try_out(self._tokens[9:])
        reader.settle(4)
        return _is_close(reader.try_out(self._tokens[5:8]), *self._whole)

    @_trial
    def batches(self) -> bool:
        """Caches of different lengths can be the rows of one."""
        if not self.chunks:
            return False
        prompts = self._tokens[:4], self._tokens[4:]
        readers = [self._reader([*prompt, self._tokens[4]], len(prompt)) for prompt in prompts]
        if not caches.has_rows(readers[0].cache) or _counts_padding(readers[0]):
            return False
        (batch := Batch()).regroup(readers)
        short, long = batch.step().values()
        return _is_close(short, self._whole[0][0], long)


def _counts_padding(reader: Reader) -> bool:
    """Whether it may take positions from the cache's length, which a few tokens need not show."""
    config = reader.model.config.get_text_config(decoder=True)
    attends = not all(reader.cache.is_linear)
    is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return is_chunked or (attends and "position_ids" not in reader.arguments)
