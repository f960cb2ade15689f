"""Records of text or of a chat, from JSON Lines, a JSON array or Parquet."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jax_rwkv import chat
from jax_rwkv._extras import import_optional
from jax_rwkv.data._streams import Advance, UndecodableError, open_text

MOST_CHARACTERS = 2**28  # Of one record.
KINDS = "text", "messages", "conversations", "instruction"  # The first that a record has counts.
COLUMNS = *KINDS, "tools", "system", "input", "output", "history"
ADVICE = 'A record has "text", or is a chat: "messages", "conversations" or "instruction".'
SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_NOT_A_CHARACTER = re.compile("[\x00\ud800-\udfff]")  # JSON's escapes can spell these.
_SPACE = re.compile(r"\s*")

Document = str | list[tuple[str, bool]]  # A text, or a chat's `chat.pieces`.
Records = Iterator[tuple[str, Any]]  # Where each stands, such as "line 3", and its value.


def _checked(text: str, name: str) -> str:
    if (not text.isascii() or "\0" in text) and (found := _NOT_A_CHARACTER.search(text)):
        raise ValueError(f'its "{name}" holds {json.dumps(found[0])}, which is not a character')
    return text


def _field(record: dict[str, Any], name: str, kind: type, required: bool = True) -> Any:
    value = record.get(name)
    if value is None and not required:
        return kind()
    if name not in record:
        raise ValueError(f'it has no "{name}", only {", ".join(map(json.dumps, record)) or "{}"}')
    if not isinstance(value, kind):
        wanted = "a string" if kind is str else "a list"
        raise ValueError(f'its "{name}" is {json.dumps(value, default=repr):.40}, not {wanted}')
    return value


def _message(turn: Any) -> Any:
    """A turn in OpenAI's or ShareGPT's form, in OpenAI's. `chat` reports what is wrong with it."""
    if not isinstance(turn, dict) or not isinstance(
        role := turn.get("role") or turn.get("from"), str
    ):
        return turn
    role, content = role.strip().lower(), turn.get("content", turn.get("value"))
    if role == "function_call" and isinstance(content, str):
        calls = _parsed(content)
        return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    return turn | {"role": SHAREGPT_ROLES.get(role, role), "content": content}


def _alpaca_turns(record: dict[str, Any]) -> list[dict[str, Any]]:
    instruction = _field(record, "instruction", str).rstrip()
    question = f"{instruction}\n{_field(record, 'input', str, False)}"
    pairs = [*_field(record, "history", list, False), [question, _field(record, "output", str)]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError('its "history" is not a list of [question, answer]')
    roles = "user", "assistant"
    return [{"role": r, "content": t} for pair in pairs for r, t in zip(roles, pair, strict=True)]


def document_of(record: Any) -> Document:
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    # A table gives each row all of its columns, so a null stands back for a key with a value.
    present = [name for name in KINDS if name in record]
    kind = min(present, key=lambda name: record[name] is None, default="text")
    if kind == "text":
        return _checked(_field(record, "text", str), "text")
    turns = _alpaca_turns(record) if kind == "instruction" else _field(record, kind, list)
    system = _field(record, "system", str, False)
    messages = [{"role": "system", "content": system}] * bool(system) + list(map(_message, turns))
    if isinstance(tools := record.get("tools"), str) and tools:
        record = record | {"tools": _parsed(tools)}
    pieces = list(chat.pieces(messages, _field(record, "tools", list) if tools else ()))
    if not any(is_answer for _, is_answer in pieces):
        raise ValueError("it has no answer to learn")
    if not pieces[-1][1]:  # Nothing follows the last question, so its answer is not begun.
        pieces[-1] = pieces[-1][0].removesuffix("Assistant:"), False
    return [(_checked(text, kind), is_answer) for text, is_answer in pieces]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno})") from error
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def is_record(line: str) -> bool:
    """Whether a line that starts with "{" is meant as one, even if it has a fault."""
    try:
        record = _parsed(line)
    except ValueError:
        return False
    shapes = zip(KINDS, (str, list, list, str), strict=True)
    return any(isinstance(record.get(name), shape) for name, shape in shapes)


class RecordError(ValueError):
    def __init__(self, path: Path, place: str, problem: object, advice: str = "") -> None:
        super().__init__(f"{path}, {place}: {str(problem).rstrip('.')}. {advice}".rstrip())


def _lines(path: Path, stream: IO[str]) -> Records:
    for number, line in enumerate(iter(lambda: stream.readline(MOST_CHARACTERS), ""), start=1):
        try:
            if len(line) == MOST_CHARACTERS:
                raise ValueError(f"it has {MOST_CHARACTERS:,} characters or more")
            line = line.removeprefix("\ufeff").rstrip()  # The mark stays where files were joined.
            if line:
                yield f"line {number}", _parsed(line)
        except ValueError as error:
            raise RecordError(path, f"line {number}", error) from error


class _Scanner:
    """Reads JSON a value at a time, so that an array need not fit in memory, and counts lines."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._text, self._at = stream, "", 0
        self.line = 1

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) >= MOST_CHARACTERS:
            raise ValueError(f"it has {MOST_CHARACTERS:,} characters or more")
        more = self._stream.read(max(len(rest), 2**16))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                ahead, is_near_end = error.pos - self._at, error.pos + 16 > len(self._text)
                if not ((is_near_end or "Unterminated" in error.msg) and self._read_more()):
                    self._move_to(self._at + ahead)
                    raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')})") from error
            else:
                self._move_to(end)
                return value


def _values(path: Path, stream: IO[str]) -> Records:
    """The items of an array, or objects one after another, on any number of lines each."""
    scanner, count = _Scanner(stream), 0
    try:
        while scanner.peek():
            in_array = scanner.take("[")
            while not (in_array and scanner.take("]")):
                scanner.peek()
                count += 1
                yield f"line {scanner.line}, record {count}", scanner.value()
                if not in_array:
                    break
                if not scanner.take(",") and scanner.peek() != "]":
                    raise ValueError('the array goes on with neither "," nor "]"')
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        raise RecordError(path, f"line {scanner.line}", error) from error


def json_records(path: Path, by_line: bool, advance: Advance | None = None) -> Records:
    try:
        with open_text(path, advance) as stream:
            yield from (_lines if by_line else _values)(path, stream)
    except UndecodableError as error:
        raise RecordError(
            path, f"line {error.line}", f"it is {error}", "Save it as UTF-8."
        ) from error


def parquet_records(path: Path, advance: Advance | None = None) -> Records:
    parquet = import_optional("pyarrow.parquet", "A Parquet file", extra="parquet")
    from pyarrow import ArrowException

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names, rows, size = file.schema_arrow.names, file.metadata.num_rows, path.stat().st_size
            # With none of ours, all are read, so that the error can list them.
            columns = [name for name in names if name in COLUMNS] if set(names) & {*KINDS} else None
            done = 0
            for batch in file.iter_batches(256, columns=columns, use_threads=False):
                for number, record in enumerate(batch.to_pylist(), start=done + 1):
                    yield f"row {number}", record
                if advance:
                    advance(size * (done + len(batch)) // rows - size * done // rows)
                done += len(batch)
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged, or not Parquet: {error}") from error


def documents_of(path: Path, records: Records) -> Iterator[Document]:
    for place, record in records:
        try:
            if document := document_of(record):
                yield document
        except ValueError as error:
            is_unknown = not isinstance(record, dict) or not record.keys() & {*KINDS}
            raise RecordError(path, place, error, ADVICE * is_unknown) from error
