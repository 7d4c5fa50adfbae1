"""Turns an answer's tokens into text as they come."""

from typing import Any

from tokenizers.decoders import DecodeStream

BROKEN = "\N{REPLACEMENT CHARACTER}"


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder
    return {index: token.content for index, token in added.items() if token.special}


class AnswerText:
    """Holds back the bytes of an unfinished character, and what may yet become a stop string.

    `before` is the text's earlier tokens, which say whether its first word starts with a space.
    """

    def __init__(self, tokenizer: Any, before: list[int], stops: list[str]) -> None:
        self.stopped = False
        self._backend, self._stops = tokenizer.backend_tokenizer, stops
        tails = (before[-count:] for count in range(1, 5))  # a character has up to four bytes
        context = next((tail for tail in tails if BROKEN not in self._decode(tail)), [])
        self._stream = DecodeStream(context)
        self._undecoded: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._backend, token)
        except Exception:  # its only class, for bytes that spoil the characters before them
            piece, self._stream = self._decode(self._undecoded), DecodeStream([token])
        if piece is None:
            return ""
        self._undecoded.clear()
        return self._release(piece, is_last=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._decode(self._undecoded), is_last=True)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def _release(self, piece: str, *, is_last: bool) -> str:
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        undecided = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = len(text) if is_last else next(undecided, len(text))
        self._held = text[end:]
        return text[:end]
