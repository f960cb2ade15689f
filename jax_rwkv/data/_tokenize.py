"""Documents to tokens, a few megabytes at a time."""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_rwkv import chat
from jax_rwkv._extras import import_optional
from jax_rwkv.data import _binidx, _corpus, _streams
from jax_rwkv.data._binidx import ANSWER, PROMPT, TEXT
from jax_rwkv.data._corpus import CHUNK_CHARACTERS, DataFile
from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

GROUP_CHARACTERS = 2**21
LONGEST_PIECE = 2**24
NAME_OF_VOCAB_SIZE = {256: "bytes", 65530: "world"}
# No World token spans either place, and no word of a byte-level BPE spans the first.
_SEAMS = re.compile(r"(?<=\w) "), re.compile(r"(?<=\n)\w")
_PROBE = "The 12 quick foxes jumped.\n\n    def f(x): 你好，世界 привет"  # noqa: RUF001

Piece = tuple[str, int, bool]  # Text, its kind, and whether it ends its document.


def describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    """The probe's ids tell tokenizers apart, whatever file each came from."""
    probe = zlib.crc32(np.array(tokenizer.encode(_PROBE), "<i8").data)
    return {"tokenizer": NAME_OF_VOCAB_SIZE.get(tokenizer.vocab_size), "probe": probe}


def _text_pieces(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cuts a text anew, where that leaves its tokens as they are."""
    pending = ""
    for chunk in chunks:
        seam = (_SEAMS[0].search(chunk) or _SEAMS[1].search(chunk)) if pending else None
        if seam or len(pending) > LONGEST_PIECE:
            cut = seam.start() if seam else 0
            yield pending + chunk[:cut], TEXT, False
            pending = chunk[cut:]
        else:
            pending += chunk
    yield pending, TEXT, True


def _pieces(files: Iterable[DataFile], advance: _streams.Advance | None) -> Iterator[Piece]:
    for file in files:
        for document in file.documents(advance):
            if isinstance(document, list):
                for count, (text, is_answer) in enumerate(document, start=1):
                    yield text, ANSWER if is_answer else PROMPT, count == len(document)
            elif not isinstance(document, str):
                yield from _text_pieces(document)
            elif len(document) <= CHUNK_CHARACTERS:
                yield document, TEXT, True
            else:
                starts = range(0, len(document), CHUNK_CHARACTERS)
                yield from _text_pieces(document[at : at + CHUNK_CHARACTERS] for at in starts)


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece[0]) + 64  # Each also costs a few Python objects.
        if size >= GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _encode(
    group: list[Piece], tokenizer: Tokenizer, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens with 0 after each document, their kinds, and the places after those zeros."""
    texts, kinds, closes = zip(*group, strict=True)
    arrays = tokenizer.encode_arrays(texts, dtype)
    for index in np.flatnonzero(kinds):
        if not arrays[index].all():
            arrays[index] = np.array(chat.encode_text(texts[index], tokenizer), dtype)
    lengths, is_last = np.fromiter(map(len, arrays), np.int64), np.array(closes)
    tokens = np.insert(np.concatenate(arrays), np.cumsum(lengths)[is_last], END_OF_TEXT)
    lengths += is_last
    return tokens, np.repeat(np.array(kinds, np.uint8), lengths), np.cumsum(lengths)[is_last]


@contextlib.contextmanager
def _workshop(name: Path) -> Iterator[Path]:
    """A folder beside `name` that no other process is using. A killed one's is cleared."""
    filelock = import_optional("filelock", "Tokenising")
    folder = name.with_name(f".{name.name}.partial")
    folder.mkdir(exist_ok=True)
    try:
        lock = filelock.FileLock(folder / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"Another process is writing {name}.bin.") from None
    try:
        with lock:
            for suffix in _binidx.SUFFIXES:
                (folder / f"tokens{suffix}").unlink(missing_ok=True)
            yield folder / "tokens"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_tokens(
    files: list[DataFile], tokenizer: Tokenizer, name: Path, **bar_options: Any
) -> None:
    """Writes NAME's files. What had those names stays until the new ones are complete."""
    from jax_rwkv._progress import progress_bar

    size = sum(file.path.stat().st_size for file in files)
    options = {"desc": "tokenising", "unit": "B", "unit_scale": True} | bar_options
    with _workshop(name) as draft, progress_bar(size, **options) as bar:
        writer = _binidx.Writer(draft, tokenizer.vocab_size)
        for group in _groups(_pieces(files, bar.update)):
            writer.write(*_encode(group, tokenizer, writer.dtype))
        writer.finish(describe_tokenizer(tokenizer))
        for suffix in reversed(_binidx.SUFFIXES):
            _binidx.part(name, suffix).unlink(missing_ok=True)
        for suffix in _binidx.SUFFIXES:
            if (written := _binidx.part(draft, suffix)).exists():
                os.replace(written, _binidx.part(name, suffix))


def _files_of_format_1(source: Path) -> Iterator[DataFile]:
    """Those runs read only plain text and JSON Lines, but also a README, and linked files again."""
    for path in _corpus.visible_files(source) if source.is_dir() else [source]:
        if not _streams.is_compressed(path) and path.suffix.lower() != ".parquet":
            with contextlib.suppress(_streams.NotTextError):
                if (file := _corpus.examine(path)).form != "json":
                    yield file


def format_1_checksum(source: str | os.PathLike[str] | None, tokenizer: Tokenizer) -> int:
    """What run checkpoints of format 1 hold: the CRC of one stream, with 0 before each document."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
    if source is None:
        with _corpus.survey(None) as corpus:
            files: Iterable[DataFile] = corpus.files
    else:
        files = _files_of_format_1(Path(source))
    checksum, carried = 0, np.array([END_OF_TEXT], dtype)
    for group in _groups(_pieces(files, None)):
        tokens = np.concatenate([carried, _encode(group, tokenizer, dtype)[0]])
        checksum, carried = zlib.crc32(tokens[:-1].data, checksum), tokens[-1:]
    return checksum
