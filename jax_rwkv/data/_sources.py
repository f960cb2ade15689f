"""From a path to a `Dataset`."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from jax_rwkv._extras import import_optional
from jax_rwkv.data import _binidx, _corpus
from jax_rwkv.data._dataset import Dataset
from jax_rwkv.data._tokenize import describe_tokenizer, write_tokens
from jax_rwkv.tokenizer import Tokenizer

QUIET_SECONDS = 2.0  # Tokenising that takes less shows no progress in `load`.

PathLike = str | os.PathLike[str]


def _path(source: PathLike | None) -> Path | None:
    return None if source is None else Path(source).expanduser()


def _prepared_name(source: PathLike | None) -> Path | None:
    path = _path(source)
    return _binidx.name_of(path) if path else None


def check_source(source: PathLike | None) -> None:
    """Raises, without tokenising, most of the errors that `load` would."""
    if name := _prepared_name(source):
        _binidx.TokenFile(name)
    elif (path := _path(source)) is None or path.is_dir() or path.is_file():
        with _corpus.survey(path):
            pass
    else:
        _corpus.check_exists(path)


def prepared_tokenizer(source: PathLike | None) -> str | None:
    """Gives "world" or "bytes", if `prepare` wrote `source` with one of them."""
    name = _prepared_name(source)
    meta = _binidx.read_meta(name) if name else None
    return meta["tokenizer"] if meta and meta["tokenizer"] in ("world", "bytes") else None


def _load_prepared(name: Path, tokenizer: Tokenizer) -> Dataset:
    stored, path = _binidx.TokenFile(name), _binidx.part(name, ".bin")
    if stored.meta and stored.meta["probe"] != describe_tokenizer(tokenizer)["probe"]:
        used = prepared_tokenizer(path) or "a tokenizer.json"
        raise ValueError(f"{path} was prepared with another tokenizer ({used}). Use the same.")
    return Dataset(str(path), stored, tokenizer, [path], [])


def _cache_key(corpus: _corpus.Corpus, tokenizer: Tokenizer) -> str:
    """By content, since the copies on several machines differ in their times."""
    vocabulary = tokenizer.decode(range(tokenizer.vocab_size))
    key = hashlib.sha256(f"{describe_tokenizer(tokenizer)}{vocabulary}".encode())
    for file in corpus.files:
        with open(file.path, "rb") as content:
            key.update(file.form.encode() + hashlib.file_digest(content, "sha256").digest())
    return key.hexdigest()[:16]


def _is_intact(name: Path) -> bool:
    try:
        stored = _binidx.TokenFile(name)
    except (FileNotFoundError, ValueError):
        return False
    return stored.meta is not None and stored.meta["checksum"] == stored.checksum()


def load(
    source: PathLike | None,
    tokenizer: Tokenizer,
    *,
    cache: PathLike | None = None,
    progress: bool = False,
) -> Dataset:
    """Opens a file or folder of texts or chats, or NAME.bin. None is Python's standard library.

    All but NAME.bin is tokenised into a temporary file, or into the folder `cache`, where the next
    call finds it.
    """
    if prepared := _prepared_name(source):
        return _load_prepared(prepared, tokenizer)
    with _corpus.survey(_path(source)) as corpus, contextlib.ExitStack() as stack:
        if folder := _path(cache):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(import_optional("filelock", "A cache").FileLock(folder / ".lock"))
            name = folder / _cache_key(corpus, tokenizer)
        else:
            name = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tokens")
        if not _is_intact(name):
            write_tokens(corpus.files, tokenizer, name, disable=not progress, delay=QUIET_SECONDS)
        stored = _binidx.TokenFile(name)
    label = "Python's standard library" if source is None else os.fspath(source)
    return Dataset(label, stored, tokenizer, [file.path for file in corpus.files], corpus.skipped)


def prepare(
    source: PathLike,
    tokenizer: Tokenizer,
    out: PathLike,
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> Dataset:
    """Tokenises `source` on all cores into RWKV-LM's files, `out`.bin and `out`.idx."""
    name = output_name(out)
    if _prepared_name(source):
        raise ValueError(f"{os.fspath(source)} holds tokens already.")
    if not name.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {name}.bin: there is no folder {name.parent}.")
    for suffix in _binidx.SUFFIXES:
        if (taken := _binidx.part(name, suffix)).exists() and not overwrite:
            raise FileExistsError(f"{taken} exists. Choose another --out, or pass --overwrite.")
    with _corpus.survey(_path(source)) as corpus:
        write_tokens(corpus.files, tokenizer, name, disable=not progress)
    files = [file.path for file in corpus.files]
    return Dataset(os.fspath(source), _binidx.TokenFile(name), tokenizer, files, corpus.skipped)


def output_name(out: PathLike) -> Path:
    """NAME, of NAME or NAME.bin."""
    name = Path(out).expanduser()
    if name.name in ("", ".."):
        raise ValueError(f"The output needs a name, not only a folder: {name / 'NAME'}.")
    return name.with_suffix("") if name.suffix in (".bin", ".idx") else name
