"""Requests in transformers' continuous batching, as asynchronous streams of tokens."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import cb_logits_processors as processors

from woqgemm.integrations.serving.sampling import Sampler

_PAGE = 64  # tokens. Requests share whole pages of a prompt that they have in common
# A long prompt is read in steps of this many tokens, between which other requests get theirs.
_STEP_TOKENS = 512


class _Samplers(processors.ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """The batch takes the highest score, once each request's sampler has changed its own."""

    def __init__(self) -> None:
        self.supported_kwargs, self.ignored_kwargs = {"sampler": Sampler}, ()
        self._requests: list[Any] = []

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        self._requests = [request.state for request in requests_with_new_token]
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        for row, request in zip(scores, self._requests, strict=False):
            request.logit_processor_kwargs["sampler"].choose(row, request.generated_tokens)
        return scores


class Batcher:
    """Runs `slots` requests of up to `context` tokens at once. Others wait their turn."""

    def __init__(self, model: Any, slots: int, context: int) -> None:
        ends = model.generation_config.eos_token_id
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self.slots, self.context = slots, context
        self.running = self.waiting = 0
        self._free_slots = asyncio.Semaphore(slots)
        self._names = map(str, itertools.count())
        self._manager = model.init_continuous_batching(
            transformers.GenerationConfig(do_sample=False, eos_token_id=self.end_tokens or -1),
            transformers.ContinuousBatchingConfig(
                page_size=_PAGE,
                num_blocks=slots * (context // _PAGE + 2),  # so no request waits for memory
                safety_margin=0.0,
                max_batch_tokens=max(_STEP_TOKENS, slots),
                max_requests_per_batch=slots,
                auto_switch_to_flash=False,
            ),
        )
        samplers = processors.ContinuousBatchingLogitsProcessorList([_Samplers()])
        samplers.tensors_required = 1
        self._manager.logit_processor = samplers
        self._manager.start()

    @property
    def is_alive(self) -> bool:
        return bool(self._manager.is_running())

    def close(self) -> None:
        self._manager.stop(hard_stop=True)

    async def tokens(self, sampler: Sampler, most: int) -> AsyncGenerator[int, None]:
        """The answer to the sampler's prompt. Closing the stream frees its slot."""
        self.waiting += 1
        try:
            await self._free_slots.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        manager, name, given = self._manager, next(self._names), 0
        results: asyncio.Queue[Any] = asyncio.Queue()
        try:
            manager.register_result_handler(name, results.put_nowait)
            if not manager.add_request(sampler.prompt, name, most, streaming=True, sampler=sampler):
                raise RuntimeError(f"the model has stopped: {self._failure()}")
            while True:
                result = await results.get()
                if result.error is not None:
                    raise RuntimeError(f"the model failed: {result.error}")
                for token in result.generated_tokens[given:]:
                    given += 1
                    yield token
                if result.is_finished():
                    return
        finally:
            manager.cancel_request(name)
            # A cancelled request keeps its handler, and then a token under way has none.
            manager.output_router.result_handlers.pop(name, None)
            while manager.get_result(timeout=0) is not None:
                pass
            self.running -= 1
            self._free_slots.release()

    def _failure(self) -> object:
        return self._manager.background_thread_status.fatal_error
