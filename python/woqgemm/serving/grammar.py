"""Holds an answer to a JSON schema, a tool's parameters or a grammar, with llguidance."""

import functools
import json
import re
from typing import Any

import llguidance
import llguidance.hf
import numpy
import torch
from torch import Tensor

from woqgemm.serving.forms import Form
from woqgemm.serving.prompts import Chat

_ANY_TEXT = "/(?s:.*)/"  # it takes no special token
# With free white space, a small model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """A logits processor that leaves the tokens which the grammar allows next."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher, self._has_begun = matcher.deep_copy(), False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            self._matcher.consume_token(int(ids[0, -1]))
        self._has_begun = True
        mask = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
        if self._matcher.is_error():
            raise ValueError(f"the grammar failed: {self._matcher.get_error()}")
        allowed = numpy.unpackbits(mask, count=scores.shape[1], bitorder="little")
        return scores.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, ends: list[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, vocabulary, ends

    @functools.cached_property
    def tokens(self) -> llguidance.LLTokenizer:
        size = max(self._size, len(self._tokenizer))
        return llguidance.hf.from_tokenizer(self._tokenizer, size, self._ends or None)

    def gbnf(self, text: str) -> llguidance.LLMatcher:
        try:
            grammar = llguidance.grammar_from("gbnf", text)
        except Exception as error:  # its parser has no class of its own
            raise ValueError(str(error)) from None
        return self._matcher(grammar)

    def answer(
        self, chat: Chat | None, schema: Any, tools: list[Any], must_call: bool, parallel: bool
    ) -> llguidance.LLMatcher:
        """Free reasoning, then calls of `tools` or content, which follows `schema` if given."""
        form = (chat and chat.form) or Form({})
        rules = _Rules(self._tokenizer, self.tokens)
        choices = []
        if tools:
            if form.call is None:
                raise ValueError("it cannot be enforced for the form of this model's tool calls")
            call = rules.add(" | ".join(rules.call(form, tool["function"]) for tool in tools))
            choices.append(f'{call} ("\\n"? {call})*' if parallel and form.is_parallel else call)
        if not must_call and schema is not None:
            choices.append(f"{rules.literal(form.content)} {rules.json(schema)}")
        elif not must_call and form.call is not None:
            if rules.starts_specially(form.call[0]):
                choices.append(f"{rules.literal(form.content)} {_ANY_TEXT} ({choices[0]})?")
            else:
                choices.append(rf"/[^\s{form.call[0][0]}](?s:.*)/")
        start = f"{rules.reasoning(form, chat.opening if chat else '')} ({' | '.join(choices)})"
        return self._matcher("\n".join([f"start: {start}", *rules.lines]))

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        if not self._ends:
            raise ValueError("it needs a model with an end token")
        matcher = llguidance.LLMatcher(self.tokens, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error().partition("\n")[0])
        return matcher


class _Rules:
    """Writes rules in llguidance's Lark. Each method returns an expression."""

    def __init__(self, tokenizer: Any, tokens: llguidance.LLTokenizer) -> None:
        self.lines: list[str] = []
        added = tokenizer.get_added_vocab()
        self._special = {text: at for text, at in added.items() if tokens.is_special_token(at)}

    def add(self, expression: str, attributes: str = "") -> str:
        self.lines.append(f"rule{len(self.lines)}{attributes}: {expression}")
        return f"rule{len(self.lines) - 1}"

    def starts_specially(self, text: str) -> bool:
        return text.startswith(tuple(self._special))

    def literal(self, text: str) -> str:
        found = [re.escape(token) for token in self._special if token in text]
        parts = re.split(f"({'|'.join(found)})", text) if found else [text]
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part)
            for part in parts
            if part
        )

    def until(self, end: str) -> str:
        if self.starts_specially(end):
            return f"{_ANY_TEXT} {self.literal(end)}"
        return self.add(f"{_ANY_TEXT} {json.dumps(end)}", "[lazy]")

    def json(self, schema: dict[str, Any]) -> str:
        return self.add(f"%json {json.dumps({'x-guidance': _SPACING} | schema)}")

    def reasoning(self, form: Form, opening: str) -> str:
        if form.reasoning is None or form.reasoning[1] in opening:
            return ""
        start, end = form.reasoning
        rest = rf"{self.until(end)} /\n{{1,2}}/?"
        return rest if start in opening else f"({self.literal(start)} {rest})?"

    def call(self, form: Form, function: dict[str, Any]) -> str:
        assert form.call is not None
        start, end = self.literal(form.call[0].replace("NAME", function["name"])), form.call[1]
        schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in schema:  # a function takes no argument that it does not name
            schema = {"additionalProperties": False} | schema
        if form.arguments == "json":
            return f"{start} {self.json(schema)} {self.literal(end)}"
        if form.arguments == "xml":
            return f"{start} {self._parameters(schema)} {self.literal(end)}"
        if function.get("strict"):
            raise ValueError("strict cannot be enforced for the form of this model's tool calls")
        quote = self.literal('<|"|>')
        return f"{start} ({_ANY_TEXT} {quote})* {self.until(end)}"

    def _parameters(self, schema: dict[str, Any]) -> str:
        """A string stands bare between its tags, and any other value as JSON."""
        parts, end = [], "\n</parameter>\n"
        for name, kind in schema.get("properties", {}).items():
            if kind.get("type") != "string":
                value = f"{self.json({'$defs': schema.get('$defs', {})} | kind)} {json.dumps(end)}"
            elif "enum" in kind:
                value = f"({' | '.join(json.dumps(word + end) for word in kind['enum'])})"
            else:
                value = self.until(end)
            start = json.dumps(f"<parameter={name}>\n")
            parts.append(f"({start} {value}){'' if name in schema.get('required', ()) else '?'}")
        return " ".join(parts)
