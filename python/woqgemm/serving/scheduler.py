"""The decoding loop. It runs several requests, and gives each what `generate` gives it alone."""

import collections
import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch

from woqgemm.serving import caches, drafting
from woqgemm.serving.abilities import Abilities
from woqgemm.serving.answer import Answer, Delta, Request
from woqgemm.serving.prefixes import Prefixes
from woqgemm.serving.reader import Batch, read_together
from woqgemm.serving.text import special_tokens

CHUNK = 512  # tokens of a prompt that are read at once
_MOST_PADDED = 1.2  # tokens that a batch of prompts may have for each real one
_STEPS_A_CHUNK = 8  # of decoding, between the chunks of a long prompt


class Scheduler:
    """Runs `slots` requests of up to `context` tokens at once; others wait in `waiting`.

    Any thread may add to `waiting`, or cancel a request. One thread calls `step`. `draft` is
    "context", "none" or a model. With `remembers`, the last `slots` caches are kept for reuse.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        slots: int = 1,
        context: int | None = None,
        draft: Any = "context",
        remembers: bool = True,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.can = Abilities(model)
        self.slots = slots if slots > 1 and self.can.interleaves else 1
        self.context = context or math.inf
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Answer] = []
        self._special = special_tokens(tokenizer)
        self._batch = Batch()
        self._prefixes = Prefixes(slots if remembers else 0, self.can.steady_length)
        self._draft = draft if isinstance(draft, str) else drafting.DraftModel(draft, model)
        self._drafters: dict[Answer, drafting.Drafter] = {}
        self._costs = drafting.Costs(model)
        self._steps_owed = 0

    def complete(self, request: Request) -> None:
        """Runs it to its end, and raises its error."""
        emit, errors = request.emit, list[Exception]()
        request.emit = lambda delta: errors.append(delta.error) if delta.error else emit(delta)
        self.waiting.append(request)
        while self.step():
            pass
        if errors:
            raise errors[0]

    @torch.no_grad()
    def step(self) -> bool:
        """Does a little of the work, and says whether there was any."""
        self._retire()
        self._admit()
        if not self.running:
            return bool(self.waiting)
        self._read_prompts()
        self._decode()
        return True

    @contextlib.contextmanager
    def _failing(self, *answers: Answer) -> Iterator[None]:
        """An error ends the requests that it touches, and no others."""
        try:
            yield
        except Exception as error:
            if any(answer.reader in self._batch.readers for answer in answers):
                answers += tuple(a for a in self.running if a.reader in self._batch.readers)
                self._batch = Batch()
            for answer in dict.fromkeys(answers):
                self.running.remove(answer)
                self._drafters.pop(answer, None)
                if not answer.is_finished:
                    answer.request.emit(Delta(error=error))

    def _retire(self) -> None:
        if not any(a.is_finished or a.request.is_cancelled for a in self.running):
            return
        for answer in self.running:
            answer.is_finished |= answer.request.is_cancelled
        self._regroup()
        for answer in [a for a in self.running if a.is_finished]:
            self.running.remove(answer)
            self._drafters.pop(answer, None)
            if self._prefixes.capacity and answer.reader.length and self.can.chunks:
                self._prefixes.keep(answer.reader, answer.request.history or answer.prompt_length)

    def _admit(self) -> None:
        for request in [request for request in self.waiting.copy() if request.is_cancelled]:
            self.waiting.remove(request)
        while self.waiting and len(self.running) < self.slots:
            request = self.waiting[0]
            try:
                answer = Answer(request, self.model, self.tokenizer, self._special, self.context)
                self._prefixes.resume(answer.reader)
                request.cached_tokens = answer.reader.length
                self.running.append(answer)
            except Exception as error:
                request.emit(Delta(error=error))
            self.waiting.popleft()

    def _read_prompts(self) -> None:
        """Up to a chunk of short prompts; and one of the oldest long prompt, when it is due."""
        reading = [answer for answer in self.running if answer.unread]
        long = next((answer for answer in reading if answer.unread > CHUNK), None)
        is_decoding = len(reading) < len(self.running)
        budget = CHUNK - self._read_alike(reading)
        for answer in reading:
            if answer in self.running and 0 < answer.unread <= budget:
                budget -= answer.unread
                with self._failing(answer):
                    while answer.unread:
                        self._read_chunk(answer)
        self._steps_owed -= 1
        is_due = self._steps_owed <= 0 or not (is_decoding or budget < CHUNK)
        if long is not None and is_due:
            self._steps_owed = _STEPS_A_CHUNK
            with self._failing(long):
                self._read_chunk(long)

    def _read_alike(self, reading: list[Answer]) -> int:
        """Reads new prompts of about the oldest one's length together. Returns their tokens."""
        most = min(CHUNK, self.can.steady_length)
        new = [a for a in reading if not a.reader.length and a.unread <= most]
        if len(new) < 2 or not self.can.batches or not caches.has_no_state(new[0].reader.cache):
            return 0
        group: list[Answer] = []
        for answer in new:
            lengths = [a.unread for a in (*group, answer)]
            fits = len(lengths) * max(lengths) <= min(CHUNK, _MOST_PADDED * sum(lengths))
            is_whole = self._checkpoint_of(answer) in (None, answer.prompt_length)
            if fits and is_whole and self._twins(answer) == [answer]:
                group.append(answer)
        if len(group) < 2:
            return 0
        with self._failing(*group):
            logits = read_together([answer.reader for answer in group])
            for answer in group:
                self._begin(answer, logits[answer.reader])
        return sum(answer.prompt_length for answer in group)

    def _read_chunk(self, answer: Answer) -> None:
        reader, end = answer.reader, answer.prompt_length
        point = self._checkpoint_of(answer)
        if (answer.unread > CHUNK or point is not None) and self.can.chunks:
            end = min(end, reader.length + CHUNK)
            if point is not None and reader.length < point:
                end = min(end, point)
            if end <= self.can.steady_length < answer.prompt_length:
                end = int(self.can.steady_length) + 1
        if point is not None and reader.length == point:
            reader.checkpoint = caches.Checkpoint(reader.cache, point, answer.final_length)
        (logits,) = reader.read(end - reader.length)
        if not answer.unread:
            self._begin(answer, logits)

    def _begin(self, answer: Answer, logits: torch.Tensor) -> None:
        """Its prompt has been read."""
        reader, end = answer.reader, answer.prompt_length
        if self._checkpoint_of(answer) == end:
            reader.checkpoint = caches.Checkpoint(reader.cache, end, answer.final_length)
        for twin in self._twins(answer):
            twin.reader.cache, twin.reader.length = copy.deepcopy(reader.cache), end
            twin.reader.checkpoint = reader.checkpoint
            self._add(twin, logits)
        self._add(answer, logits)

    def _checkpoint_of(self, answer: Answer) -> int | None:
        """Where the next turn may part from this one, if the cache could not be cropped to there.
        A chat's template may write the answer anew, and without its reasoning.
        """
        if not (self._prefixes.capacity and self.can.chunks):
            return None
        if caches.holds_all(answer.reader.cache, answer.final_length):
            return None
        return answer.request.history or answer.prompt_length

    def _twins(self, answer: Answer) -> list[Answer]:
        """The choices of the same request whose prompt is still to be read."""
        same = [a for a in self.running if a.unread and a.request.prompt is answer.request.prompt]
        return same if same and self.can.chunks else []

    def _add(self, answer: Answer, logits: torch.Tensor) -> int | None:
        try:
            return answer.add(logits)
        except Exception as error:  # its cache is sound, and so is its batch
            answer.is_finished = True
            answer.request.emit(Delta(error=error))
            return None

    def _decoding(self) -> list[Answer]:
        return [answer for answer in self.running if not (answer.unread or answer.is_finished)]

    def _regroup(self) -> None:
        steady = [a for a in self._decoding() if a.reader.length < self.can.steady_length]
        together = steady if len(steady) > 1 and self.can.batches else []
        if {answer.reader for answer in together} != set(self._batch.readers):
            touched = [a for a in self.running if a in together or a.reader in self._batch.readers]
            with self._failing(*touched):
                self._batch.regroup([answer.reader for answer in together])

    def _decode(self) -> None:
        self._regroup()
        decoding = self._decoding()
        together = [answer for answer in decoding if answer.reader in self._batch.readers]
        if together:
            with self._failing(*together):
                logits = self._batch.step()
                for answer in together:
                    self._add(answer, logits[answer.reader])
        for answer in decoding:
            if answer not in together:
                with self._failing(answer):
                    self._step_alone(answer)

    def _step_alone(self, answer: Answer) -> None:
        reader = answer.reader
        if not (guesses := self._guess(answer)):
            self._add(answer, reader.read(1)[0])
            return
        length = reader.length
        for logits, guess in zip(reader.try_out(guesses), [*guesses, None], strict=True):
            length += 1
            if self._add(answer, logits) != guess or answer.is_finished:
                break
        reader.settle(length)

    def _guess(self, answer: Answer) -> list[int]:
        if self._draft == "none":
            return []
        if answer not in self._drafters:
            self._drafters[answer] = (
                drafting.ContextDrafter(self._costs)
                if isinstance(self._draft, str)
                else drafting.ModelDrafter(self._draft, self._costs, CHUNK)
            )
        tokens, last = answer.reader.tokens, answer.final_length - 1
        if answer.reader.length <= self.can.steady_length:
            last = int(min(last, self.can.steady_length))
        guesses = self._drafters[answer].guess(tokens, max(last - len(tokens), 0))
        if guesses and not self.can.drafts_with(answer.reader.cache):
            self._draft, guesses = "none", []
        return guesses
