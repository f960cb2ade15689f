"""Text and JSON Lines files as documents, and those as one stream of tokens."""

import codecs
import json
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_CHARACTER = re.compile("[\x00-\x06]")
_NOT_A_CHARACTER = re.compile("[\x00\ud800-\udfff]")  # JSON's escapes can spell these.
_FIRST_LINE = re.compile(r"\s*(\{.*)")


class Corpus(NamedTuple):
    documents: list[str]
    num_files: int
    skipped: list[str]  # For each file left out, its path and why.


class _NotTextError(ValueError):
    pass


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its spaces and line ends: zero bytes on one side of the pairs.
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 20 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decode(path: Path, is_json_lines: bool) -> str:
    """The file's text, without a byte-order mark and with LF line ends."""
    data = path.read_bytes()
    encoding = _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"not valid {encoding.upper()} at byte {error.start}"
        if is_json_lines:
            line = data[: error.start].decode(encoding, errors="ignore").count("\n") + 1
            raise ValueError(
                f"{path}, line {line}: it is {problem}. Convert it to UTF-8."
            ) from error
        if encoding == "utf-8" and b"\0" in data:
            raise _NotTextError(f"{path} is binary, not text") from error
        raise _NotTextError(f"{path} is {problem}; if it is text, convert it to UTF-8") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _text_of_record(line: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno})") from error
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    if "text" not in record:
        raise ValueError(f'it has no "text", only {", ".join(map(json.dumps, record)) or "{}"}')
    if not isinstance(text := record["text"], str):
        raise ValueError(f'its "text" is {json.dumps(text):.40}, not a string')
    if found := _NOT_A_CHARACTER.search(text):
        raise ValueError(f'its "text" holds {json.dumps(found[0])}, which is not a character')
    return text


def _json_lines(path: Path, text: str) -> Iterator[str]:
    # Not splitlines(): JSON strings may hold U+2028 and its like unescaped.
    for number, line in enumerate(text.split("\n"), start=1):
        line = line.removeprefix("\ufeff")  # Left behind where files were joined.
        try:
            if line.strip():
                yield _text_of_record(line)
        except ValueError as error:
            raise ValueError(
                f'{path}, line {number}: {error}. Each line must be {{"text": "..."}}.'
            ) from error


def _opens_with_a_record(text: str) -> bool:
    first = _FIRST_LINE.match(text)
    try:
        _text_of_record(first[1] if first else "")
    except ValueError:
        return False
    return True


def _read_documents(path: Path) -> list[str]:
    is_json_lines = path.suffix.lower() in JSON_LINES_SUFFIXES
    text = _decode(path, is_json_lines)
    # Records under another name, such as data.jsonl.txt, must not be learned as they are spelled.
    if is_json_lines or _opens_with_a_record(text):
        documents = list(_json_lines(path, text))
    elif path.suffix.lower() == ".json":
        raise _NotTextError(f'{path} is not JSON Lines; write one {{"text": "..."}} on each line')
    elif _BINARY_CHARACTER.search(text):
        raise _NotTextError(f"{path} is binary, not text")
    else:
        documents = [text]
    if not any(document and not document.isspace() for document in documents):
        raise _NotTextError(f"{path} is empty")
    return list(filter(None, documents))


def _visible_files(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        # A link may lead back to a folder that was read already.
        visited.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and Path(parent, name).resolve() not in visited
        ]
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _read_files(paths: Iterable[Path], folder: Path) -> Corpus:
    documents, num_files, skipped = [], 0, []
    for path in paths:
        try:
            if not path.is_file():
                raise _NotTextError(f"{path} is not a regular file")
            documents += _read_documents(path)
            num_files += 1
        except _NotTextError as error:
            skipped.append(str(error))
    if not documents:
        raise ValueError(f"{folder} holds no text{f': {skipped[0]}' if skipped else ' files'}.")
    return Corpus(documents, num_files, skipped)


def read_corpus(path: Path) -> Corpus:
    """Reads a file, or every one under a folder. A text file is a document, as is a JSON line."""
    if path.is_dir():
        return _read_files(_visible_files(path), path)
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no such file or folder.")
    try:
        return Corpus(_read_documents(path), 1, [])
    except _NotTextError as error:
        raise ValueError(f"{error}.") from error


def read_standard_library() -> Corpus:
    """The top-level modules of the running Python: about 4 MB of text that every machine has."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Names with an underscore include tables of build settings.
    return _read_files(sorted(folder.glob("[a-z]*.py")), folder)


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> np.ndarray:
    """One stream, in the narrowest dtype that holds it, with token 0 before each document."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
    start = np.array([END_OF_TEXT], dtype)
    return np.concatenate(
        [part for text in documents for part in (start, tokenizer._encode_array(text, dtype))]
    )
