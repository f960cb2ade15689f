"""RWKV's official chat template, for training and generation alike. docs/data.md is the manual.

    System: S\\n\\nUser: U\\n\\nAssistant: A\\n\\nUser: U\\n\\nAssistant:

Messages and tools are dictionaries in OpenAI's form.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

__all__ = ["STOP", "Reply", "ReplyReader", "Think", "ToolCall", "encode", "prompt"]

Message = Mapping[str, Any]
Tool = Mapping[str, Any]
Think = Literal["fake", "on", "short", "long"]

STOP = ("\n\nUser:", "\n\nSystem:", "\n\nAssistant:")  # Token 0 ends a reply too.
END_OF_TURN = "\n\n"
# For each mode: what follows the user's text, and how the answer opens. The model writes the ">".
THINK_MODES: dict[Think | None, tuple[str, str]] = {
    None: ("", ""),
    "fake": ("", " <think></think"),
    "on": ("", " <think"),
    "short": (" (think a bit)", " <think"),
    "long": (" (think a lot)", " <think"),
}
_LABELS = {
    "system": "System: ",
    "developer": "System: ",
    "user": "User: ",
    "tool": "User: Function output:\n",
    "function": "User: Function output:\n",
    "assistant": "Assistant:",
}
_FENCE = "```json\n"
_SPACE_BEFORE_A_LABEL = re.compile(r"(?<!\s)\s++(?=(?:System|User|Assistant):)")
# An answer is tokenised apart at each place where a prompt can end.
_PROMPT_ENDS = re.compile(rf"( <think)?(></think)?((?:>\n| ){_FENCE})?(.*)", re.DOTALL)
_CALL = re.compile(r"(?:```json|<tool_call>)?\s*(?=\{)")
_END_OF_CALL = re.compile(r"\s*(?:```|</tool_call>)?\s*")


def encode(
    messages: Sequence[Message], tokenizer: Tokenizer, *, tools: Sequence[Tool] = ()
) -> tuple[list[int], list[bool]]:
    """A conversation's ids, and for each whether it belongs to an answer or its end of turn.

    Unless the last message is the assistant's, the ids end with "Assistant:". They never hold
    token 0, and those of a conversation begin with those of each of its earlier prompts.
    """
    ids: list[int] = []
    is_answer: list[bool] = []
    for text, learned in pieces(messages, tools):
        ids += encode_text(text, tokenizer)
        is_answer += [learned] * (len(ids) - len(is_answer))
    return ids, is_answer


def prompt(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    *,
    tools: Sequence[Tool] = (),
    think: Think | None = None,
    must_call: bool = False,
) -> list[int]:
    """The ids after which a model writes the next answer. `ReplyReader` reads what it writes.

    `must_call` opens the answer as a call of one of `tools`, which leaves no room to think.
    """
    if must_call and not tools:
        raise ValueError("must_call needs tools.")
    parts = pieces(messages, tools, think, _opening(think, must_call))
    return [token for text, _ in parts for token in encode_text(text, tokenizer)]


def encode_text(text: str, tokenizer: Tokenizer) -> list[int]:
    """As `tokenizer.encode`, but the name of token 0, such as <|endoftext|>, is spelled out."""
    ids = tokenizer.encode(text)
    if END_OF_TEXT not in ids:
        return ids
    name = tokenizer.decode([END_OF_TEXT])
    parts = re.split(f"(?<={re.escape(name[:1])})(?={re.escape(name[1:])})", text)
    ids = [token for part in parts for token in tokenizer.encode(part)]
    if END_OF_TEXT in ids:
        raise ValueError(f"a message holds {name!r}, which this tokenizer keeps for a text's end.")
    return ids


def pieces(
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    think: Think | None = None,
    opening: str | None = None,
) -> Iterator[tuple[str, bool]]:
    """The text, cut where its tokens must not merge, and whether each piece is an answer's."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of at least one; got {messages!r:.40}.")
    pending, tool_list = "", _tool_list(tools)
    for index, message in enumerate(messages):
        try:
            role, text = _read(message, think)
        except ValueError as error:
            raise ValueError(f"message {index + 1}: {error}.") from None
        if tool_list and index == 0:
            if _LABELS[role] == _LABELS["system"]:
                text = f"{tool_list}\n{text}"
            else:
                pending = _LABELS["system"] + tool_list + END_OF_TURN
        pending += _LABELS[role]
        if role == "assistant":
            yield pending, False
            yield from _answer_pieces(text + END_OF_TURN)
            pending = ""
        else:
            pending += _without_turns(text).rstrip() + END_OF_TURN
    if pending or opening is not None:
        yield pending + _LABELS["assistant"], False
        yield from _answer_pieces(opening or "")


def _answer_pieces(text: str) -> Iterator[tuple[str, bool]]:
    found = _PROMPT_ENDS.fullmatch(text)
    assert found
    return ((piece, True) for piece in found.groups() if piece)


def _opening(think: Think | None, must_call: bool) -> str:
    if think not in THINK_MODES:
        raise ValueError(f"think must be one of {list(THINK_MODES)}; got {think!r}.")
    if must_call:
        return f"{THINK_MODES[think][1]}>\n{_FENCE}" if think == "fake" else f" {_FENCE}"
    return THINK_MODES[think][1]


def _without_turns(text: str) -> str:
    """Closes each blank line that, with the label after it, would start another turn."""
    if not any(stop.lstrip() in text for stop in STOP):  # Far quicker than the pattern.
        return text
    return _SPACE_BEFORE_A_LABEL.sub(
        lambda space: "\n" if len(f".{space[0]}.".splitlines()) > 2 else space[0], text
    )


def _text(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and "text" in part for part in content):
            raise ValueError("a part of its content is not text")
        texts = [part["text"] for part in content]
    else:
        texts = [content]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"its content is {text!r:.40}, not a string")
    return "\n".join(texts).replace("\r\n", "\n").strip()


def _read(message: Message, think: Think | None) -> tuple[str, str]:
    """The role, and the text that follows its label."""
    if not isinstance(message, Mapping):
        raise ValueError(f'it is {message!r:.40}, not an object with "role" and "content"')
    role = message.get("role")
    if not isinstance(role, str) or role not in _LABELS:
        raise ValueError(f"its role is {role!r:.40}, not one of {', '.join(_LABELS)}")
    if role != "assistant":
        text = re.sub(r"\n\n+", "\n", _text(message.get("content")))
        return role, text + (THINK_MODES[think][0] if role == "user" else "")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise ValueError("its tool_calls are not a list")
    content = message.get("content")
    parts = [_text("" if calls and content is None else content), *map(_call_text, calls)]
    reasoning = _text(message.get("reasoning_content") or "")
    if reasoning or (think == "fake" and not parts[0].startswith("<think>")):
        parts.insert(0, f"<think>{reasoning}</think>")
    text = _without_turns("\n".join(filter(None, parts)))
    return role, text and f" {text}"


def _function(value: Any, what: str) -> Mapping[str, Any]:
    """Unwraps OpenAI's {"type": "function", "function": ...}."""
    function = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"{what} must be an object with a function's name; got {value!r:.40}")
    return function


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _tool_list(tools: Sequence[Tool]) -> str:
    if not tools:
        return ""
    listed = ",\n".join(_json(_function(tool, "a tool")) for tool in tools)
    return _without_turns(f"Tools:\n[\n{listed}\n]\nReturn only a JSON function call.")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _tool_call(value: Any) -> ToolCall:
    function = _function(value, "a tool call")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']!r:.40} are not a JSON object")
    return ToolCall(function["name"], arguments)


def _call_text(value: Any) -> str:
    return f"{_FENCE}{_json(_tool_call(value)._asdict())}\n```"


class Reply(NamedTuple):
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyReader:
    """Sorts what a model writes after `prompt`, given the same options, into a `Reply`.

    Each call takes the next text and returns what that adds. What may yet turn out to be a tag, a
    call or trailing space is held back until it is known, or `final` is true. A call that is
    malformed, or names none of `tools`, stays content.
    """

    def __init__(
        self, *, tools: Sequence[Tool] = (), think: Think | None = None, must_call: bool = False
    ) -> None:
        self._names = {_function(tool, "a tool")["name"] for tool in tools}
        self._text = _opening(think, must_call)
        self._is_thinking = "<think" in self._text
        self._given = Reply()

    def __call__(self, text: str, final: bool = False) -> Reply:
        self._text += text
        before, now = self._given, self._so_far(final)
        self._given = now
        content = now.content.removeprefix(before.content)
        return Reply(content, now.reasoning.removeprefix(before.reasoning), now.tool_calls)

    def _so_far(self, final: bool) -> Reply:
        text, reasoning = self._text.lstrip(), ""
        if "<think>".startswith(text) and not final:
            return Reply()
        if text.startswith("<think>") or self._is_thinking:
            thought = text.removeprefix("<think").removeprefix(">")
            reasoning, closed, text = thought.partition("</think")
            if not closed and not final:
                reasoning = reasoning[: _start_of(reasoning, "</think")]
            text = text.removeprefix(">").lstrip()
        calls: tuple[ToolCall, ...] = ()
        if self._names:
            marks = "```json", "<tool_call>"
            start = 0 if text.startswith("{") else min(_start_of(text, mark) for mark in marks)
            calls = self._calls(text[start:]) if final else ()
            if calls or not final:
                text = text[:start]
        return Reply(text.rstrip(), reasoning.strip(), calls)

    def _calls(self, text: str) -> tuple[ToolCall, ...]:
        calls, place = [], 0
        while (opened := _CALL.match(text, place)) is not None:
            try:
                value, place = json.JSONDecoder().raw_decode(text, opened.end())
                calls.append(_tool_call(value))
            except (ValueError, RecursionError):
                return ()
            if closed := _END_OF_CALL.match(text, place):
                place = closed.end()
        is_whole = place == len(text) and all(call.name in self._names for call in calls)
        return tuple(calls) if is_whole else ()


def _start_of(text: str, mark: str) -> int:
    """Where `mark` stands in `text`, or may stand once there is more; otherwise its length."""
    if (found := text.find(mark)) >= 0:
        return found
    places = range(max(len(text) - len(mark), 0), len(text) + 1)
    return next(place for place in places if mark.startswith(text[place:]))
