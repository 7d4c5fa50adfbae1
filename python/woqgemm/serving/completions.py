"""Turns the body of a completion into the scheduler's requests, one for each choice."""

from typing import Any

from woqgemm.core.errors import naming
from woqgemm.serving.answer import Request, end_tokens
from woqgemm.serving.grammar import Constraint, Grammars
from woqgemm.serving.prompts import Chat, Prompts, reads
from woqgemm.serving.protocol import ChatCompletion, Completion, TextCompletion, listed
from woqgemm.serving.sampling import Bias
from woqgemm.serving.scheduler import Scheduler
from woqgemm.serving.text import BROKEN


class Completions:
    """It raises ValueError for a body that cannot be answered as it asks."""

    def __init__(self, scheduler: Scheduler, most_choices: int) -> None:
        model, tokenizer = scheduler.model, scheduler.tokenizer
        size = model.config.get_text_config(decoder=True).vocab_size
        self._prompts = Prompts(tokenizer, size, scheduler.context)
        self._grammars = Grammars(tokenizer, size, end_tokens(model, tokenizer))
        self._most_choices = most_choices

    def of_text(self, body: TextCompletion) -> list[Request]:
        given, prompts = listed(body.prompt), self._prompts
        self._count(body, len(given))
        encoded = [prompts.text(p) if isinstance(p, str) else prompts.checked(p) for p in given]
        matcher = self._matcher(body, None, [], must_call=False, parallel=False)
        logprobs = None if body.logprobs is False else body.logprobs
        return [r for tokens in encoded for r in self._choices(body, tokens, matcher, logprobs)]

    def of_chat(self, body: ChatCompletion) -> list[Request]:
        self._count(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
        tools = [
            tool.model_dump(exclude_none=True) for tool in body.tools or () if choice != "none"
        ]
        allowed = tools
        if not isinstance(choice, str):
            allowed = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
            parallel = False
        if (must_call := choice not in ("auto", "none")) and not allowed:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        messages = [message.plain() for message in body.messages]
        chat = self._prompts.chat(messages, tools or None, self._variables(body, tools))
        matcher = self._matcher(body, chat, allowed, must_call, parallel)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        requests = self._choices(body, chat.tokens, matcher, logprobs)
        for request in requests:
            request.history = chat.history
            # A grammar of the client's own covers the whole answer, whatever the model's form.
            request.parser = None if body.grammar else self._prompts.parser(chat, parallel)
        return requests

    def token_bytes(self, token: int) -> bytes:
        """As it reads after itself, since a decoder may strip the space that starts a text."""
        decode = self._prompts.tokenizer.backend_tokenizer.decode
        once, twice = (decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if BROKEN in once:
            return self._grammars.tokens.decode_bytes([token])
        return bytes(twice[len(once) :].encode())

    def _count(self, body: Completion, prompts: int) -> None:
        if (count := prompts * (body.n or 1)) > self._most_choices:
            raise ValueError(
                f"n and prompt ask for {count} choices; the limit is {self._most_choices}"
            )

    def _variables(self, body: ChatCompletion, tools: list[Any]) -> dict[str, Any]:
        variables, effort = dict(body.chat_template_kwargs or {}), body.reasoning_effort
        if effort == "none" and reads(self._prompts.template(tools or None), "enable_thinking"):
            return {"enable_thinking": False} | variables
        return variables if effort is None else {"reasoning_effort": effort} | variables

    def _matcher(
        self, body: Completion, chat: Chat | None, tools: list[Any], must_call: bool, parallel: bool
    ) -> Any:
        schema = body.content_schema()
        is_strict = any(tool["function"].get("strict") for tool in tools)
        asking = {
            "grammar": body.grammar,
            "json_schema": body.json_schema is not None,
            "response_format": schema is not None and body.json_schema is None,
            "tool_choice": must_call,
            "tools": is_strict,
        }
        if not (names := ", ".join(name for name, asks in asking.items() if asks)):
            return None
        with naming(names):
            if body.ignore_eos or (body.grammar and tools):
                raise ValueError(
                    f"it cannot go with {'ignore_eos' if body.ignore_eos else 'tools'}"
                )
            if body.grammar:
                return self._grammars.gbnf(body.grammar)
            return self._grammars.answer(chat, schema, tools, must_call, parallel)

    def _choices(
        self, body: Completion, prompt: list[int], matcher: Any, logprobs: int | None
    ) -> list[Request]:
        bias, size = body.logit_bias or {}, self._prompts.vocabulary
        if outside := [token for token in bias if not 0 <= token < size]:
            raise ValueError(f"logit_bias names token {outside[0]}; the model has 0 to {size - 1}")
        penalties = body.frequency_penalty or 0.0, body.presence_penalty or 0.0
        requests = []
        for index in range(body.n or 1):
            processors: list[Any] = [Bias(bias, *penalties)] if bias or any(penalties) else []
            request = Request(
                prompt,
                max_tokens=body.max_completion_tokens or body.max_tokens,
                settings=body.settings(),
                processors=processors + ([Constraint(matcher)] if matcher else []),
                seed=None if body.seed is None else body.seed + index,
                stops=[body.stop] if isinstance(body.stop, str) else body.stop or [],
                ignores_end=bool(body.ignore_eos),
                logprobs=logprobs,
            )
            requests.append(request)
        return requests
