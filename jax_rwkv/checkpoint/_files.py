"""Recognising a file's format, and reading it with its fellow shards."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from jax_rwkv.checkpoint import _limits, _pth, _safetensors
from jax_rwkv.checkpoint._tensors import BadCheckpointError, Content, LazyTensor, some

WRONG_FILES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights. Run `git lfs pull`.",
    b"<": "it is a web page, not the weights. Download from the file's direct link.",
    b"GGUF": "it is a GGUF file. Use the model's .pth or .safetensors file.",
    b"\x80": "it is a bare pickle, as PyTorch wrote before 1.6. Save it again with a newer one.",
}


def read(path: Path) -> AbstractContextManager[Content]:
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
def read_shards(paths: Sequence[Path], name_files: bool) -> Iterator[Content]:
    tensors: dict[str, LazyTensor] = {}
    notes: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        for path in paths:
            try:
                shard = stack.enter_context(read(path))
                if twice := shard.tensors.keys() & tensors.keys():
                    raise BadCheckpointError(f"it holds {some(twice)}, as another shard does.")
            except BadCheckpointError as error:
                where = f"{path.name}: " if name_files else ""
                raise BadCheckpointError(f"{where}{error}") from error.__cause__
            tensors |= shard.tensors
            notes |= shard.notes
            _limits.check_names(tensors)
        yield Content(tensors, notes)
