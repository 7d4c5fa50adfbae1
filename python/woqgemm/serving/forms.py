"""How a family of models writes its reasoning and tool calls, and the parser that reads them."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_JSON_CALL = {"repeats": True, "content": "json", "transform": _CALL}

# transformers has no response template for these two.
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?"
            r"<\|message\|>",
            "close": ["<|end|>", "<|return|>"],
        },
        "tool_calls": _JSON_CALL
        | {
            "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)"
            r".*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
        },
    },
}
_LLAMA = {
    "start_anchor": "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "fields": {
        "content": {},
        "tool_calls": _JSON_CALL
        | {
            "open_pattern": r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*'
            r'"parameters":',
            "close_pattern": r"\}\s*\Z",
        },
    },
}


@dataclass(frozen=True)
class Form:
    """`template` reads an answer; the rest is what a grammar needs to write one."""

    template: dict[str, Any] | str  # or the type of model for which transformers has it
    reasoning: tuple[str, str] | None = None  # what opens it, and what closes it
    content: str = ""  # what opens it
    call: tuple[str, str] | None = None  # what comes before and after the arguments of tool NAME
    arguments: str = "json"  # or "xml", or "other"
    is_parallel: bool = True


_THINK = ("<think>", "</think>")
# The first whose markers are all in the chat template. A model's type would not tell: fine-tunes of
# one model have different forms.
_FORMS = {
    ("<|channel|>", "<|message|>"): Form(
        _HARMONY,
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        "<|channel|>final<|message|>",
        ("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
        is_parallel=False,
    ),
    ("<|tool_call>",): Form(
        "gemma4",
        ("<|channel>thought\n", "<channel|>"),
        call=("<|tool_call>call:NAME{", "<tool_call|>"),
        arguments="other",
    ),
    ("<tool_call>", "<function=", "<parameter="): Form(
        "qwen3_5",
        _THINK,
        call=("<tool_call>\n<function=NAME>\n", "</function>\n</tool_call>"),
        arguments="xml",
    ),
    ("<tool_call>", '"arguments'): Form(
        "qwen3", _THINK, call=('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>")
    ),
    ("<|start_header_id|>", '"parameters"'): Form(
        _LLAMA, call=('{"name": "NAME", "parameters": ', "}"), is_parallel=False
    ),
    ("</think>",): Form("qwen3", _THINK),
}


def _library_template(model_type: str) -> dict[str, Any]:
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as templates

    return dict(next(template for types, template in templates.items() if model_type in types))


def form_of(tokenizer: Any, chat_template: str) -> Form | None:
    """A tokenizer's own response template comes first."""
    source = chat_template.replace("\\", "")
    form = next((f for marks, f in _FORMS.items() if all(m in source for m in marks)), None)
    if own := getattr(tokenizer, "response_template", None):
        return replace(form, template=own) if form else Form(own)
    if form is None:
        return None
    template = _library_template(form.template) if isinstance(form.template, str) else form.template
    if form.call is None:
        template = _without_calls(template)
    reasons = form.reasoning and form.reasoning[1].partition("><")[0] in source
    return replace(form, template=template, reasoning=form.reasoning if reasons else None)


def _without_calls(template: dict[str, Any]) -> dict[str, Any]:
    return template | {"fields": {k: v for k, v in template["fields"].items() if k != "tool_calls"}}


def reads_calls(form: Form | None) -> bool:
    return (
        form is not None
        and isinstance(form.template, dict)
        and "tool_calls" in form.template["fields"]
    )


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    def extend(self, more: "Parts") -> None:
        self.content += more.content
        self.reasoning += more.reasoning
        self.calls += more.calls


class Parser:
    """Splits a stream of text. `opening` is what the prompt has already written of the turn."""

    def __init__(
        self, tokenizer: Any, form: Form, opening: str, tools: list[Any] | None, parallel: bool
    ) -> None:
        assert isinstance(form.template, dict)
        template = form.template if tools else _without_calls(form.template)
        self.markers = json.dumps([template, form.reasoning], ensure_ascii=False).replace("\\", "")
        self.calls, self._parallel = 0, parallel
        self._parser = tokenizer.get_response_parser(template, prefix=opening, tools=tools)
        self._unreported = ""  # the text since the last piece that was given out
        self._spaces: dict[str, str] = {}  # those at the end of each field that has begun

    @property
    def is_full(self) -> bool:
        return self.calls > 0 and not self._parallel

    def feed(self, text: str, is_last: bool) -> Parts:
        parts = Parts()
        self._unreported += text
        if self._parser is not None:
            try:
                self._take(self._parser.feed(text), parts)
                if is_last:
                    self._take(self._parser.finalize()[1], parts)
                return parts
            except (ValueError, KeyError, TypeError):  # a call that is malformed, or cut short
                self._parser = None
        parts.content += self._trimmed("content", self._unreported)
        self._unreported = ""
        return parts

    def _take(self, events: list[dict[str, Any]], parts: Parts) -> None:
        for event in events:
            name = event["field"]
            if event["type"] == "region_close" and name == "tool_calls":
                value = event["value"]
                for call in value if isinstance(value, list) else [value]:
                    self._call(call["function"], parts)
                self._unreported = ""
            elif event["type"] == "region_chunk" and not event["dirty"]:
                self._unreported = self._unreported.partition(event["text"])[2]
                if name == "content":
                    parts.content += self._trimmed(name, event["text"])
                elif name in _REASONING:
                    parts.reasoning += self._trimmed(name, event["text"])

    def _call(self, function: dict[str, Any], parts: Parts) -> None:
        arguments = function.get("arguments", {})
        if not self.is_full:
            text = (
                arguments if type(arguments) is str else json.dumps(arguments, ensure_ascii=False)
            )
            parts.calls.append(Call(str(function["name"]), text))
            self.calls += 1

    def _trimmed(self, name: str, text: str) -> str:
        """The white space around a field belongs to the form."""
        text = self._spaces[name] + text if name in self._spaces else text.lstrip()
        if text:
            self._spaces[name] = text[len(text.rstrip()) :]
        return text.rstrip()
