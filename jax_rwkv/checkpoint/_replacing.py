"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Another machine's lock may not show here. So another file's scratch must also be this old.
ABANDONED_SECONDS = 3600


def _prefix(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"


def _lock(file: BinaryIO, *, wait: bool) -> None:
    if sys.platform == "win32":
        file.close()  # It has no flock, and renames no open file.
        raise OSError("files cannot be locked")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _clear_leftovers(target: Path) -> None:
    """A save holds a lock on its scratch file, which ends with the process, however that ends."""
    for scratch in target.parent.glob(f".{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError), scratch.open("rb+") as file:
            age = time.time() - scratch.stat().st_mtime
            if scratch.name.startswith(_prefix(target)) or age > ABANDONED_SECONDS:
                _lock(file, wait=False)
                scratch.unlink()


@contextlib.contextmanager
def scratch_file(path: Path) -> Iterator[Path]:
    """An empty file beside the target, since a rename is atomic only within a file system."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file inside it.")
    target = path.resolve()
    scratch = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}.partial")
    _clear_leftovers(target)
    try:
        file = scratch.open("xb")
    except OSError as error:
        raise type(error)(f"Cannot save to {path}: {target.parent}: {error.strerror}.") from error
    try:
        with file:
            with contextlib.suppress(OSError):  # Where nothing locks, nothing is cleared either.
                _lock(file, wait=True)
            yield scratch
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place and the permissions of `path`."""
    with scratch_file(path) as scratch:
        mode = stat.S_IMODE((path if path.exists() else scratch).stat().st_mode)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(path.resolve())
