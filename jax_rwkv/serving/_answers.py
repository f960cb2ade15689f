"""From the engine's events to OpenAI's objects."""

import abc
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import pydantic_core

from jax_rwkv.generation import Event
from jax_rwkv.serving._requests import Order
from jax_rwkv.serving._settings import Refusal, Settings
from jax_rwkv.serving._worker import Ticket
from jax_rwkv.tokenizer import Tokenizer

Object = dict[str, Any]
LEAST_LOG_PROBABILITY = -9999.0  # JSON has no infinity.
# Several times as fast as `json`. In ASCII, because some clients take U+2028 for a line's end.
_to_json = functools.partial(pydantic_core.to_json, ensure_ascii=True)


def _bytes_of(token: int, tokenizer: Tokenizer) -> bytes:
    if token >= tokenizer.vocab_size:  # The model's vocabulary is padded.
        return b""
    return tokenizer.pieces[token] if tokenizer.pieces else tokenizer.decode([token]).encode()


class _Choice(abc.ABC):
    """Writes one choice, whole or in parts."""

    ID: str
    WHOLE: str
    PART: str

    def __init__(self, index: int, order: Order, tokenizer: Tokenizer) -> None:
        self._index, self._order, self._tokenizer = index, order, tokenizer

    @abc.abstractmethod
    def write(self, events: Sequence[Event]) -> Object | None:
        """What the next events add, if anything."""

    def _scored(self, token: int, log_probability: float) -> Object:
        piece = _bytes_of(token, self._tokenizer)
        return {
            "token": piece.decode(errors="backslashreplace"),
            "logprob": max(LEAST_LOG_PROBABILITY, log_probability),
            "bytes": list(piece),
        }

    def _scores(self, events: Sequence[Event]) -> list[Object]:
        return [
            self._scored(event.token, event.log_probability)
            | {"top_logprobs": [self._scored(*pair) for pair in event.alternatives]}
            for event in events
            if event.token is not None and event.log_probability is not None
        ]


class _TextChoice(_Choice):
    ID, WHOLE, PART = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, order: Order, tokenizer: Tokenizer) -> None:
        super().__init__(index, order, tokenizer)
        self._echo = order.echoes[index // order.n] if order.echoes else ""
        self._decode, self._offset = tokenizer.decoder(), 0

    def write(self, events: Sequence[Event]) -> Object | None:
        text, self._echo = self._echo + "".join([event.text for event in events]), ""
        reason = events[-1].finish_reason
        logprobs = None if self._order.alternatives is None else self._logprobs(events)
        if not (text or reason or logprobs):
            return None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, events: Sequence[Event]) -> Object:
        scores, offsets = self._scores(events), []
        for event in events:
            if event.token is not None:
                offsets.append(self._offset)
                self._offset += len(self._decode([event.token]))
        return {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*score["top_logprobs"], score)}
                for score in scores
            ],
            "text_offset": offsets,
        }


class _ChatChoice(_Choice):
    ID, WHOLE, PART = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, order: Order, tokenizer: Tokenizer) -> None:
        super().__init__(index, order, tokenizer)
        assert order.reader
        self._read = order.reader()

    def write(self, events: Sequence[Event]) -> Object | None:
        order = self._order
        reason: str | None = events[-1].finish_reason
        reply = self._read("".join([event.text for event in events]), final=reason is not None)
        message: Object = {}
        if not order.stream:
            message = {"role": "assistant", "content": None if reply.tool_calls else ""}
        if reply.content:
            message["content"] = reply.content
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            reason = "tool_calls"
            message["tool_calls"] = [
                {
                    **({"index": index} if order.stream else {}),
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for index, call in enumerate(reply.tool_calls[: order.most_calls])
            ]
        logprobs = None if order.alternatives is None else {"content": self._scores(events)}
        if not (message or reason or logprobs):
            return None
        return {
            "index": self._index,
            "delta" if order.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": reason,
        }


class Answer:
    def __init__(self, order: Order, ticket: Ticket, settings: Settings) -> None:
        kind = _ChatChoice if order.reader else _TextChoice
        self._order, self._ticket = order, ticket
        self._choices = {
            request: kind(index, order, settings.tokenizer)
            for index, request in enumerate(ticket.requests)
        }
        self._head = {
            "id": f"{kind.ID}-{secrets.token_hex(12)}",
            "object": kind.PART if order.stream else kind.WHOLE,
            "created": int(time.time()),
            "model": settings.name,
        }

    async def whole(self) -> bytes:
        events = await self._ticket.take(until_the_end=True)
        choices = [choice.write(events[request]) for request, choice in self._choices.items()]
        return _to_json(self._head | {"choices": choices, "usage": self._usage()})

    async def stream(self) -> AsyncIterator[bytes]:
        """Server-sent events. Tokens that came while the client was not reading go out as one."""
        head = self._head | ({"usage": None} if self._order.streams_usage else {})
        frame = b'data: %s,"choices":[%%s]}\n\n' % _to_json(head)[:-1].replace(b"%", b"%%")
        # In chunks of their own: OpenAI's client counts a first chunk's log-probabilities twice.
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        roles = [{"index": i} | role for i in range(len(self._choices)) if self._order.reader]
        try:
            while events := await self._ticket.take():
                while roles:
                    yield frame % _to_json(roles.pop(0))
                for request, new in events.items():
                    if part := self._choices[request].write(new):
                        yield frame % _to_json(part)
        except Refusal as refusal:
            yield b"data: %s\n\n" % _to_json(refusal.body)
            return
        if self._order.streams_usage:
            yield b"data: %s\n\n" % _to_json(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self) -> Object:
        requests = self._ticket.requests
        firsts = requests[:: self._order.n]  # A prompt counts once, however many choices it has.
        read, made = sum(r.prompt_tokens for r in firsts), sum(len(r.tokens) for r in requests)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }
