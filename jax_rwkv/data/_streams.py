"""Files as streams of text, whatever their compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jax_rwkv._extras import import_optional

ENCODINGS = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
SAMPLE_BYTES = 4096
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

Advance = Callable[[int], object]  # Takes the number of a file's bytes that were just read.


class NotTextError(ValueError):
    """The file is nothing to learn from. In a folder, it is skipped."""


def _zstd() -> Any:
    # Unlike the zstandard package, this one notices a file that is cut short.
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return import_optional(name, "A .zst file")


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".gz": lambda: gzip,
    ".bz2": lambda: bz2,
    ".xz": lambda: lzma,
    ".zst": _zstd,
    ".zstd": _zstd,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def content_suffix(path: Path) -> str:
    """.jsonl for both a.jsonl and A.JSONL.gz."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


class _CountedFile(io.FileIO):
    advance: Advance | None = None

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if self.advance:
            self.advance(count)
        return count


@contextlib.contextmanager
def _open_bytes(path: Path, advance: Advance | None = None) -> Iterator[IO[bytes]]:
    raw = _CountedFile(path)
    raw.advance = advance
    with io.BufferedReader(raw, 2**18) as file:
        if not is_compressed(path):
            yield file
            return
        library = _DECOMPRESSORS[path.suffix.lower()]()
        damage = (
            EOFError,
            OSError,
            zlib.error,
            lzma.LZMAError,
            getattr(library, "ZstdError", OSError),
        )
        try:
            with library.open(file, "rb") as stream:
                yield stream
        except damage as error:
            raise ValueError(f"{path} is damaged or cut short: {error}.") from error


class UndecodableError(ValueError):
    """Finds the place by reading again: a stream's own error only knows it within a buffer."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.line, self.has_zero, done = 1, False, 0
        decoder = codecs.getincrementaldecoder(encoding)()
        with _open_bytes(path) as file:
            try:
                while chunk := file.read(2**20):
                    done, self.has_zero = done + len(chunk), self.has_zero or b"\0" in chunk
                    self.line += decoder.decode(chunk).count("\n")
                decoder.decode(b"", final=True)
            except UnicodeDecodeError as error:
                done -= len(error.object) - error.start
                self.line += error.object[: error.start].decode(encoding, "ignore").count("\n")
        super().__init__(f"not valid {encoding.upper().removesuffix('-SIG')} at byte {done}")


@contextlib.contextmanager
def open_text(path: Path, advance: Advance | None = None) -> Iterator[IO[str]]:
    """Without a byte-order mark, and with LF line ends."""
    with _open_bytes(path) as file:
        sample = file.read(SAMPLE_BYTES)
    found = import_optional("chardet", "Reading text").detect(
        sample, include_encodings=["utf-8", "utf-8-sig", *ENCODINGS], no_match_encoding="utf-8"
    )
    encoding = found["encoding"] or "utf-8"
    try:
        with _open_bytes(path, advance) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeDecodeError as error:
        raise UndecodableError(path, encoding) from error
