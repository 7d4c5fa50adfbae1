"""Turns a text or a conversation into tokens, or says why it cannot be answered."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

from woqgemm.serving.forms import Form, Parser, form_of, reads_calls
from woqgemm.serving.prefixes import common_length

_PIECE = 1 << 14  # characters. Tokenizing takes some 250 bytes for each
_CUT_TOKENS = 16  # that a cut through a word may add, at most


class TooLong(ValueError):
    pass


@dataclass
class Chat:
    tokens: list[int]
    history: int  # tokens before the assistant's turn
    opening: str  # the text after them
    form: Form | None
    tools: list[Any] | None


class Prompts:
    """A prompt has fewer than `context` tokens, so that an answer has at least one."""

    def __init__(self, tokenizer: Any, vocabulary: int, context: float) -> None:
        self.tokenizer, self.vocabulary, self._context = tokenizer, vocabulary, context
        self._form = functools.cache(functools.partial(form_of, tokenizer))

    def text(self, text: str, **options: Any) -> list[int]:
        self._refuse_a_flood(text)
        return self.checked(self._encode(text, **options))

    def checked(self, tokens: list[int]) -> list[int]:
        if not 0 < len(tokens) < self._context:
            raise (TooLong if tokens else ValueError)(self._length_fault(len(tokens)))
        if outside := [token for token in tokens if not 0 <= token < self.vocabulary]:
            limit = f"the model has 0 to {self.vocabulary - 1}"
            raise ValueError(f"the prompt holds token {outside[0]}; {limit}")
        return tokens

    def chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> Chat:
        template = self.template(tools)
        form = self._form(template)
        self._refuse_what_is_unread(template, messages, tools, variables or {})
        if tools and not reads_calls(form):
            raise ValueError("tools: the form of this model's tool calls is not known")
        options = {"chat_template": template, "tokenize": False, **(variables or {})}
        text = self._render(messages, tools, add_generation_prompt=True, **options)
        tokens = self.text(text, add_special_tokens=False)
        before = self._render(messages, tools, add_generation_prompt=False, **options)
        history = common_length(tokens, self._encode(before, add_special_tokens=False))
        history = min(history, len(tokens) - 1)
        return Chat(tokens, history, self.tokenizer.decode(tokens[history:]), form, tools)

    def parser(self, chat: Chat, parallel: bool = True) -> Parser | None:
        if chat.form is None or not (chat.tools or chat.form.reasoning or not chat.form.call):
            return None
        return Parser(self.tokenizer, chat.form, chat.opening, chat.tools, parallel)

    def template(self, tools: list[Any] | None) -> str:
        if self.tokenizer.chat_template is None:
            raise ValueError("the model has no chat template, so it can only continue a text")
        return str(self.tokenizer.get_chat_template(tools=tools))

    def _refuse_what_is_unread(
        self, template: str, messages: list[Any], tools: Any, variables: dict[str, Any]
    ) -> None:
        reserved = {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        if taken := reserved & variables.keys():
            raise ValueError(f"chat_template_kwargs may not set {min(taken)}")
        given = [*variables, *(["tools"] if tools else [])]
        given += ["tool_calls" for message in messages if "tool_calls" in message][:1]
        for name in given:
            if not reads(template, name):
                raise ValueError(f"the model's chat template does not read {name}; leave it out")

    def _render(self, messages: list[Any], tools: list[Any] | None, **options: Any) -> str:
        render = functools.partial(self.tokenizer.apply_chat_template, messages, **options)
        try:
            try:
                return str(render(tools=tools))
            except TypeError:  # some templates loop over the tools without asking if there are any
                return str(render(tools=tools or []))
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refuses the messages: {error}") from None

    def _encode(self, text: str, **options: Any) -> list[int]:
        return list(self.tokenizer(text, verbose=False, **options).input_ids)

    def _refuse_a_flood(self, text: str) -> None:
        """Counts a long text's tokens piece by piece, and stops once there are too many."""
        count = 0
        for end in range(_PIECE, len(text), _PIECE):
            count += len(self._encode(text[end - _PIECE : end])) - _CUT_TOKENS
            if count >= self._context:
                raise TooLong(self._length_fault(f"more than {count}"))

    def _length_fault(self, count: object) -> str:
        limit = f"; it must have 1 to {self._context - 1}" if self._context < float("inf") else ""
        return f"the prompt has {count} tokens{limit}"


def reads(template: str, name: str) -> bool:
    return re.search(rf"\b{re.escape(name)}\b", template) is not None
