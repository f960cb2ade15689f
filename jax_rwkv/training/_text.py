"""Text files as one stream of byte tokens, and batches drawn from it."""

import codecs
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

BYTE_VOCAB_SIZE = 256
DOCUMENT_START = b"\0"  # Token 0, as in the official models. Text never holds it.
BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_CHARACTER = re.compile("[\x00-\x06]")


class Corpus(NamedTuple):
    tokens: np.ndarray  # uint8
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


def _read_document(path: Path) -> bytes:
    """The file's text as UTF-8, without a byte-order mark and with LF line ends."""
    if path.suffix.lower() == ".jsonl":
        raise _NotTextError(f"{path} is JSON Lines, which is not supported; extract its text")
    data = path.read_bytes()
    encoding = _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and b"\0" in data:
            raise _NotTextError(f"{path} is binary, not text") from error
        raise _NotTextError(
            f"{path} is not valid {encoding.upper()} at byte {error.start}; "
            "if it is text, convert it to UTF-8"
        ) from error
    if _BINARY_CHARACTER.search(text):
        raise _NotTextError(f"{path} is binary, not text")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise _NotTextError(f"{path} is empty")
    return text.encode()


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


def _join(documents: list[bytes], skipped: list[str]) -> Corpus:
    stream = DOCUMENT_START.join([b"", *documents])
    return Corpus(np.frombuffer(stream, np.uint8), len(documents), skipped)


def _read_files(paths: Iterable[Path], folder: Path) -> Corpus:
    documents, skipped = [], []
    for path in paths:
        try:
            if not path.is_file():
                raise _NotTextError(f"{path} is not a regular file")
            documents.append(_read_document(path))
        except _NotTextError as error:
            skipped.append(str(error))
    if not documents:
        raise ValueError(f"{folder} holds no text{f': {skipped[0]}' if skipped else ' files'}.")
    return _join(documents, skipped)


def read_corpus(path: Path) -> Corpus:
    """Reads a text file, or every text file under a folder, each as one document."""
    if path.is_dir():
        return _read_files(_visible_files(path), path)
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no such file or folder.")
    try:
        return _join([_read_document(path)], [])
    except _NotTextError as error:
        raise ValueError(f"{error}.") from error


def read_standard_library() -> Corpus:
    """The top-level modules of the running Python: about 4 MB of text that every machine has."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Names with an underscore include tables of build settings.
    return _read_files(sorted(folder.glob("[a-z]*.py")), folder)


def random_batches(
    tokens: np.ndarray, batch_size: int, sequence_length: int, seed: int
) -> Iterator[np.ndarray]:
    """Endless int32 [batch_size, sequence_length + 1] windows: inputs, and one more target."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, sequence_length + 1)
    rng = np.random.default_rng(seed)
    while True:
        yield windows[rng.integers(len(windows), size=batch_size)].astype(np.int32)
