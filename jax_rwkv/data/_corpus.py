"""Which files of a source hold documents, and those documents."""

import contextlib
import dataclasses
import os
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from jax_rwkv.data import _binidx, _records, _streams
from jax_rwkv.data._streams import Advance, NotTextError

JSON_LINES_SUFFIXES = ".jsonl", ".ndjson"
CHUNK_CHARACTERS = 2**16
BINARY_CHARACTERS = "\0\1\2\3\4\5\6"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)

Chunks = Iterator[str]  # One text, which may be larger than memory.


class DataFile(NamedTuple):
    path: Path
    form: Literal["text", "lines", "json", "parquet"]

    def records(self, advance: Advance | None = None) -> _records.Records:
        if self.form == "parquet":
            return _records.parquet_records(self.path, advance)
        return _records.json_records(self.path, self.form == "lines", advance)

    def documents(self, advance: Advance | None = None) -> Iterator[_records.Document | Chunks]:
        if self.form == "text":
            return iter([_chunks(self.path, advance)])
        return _records.documents_of(self.path, self.records(advance))


@dataclasses.dataclass
class Corpus:
    files: list[DataFile]
    skipped: list[str]  # For each file left out, its path and why.


def _chunks(path: Path, advance: Advance | None = None) -> Chunks:
    try:
        with _streams.open_text(path, advance) as stream:
            while chunk := stream.read(CHUNK_CHARACTERS):
                if any(character in chunk for character in BINARY_CHARACTERS):
                    raise NotTextError(f"{path} is binary, not text")
                yield chunk
    except _streams.UndecodableError as error:
        if error.has_zero and "UTF-8" in str(error):
            raise NotTextError(f"{path} is binary, not text") from error
        raise NotTextError(f"{path} is {error}; if it is text, convert it to UTF-8") from error


def _opening(path: Path) -> str:
    """The first characters that are not space: a whole line, if that may be a record."""
    with contextlib.suppress(_streams.UndecodableError), _streams.open_text(path) as stream:
        while line := stream.readline(CHUNK_CHARACTERS):
            if (line := line.lstrip()).startswith("{") and not line.endswith("\n"):
                line += stream.readline(_records.MOST_CHARACTERS)
            if line:
                return line + stream.read(80) if line.startswith("[") else line
    return ""


def _form_of(path: Path) -> DataFile:
    suffix = _streams.content_suffix(path)
    if suffix == ".parquet":
        return DataFile(path, "parquet")
    opening = _opening(path)
    if suffix in JSON_LINES_SUFFIXES:
        return DataFile(path, "json" if re.match(r"\[\s*\{", opening) else "lines")
    # Records under another name, such as data.jsonl.txt, must not be learned as they are spelled.
    if opening.startswith("{") and _records.is_record(opening):
        return DataFile(path, "lines")
    return DataFile(path, "json" if suffix == ".json" else "text")


def _refuse_other_json(file: DataFile) -> None:
    """Most .json files hold settings. One whose first value looks like a record must be right."""
    try:
        _, first = next(file.records(), ("", {"text": ""}))
        if not (isinstance(first, dict) and first.keys() & {*_records.KINDS}):
            next(file.documents())
    except _records.RecordError as error:
        problem = str(error).removeprefix(f"{file.path}, ").rstrip(".")
        raise NotTextError(
            f"{file.path} is not JSON Lines or an array of records: {problem}"
        ) from error


def examine(path: Path) -> DataFile:
    """Finds out how to read a file. A text is read to its end, so that none is half used."""
    if not path.is_file():
        raise NotTextError(f"{path} is not a regular file")
    _streams.refuse_lfs_pointer(path)
    file = _form_of(path)
    if _streams.content_suffix(path) == ".json" and file.form == "json":
        _refuse_other_json(file)
    if file.form == "text":
        has_content = sum(not chunk.isspace() for chunk in _chunks(path)) > 0
    else:
        has_content = any(not (isinstance(d, str) and d.isspace()) for d in file.documents())
    if not has_content:
        raise NotTextError(f"{path} is empty")
    return file


def visible_files(folder: Path) -> Iterator[Path]:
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


def standard_library() -> list[Path]:
    """The top-level modules of the running Python: about 4 MB of text that every machine has."""
    # Names with an underscore include tables of build settings.
    return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def _survey_files(paths: Iterable[Path], name: object) -> Corpus:
    files, skipped, seen = [], [], dict[Path, Path]()
    for path in paths:
        try:
            if (first := seen.setdefault(path.resolve(), path)) != path:
                raise NotTextError(f"{path} is the same file as {first}")
            if not _binidx.is_part(path):
                files.append(examine(path))
            elif path.suffix == ".bin":
                raise NotTextError(f"{path} holds tokens; to use them, name it alone")
        except NotTextError as error:
            skipped.append(str(error))
    if any(file.form != "text" for file in files):
        notes = [f for f in files if f.form == "text" and _ABOUT_THE_DATA.fullmatch(f.path.name)]
        skipped += [f"{note.path} is about the records beside it" for note in notes]
        files = [file for file in files if file not in notes]
    if not files:
        raise ValueError(f"{name} holds no text{f': {skipped[0]}' if skipped else ' files'}.")
    return Corpus(files, skipped)


def check_exists(path: Path | None) -> None:
    if path and not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no such file or folder.")


@contextlib.contextmanager
def survey(path: Path | None) -> Iterator[Corpus]:
    """The files to read of a file or a folder, or with None of Python's standard library."""
    check_exists(path)
    if path is None:
        yield _survey_files(standard_library(), "Python's standard library")
    elif path.is_dir():
        yield _survey_files(visible_files(path), path)
    elif path.is_file():
        try:
            file = examine(path)
        except NotTextError as error:
            no_index = f", and has no {path.stem}.idx beside it" * (path.suffix == ".bin")
            raise ValueError(f"{error}{no_index}.") from error
        yield Corpus([file], [])
    else:  # A pipe can be read only once.
        with tempfile.TemporaryDirectory() as folder:
            with open(path, "rb") as pipe, open(Path(folder, path.name), "wb") as copy:
                shutil.copyfileobj(pipe, copy)
            with survey(Path(folder, path.name)) as corpus:
                yield corpus
