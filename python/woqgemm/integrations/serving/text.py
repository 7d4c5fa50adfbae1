"""Turns an answer's tokens into text as they come."""

from typing import Any

_BEFORE = 4  # tokens of the prompt, which tell a tokenizer whether a word starts with a space


class AnswerText:
    """Holds back the bytes of an unfinished character, and what may yet become a stop string."""

    def __init__(self, tokenizer: Any, before: list[int], stops: list[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._done, self._new = before[-_BEFORE:], list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._new.append(token)
        return self._release(is_last=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(is_last=True)

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _release(self, *, is_last: bool) -> str:
        added = self._decode(self._done + self._new)[len(self._decode(self._done)) :]
        if is_last or (added and not added.endswith("\N{REPLACEMENT CHARACTER}")):
            self._held += added
            self._done, self._new = self._new, []
        text = self._held
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        undecided = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = len(text) if is_last else next(undecided, len(text))
        self._held = text[end:]
        return text[:end]
