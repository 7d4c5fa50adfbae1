"""The bodies of OpenAI's requests. A field is applied, known to be harmless, or refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from woqgemm.serving.sampling import temperature_settings

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1)]
_Top = Annotated[int, Field(ge=0, le=20)]
_Texts = str | list[int] | Annotated[list[str] | list[list[int]], Field(min_length=1)]


class Refusal(Exception):
    """A request that gets a status of 4xx, and this message."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    harmless: ClassVar[tuple[str, ...]] = ()  # whatever their value
    neutral: ClassVar[dict[str, Any]] = {}  # with this value

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> "_Body":
        for name, value in (self.model_extra or {}).items():
            usual = self.neutral.get(name)
            is_neutral = value in (None, [], {}) or (type(value), value) == (type(usual), usual)
            if not is_neutral and name not in self.harmless:
                raise ValueError(f"{name} is not supported; leave it out")
        return self


class _StreamOptions(_Body):
    harmless = ("include_obfuscation",)

    include_usage: bool | None = None


class _Schema(_Body):
    harmless = ("name", "description", "strict")

    value: dict[str, Any] = Field(alias="schema", default={})


class _Format(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    value: dict[str, Any] | None = Field(alias="schema", default=None)  # llama.cpp's place for it


class Completion(_Body):
    """What is left out comes from the model's generation config."""

    harmless = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "id_slot"),
    )
    neutral: ClassVar[dict[str, Any]] = {
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
    }

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    ignore_eos: bool | None = None
    response_format: _Format | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def settings(self) -> dict[str, Any]:
        """Arguments of `generate`. A filter asks for sampling, unless the temperature is 0."""
        filters = self.model_dump(
            include={"top_p", "top_k", "min_p", "typical_p"}, exclude_none=True
        )
        if filters.get("top_k") == -1:
            filters["top_k"] = 0
        settings = ({"do_sample": True} if filters else {}) | temperature_settings(self.temperature)
        settings |= filters if settings.get("do_sample") else {}
        return settings | self.model_dump(include={"repetition_penalty"}, exclude_none=True)

    def content_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        is_json = form is not None and form.type != "text"
        if is_json + (self.json_schema is not None) + bool(self.grammar) > 1:
            raise ValueError("give only one of response_format, json_schema and grammar")
        if form is None or not is_json:
            return self.json_schema
        if form.type == "json_schema" and form.json_schema is None and form.value is None:
            raise ValueError("response_format.json_schema is missing")
        return (form.json_schema.value if form.json_schema else form.value) or {"type": "object"}


class TextCompletion(Completion):
    prompt: _Texts
    logprobs: _Top | Literal[False] | None = None


class _Part(_Body):
    harmless = ("cache_control",)

    type: Literal["text"]
    text: str


class _Called(_Body):
    harmless = ("parsed_arguments",)

    name: str
    arguments: str | dict[str, Any]


class _Call(_Body):
    harmless = ("index",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called

    def plain(self) -> dict[str, Any]:
        """Templates take the arguments as an object."""
        arguments = self.function.arguments
        try:
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError as error:
            raise ValueError(f"tool_calls: the arguments are not JSON: {error}") from None
        function = {"name": self.function.name, "arguments": arguments}
        return {"type": "function", "function": function} | ({"id": self.id} if self.id else {})


class _Message(_Body):
    harmless = ("parsed", "annotations", "cache_control")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"messages: one of the role {self.role} has no content")
        parts = self.content or ""
        content = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message |= {"role": self.role.replace("developer", "system"), "content": content}
        # gpt-oss's template refuses a call that has both content and reasoning.
        if self.reasoning_content and not (self.tool_calls and content):
            message |= dict.fromkeys(("reasoning_content", "thinking"), self.reasoning_content)
        elif self.reasoning_content:
            message |= {"reasoning_content": self.reasoning_content, "thinking": ""}
        if self.tool_calls:
            message["tool_calls"] = [call.plain() for call in self.tool_calls]
        return message


class _Function(_Body):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Body):
    type: Literal["function"]
    function: _Function


class ChatCompletion(Completion):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: _Top | None = None


class Embedding(_Body):
    harmless = ("model", "user")

    input: _Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None


def listed(texts: Any) -> list[Any]:
    """Each is a string, or a list of tokens."""
    is_one = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    return [texts] if is_one else list(texts)


_Kind = TypeVar("_Kind", bound=_Body)


def parse(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        faults = [
            ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"])))
            for fault in error.errors()[:3]
        ]
        raise Refusal(400, "; ".join(faults)) from None
