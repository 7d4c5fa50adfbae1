"""Which short cuts leave a model's logits as `generate` has them. The model itself is asked: each
is tried on a few tokens, when it is first needed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from woqgemm.serving import caches
from woqgemm.serving.reader import Batch, Reader, prepare

# Errors are shares of the change that another context makes to the logits. One may be a few times
# that of rounding, which is measured, but can come out as 0 by chance.
_LEAST_TOLERANCE = {torch.float32: 0.02, torch.float16: 0.04, torch.bfloat16: 0.08}
_MOST_TOLERANCE = 0.25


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


def _distance(first: Tensor, second: Tensor) -> float:
    """Over the last positions that both have; some models give only one."""
    count = min(len(first), len(second))
    first, second = (logits[-count:].float().log_softmax(-1) for logits in (first, second))
    return float((first - second).std())


def is_encoder(config: Any) -> bool:
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes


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

    def _steps(self, *, interrupted: bool = False) -> Tensor:
        """The logits of four tokens after four others, as `generate` decodes them."""
        reader, logits = self._reader(self._tokens[:4]), []
        reader.read(len(reader.tokens))
        if interrupted:
            self._elsewhere()
        for token in self._tokens[4:8]:
            reader.tokens.append(token)
            logits.append(reader.read(1))
        return torch.cat(logits)

    def _elsewhere(self) -> Tensor:
        """Their logits after another four."""
        reader = self._reader(self._tokens[8:])
        reader.tokens += self._tokens[4:8]
        return reader.read(len(reader.tokens), keep=4)

    @functools.cached_property
    def _expected(self) -> tuple[Tensor, float]:
        """`_steps`, and how far from them rounding may lead."""
        steps, reader = self._steps(), self._reader(self._tokens[:4])
        reader.tokens += self._tokens[4:8]
        rounding = _distance(steps, reader.read(len(reader.tokens), keep=4))
        context = _distance(steps, self._elsewhere())
        least = _LEAST_TOLERANCE[self._model.dtype] * context
        return steps, min(max(4 * rounding, least), _MOST_TOLERANCE * context)

    def _is_right(self, found: Tensor, count: int = 4) -> bool:
        steps, tolerance = self._expected
        return _distance(found, steps[:count]) <= tolerance

    @_trial
    def interleaves(self) -> bool:
        """All of a sequence's state is in its cache, and none in the model."""
        return self.chunks or self._is_right(self._steps(interrupted=True))

    @_trial
    def chunks(self) -> bool:
        """Several tokens can be added to a cache. A prompt that is read both ways cannot be cut."""
        config = self._model.config
        if config.is_encoder_decoder or is_encoder(config):
            return False
        reader = self._reader(self._tokens[:8], 4)
        self._elsewhere()
        return caches.is_dynamic(reader.cache) and self._is_right(reader.read(4, keep=4))

    def drafts_with(self, cache: Any) -> bool:
        """Tokens can be taken back from this cache, which holds some."""
        model = self._model
        if not caches.has_rows(cache) or caches.has_recurrent_state(cache):
            return False
        # A trial would hold up every command for seconds. A model that is compatible with other
        # back ends promises that its attention is transformers' ordinary one.
        is_plain = caches.has_only_keys(cache) and model.is_backend_compatible()
        return (is_plain and not is_encoder(model.config)) or self._takes_back

    @_trial
    def drafts(self) -> bool:
        return self.drafts_with(self._reader(self._tokens[:4], 4).cache)

    @_trial
    def _takes_back(self) -> bool:
        reader = self._reader(self._tokens[:5], 4)
        reader.try_out(self._tokens[9:])
        reader.settle(4)
        found = reader.try_out(self._tokens[5:8])
        return len(found) == 4 and self.chunks and self._is_right(found)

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
        return self._is_right(batch.step()[readers[0]][None], count=1)


def _counts_padding(reader: Reader) -> bool:
    """Whether it may take positions from the cache's length, which a few tokens need not show."""
    config = reader.model.config.get_text_config(decoder=True)
    attends = not all(reader.cache.is_linear)
    is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return is_chunked or (attends and "position_ids" not in reader.arguments)
