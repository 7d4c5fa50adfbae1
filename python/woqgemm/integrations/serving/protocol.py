"""The bodies of OpenAI's requests for completions, as far as they can be honoured."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

# Fields that would change the answer in a way that is not offered, and their harmless values.
# Any other unknown field, such as `user` or `metadata`, is ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Refusal(Exception):
    """A request that gets a status of 4xx, and this message."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Body):
    include_usage: bool | None = None


class Completion(_Body):
    """What is left out comes from the model's generation config."""

    model_config = ConfigDict(extra="allow")

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _refuse_what_is_not_offered(self) -> "Completion":
        for name, value in (self.model_extra or {}).items():
            harmless = any(
                type(value) is type(v) and value == v for v in _UNSUPPORTED.get(name, ())
            )
            if name in _UNSUPPORTED and value is not None and not harmless:
                raise ValueError(f"{name} is not supported; leave it out")
        return self


class TextCompletion(Completion):
    prompt: str | list[int] | Annotated[list[str], Field(min_length=1, max_length=1)]


class _Part(_Body):
    type: Literal["text"]
    text: str


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return {"role": self.role.replace("developer", "system"), "content": "".join(parts)}


class ChatCompletion(Completion):
    messages: Annotated[list[_Message], Field(min_length=1)]


def parse(kind: type[Completion], body: bytes) -> Completion:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        faults = [
            ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"])))
            for fault in error.errors()[:3]
        ]
        raise Refusal(400, "; ".join(faults)) from None
