"""Recognising a file's format, and writing a file whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from jax_rwkv.checkpoint import _pth, _safetensors
from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor, Tensors, some

WRITERS = {".pth": _pth.write, ".safetensors": _safetensors.write}
WRONG_FILES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights. Run `git lfs pull`.",
    b"<": "it is a web page, not the weights. Download from the file's direct link.",
    b"GGUF": "it is a GGUF file. Use the model's .pth or .safetensors file.",
    b"\x80": "it is a bare pickle, as PyTorch wrote before 1.6. Save it again with a newer one.",
}


def read(path: Path) -> AbstractContextManager[Tensors]:
    """Goes by content, not by name: a download that went wrong still has the right suffix."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise BadCheckpointError("it is empty.")
    if start.startswith(b"PK\x03\x04"):
        return _pth.read(path)
    if start[5:9] == b"\0\0\0{":  # The top of a 64-bit length, then the JSON header.
        return _safetensors.read(path)
    for signature, problem in WRONG_FILES.items():
        if start.lstrip().startswith(signature):
            raise BadCheckpointError(problem)
    raise BadCheckpointError(f"it is neither .pth nor .safetensors; it starts with {start[:16]!r}.")


@contextlib.contextmanager
def read_shards(paths: Sequence[Path], name_files: bool) -> Iterator[Tensors]:
    tensors: dict[str, LazyTensor] = {}
    with contextlib.ExitStack() as stack:
        for path in paths:
            try:
                shard = stack.enter_context(read(path))
                if twice := shard.keys() & tensors.keys():
                    raise BadCheckpointError(f"it holds {some(twice)}, as another shard does.")
            except BadCheckpointError as error:
                where = f"{path.name}: " if name_files else ""
                raise BadCheckpointError(f"{where}{error}") from error.__cause__
            tensors |= shard
        yield tensors


def check_destination(path: Path) -> None:
    """Raises what `write` would for a bad name or place, and leaves nothing behind."""
    _create_scratch_file(path).unlink()


def _create_scratch_file(path: Path) -> Path:
    if path.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file inside it.")
    if path.suffix not in WRITERS:
        raise ValueError(f"Cannot save to {path}: the name must end in {' or '.join(WRITERS)}.")
    # Beside the target, since a rename is atomic only within a file system.
    folder = path.resolve().parent
    scratch = folder / f".{secrets.token_hex(8)}.partial"
    try:
        scratch.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(f"Cannot save to {path}: {folder}: {error.strerror}.") from error
    return scratch


def write(tensors: Tensors, path: Path) -> None:
    scratch = _create_scratch_file(path)
    try:
        mode = stat.S_IMODE((path if path.exists() else scratch).stat().st_mode)
        WRITERS[path.suffix](tensors, scratch)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(path.resolve())
    finally:
        scratch.unlink(missing_ok=True)
