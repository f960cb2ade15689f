"""From the body of a request to what the engine is asked."""

import dataclasses
import functools
import json
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from jax_rwkv import chat
from jax_rwkv.generation import Sampling
from jax_rwkv.serving._settings import Refusal, Settings
from jax_rwkv.tokenizer import END_OF_TEXT

MOST_CHOICES = 128
BAN = -100  # The `logit_bias` that forbids a token.
# These do not change an answer.
IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# We lack these, but clients send them with the value that turns them off.
OFF = {
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "suffix": "",
    "best_of": 1,
    "min_p": 0,
    "repetition_penalty": 1,
}
THINK_BY_EFFORT: dict[str, chat.Think] = {
    "none": "fake",
    "minimal": "fake",
    "low": "short",
    "medium": "on",
    "high": "long",
}

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class _Strict(pydantic.BaseModel, strict=True, extra="forbid"):
    pass


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Padding, which is no part of an answer.


class _Body(_Strict):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    ignore_eos: bool = False
    # Fields of `Sampling`, which checks their ranges.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_decay: float | None = None
    official_order: bool | None = None


class _CompletionBody(_Body):
    prompt: Any
    logprobs: Alternatives | None = None
    echo: bool = False


class _ChatBody(_Body):
    messages: Objects
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Objects = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None


Body = TypeVar("Body", bound=_Body)


class Order(NamedTuple):
    """A checked request. It has `n` choices for each prompt."""

    prompts: list[list[int]]
    n: int
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...]
    seed: int
    stream: bool
    streams_usage: bool
    alternatives: int | None = None  # None asks for no log-probabilities at all.
    echoes: list[str] | None = None
    reader: Callable[[], chat.ReplyReader] | None = None  # Only a chat has one.
    most_calls: int | None = None


def completion(content: bytes, settings: Settings) -> Order:
    body = _parse(content, _CompletionBody, settings)
    if body.echo and body.logprobs is not None:
        raise _lacking("echo", "`echo` with `logprobs`")
    given = body.prompt
    if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
        given = [given]
    if len(given) * body.n > MOST_CHOICES:
        raise Refusal(f"A request may ask for {MOST_CHOICES} choices in all.", "prompt")
    prompts = [_checked_length(_ids(prompt, settings), "prompt", settings) for prompt in given]
    order = _order(body, prompts, min(16, settings.limits.new_tokens), settings)
    if body.echo:
        echoes = [p if isinstance(p, str) else settings.tokenizer.decode(p) for p in given]
        order = order._replace(echoes=echoes)
    return order._replace(alternatives=body.logprobs)


def chat_completion(content: bytes, settings: Settings) -> Order:
    body = _parse(content, _ChatBody, settings)
    if body.top_logprobs and not body.logprobs:
        raise Refusal("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise Refusal("`max_tokens` and `max_completion_tokens` differ.", "max_tokens")
        body.max_tokens = body.max_completion_tokens
    think = THINK_BY_EFFORT.get(body.reasoning_effort or "", settings.think)
    options: dict[str, Any] = _tool_options(body) | {"think": think}
    try:
        prompt = chat.prompt(body.messages, settings.tokenizer, **options)
    except ValueError as error:
        raise Refusal(str(error), "messages") from None
    prompts = [_checked_length(prompt, "messages", settings)]
    return _order(body, prompts, settings.limits.new_tokens, settings, chat.STOP)._replace(
        alternatives=body.top_logprobs if body.logprobs else None,
        reader=functools.partial(chat.ReplyReader, **options),
        most_calls=None if body.parallel_tool_calls else 1,
    )


def check_model(name: str | None, settings: Settings) -> None:
    if name not in (None, settings.name):
        message = f"There is no model {name!r:.200} here, only {settings.name!r}."
        raise Refusal(message, "model", "model_not_found", 404)


def _lacking(param: str, what: str) -> Refusal:
    return Refusal(f"This server does not support {what}.", param, "unsupported_parameter")


def _parse(content: bytes, kind: type[Body], settings: Settings) -> Body:
    try:
        given = json.loads(content)
    except ValueError as error:
        raise Refusal(f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    fields, known = {}, kind.model_fields
    for name, value in given.items():
        if value is None or name in IGNORED or value == OFF.get(name):
            continue
        if name not in known:
            other = f" other than {json.dumps(OFF[name])}" if name in OFF else ""
            raise _lacking(name[:100], f"`{name:.100}`{other}")
        fields[name] = value
    try:
        body = kind.model_validate(fields)
    except pydantic.ValidationError as errors:
        first = errors.errors()[0]
        where = ".".join(map(str, first["loc"]))[:100]
        raise Refusal(f"`{where}`: {first['msg']}.", where) from None
    check_model(body.model, settings)
    return body


def _ids(prompt: Any, settings: Settings) -> list[int]:
    if isinstance(prompt, str):
        return settings.tokenizer.encode(prompt) or [END_OF_TEXT]
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise Refusal("`prompt` must be a string, a list of ids, or a list of those.", "prompt")
    if not 0 <= min(prompt) <= max(prompt) < (size := settings.tokenizer.vocab_size):
        raise Refusal(f"The ids of `prompt` must be in 0..{size - 1}.", "prompt")
    return prompt


def _checked_length(ids: list[int], param: str, settings: Settings) -> list[int]:
    if len(ids) > (most := settings.limits.prompt_tokens):
        message = f"The prompt has {len(ids):,} tokens, and this server takes {most:,}."
        raise Refusal(message, param, "context_length_exceeded")
    return ids


def _order(
    body: _Body,
    prompts: list[list[int]],
    usual_tokens: int,
    settings: Settings,
    ends_of_turn: tuple[str, ...] = (),
) -> Order:
    max_tokens = usual_tokens if body.max_tokens is None else body.max_tokens
    if max_tokens > (most := settings.limits.new_tokens):
        raise Refusal(f"This server generates at most {most:,} tokens a choice.", "max_tokens")
    return Order(
        prompts,
        body.n,
        max_tokens,
        _sampling(body, settings.sampling),
        (*body.stop, *(() if body.ignore_eos else ends_of_turn)),
        body.seed % 2**32,
        body.stream,
        bool(body.stream_options.include_usage),
    )


def _sampling(body: _Body, usual: Sampling) -> Sampling:
    names = {field.name for field in dataclasses.fields(Sampling)}
    changes = body.model_dump(include=names, exclude_none=True)
    if not all(id_.isdecimal() and bias in (0, BAN) for id_, bias in body.logit_bias.items()):
        raise _lacking("logit_bias", f"`logit_bias` other than token ids with {BAN}, a ban")
    bans = [int(id_) for id_, bias in body.logit_bias.items() if bias]
    if body.ignore_eos:
        changes["stop_tokens"] = ()
    return dataclasses.replace(usual, banned_tokens=(*usual.banned_tokens, *bans), **changes)


def _tool_options(body: _ChatBody) -> dict[str, Any]:
    """The keywords of `chat.prompt` that offer the tools."""
    by_name = {}
    for tool in body.tools:
        match tool:
            case {"function": {"strict": True}}:
                raise _lacking("tools", "`strict` tools")
            case {"type": "function", "function": {"name": str(name)}} if name not in by_name:
                by_name[name] = tool
            case _:
                message = 'Each tool must have "type": "function", and a function name of its own.'
                raise Refusal(message, "tools")
    match body.tool_choice:
        case "none":
            return {}
        case "auto":
            return {"tools": body.tools}
        case "required" if by_name:
            return {"tools": body.tools, "must_call": True}
        case {"type": "function", "function": {"name": str(name)}} if name in by_name:
            return {"tools": [by_name[name]], "must_call": True}
    message = '`tool_choice` must be "none", "auto" or, with `tools`, "required" or one of them.'
    raise Refusal(message, "tool_choice")
