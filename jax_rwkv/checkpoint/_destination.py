"""Saving at the end of a long run, without losing its result or anyone's file."""

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

from jax_rwkv.checkpoint import _saving
from jax_rwkv.models import RWKV


def free_name(path: Path) -> Path:
    """`path` if nothing is there; otherwise the first free one of name-2, name-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def save_somewhere(
    model: RWKV,
    path: Path,
    overwrite: bool,
    warn: Callable[[str], None],
    save: Callable[[RWKV, Path], None] = _saving.save,
) -> Path:
    """Saves at `path`, or elsewhere with a warning if that cannot be done.

    Every process calls it. Process 0 writes, and its result is the place.
    """
    is_writer = jax.process_index() == 0
    target = free_name(path) if is_writer and not overwrite else path
    if target != path:
        warn(f"{path} appeared during training, and is left as it is.")
    try:
        save(model, target)
    except OSError as error:
        if is_writer:
            warn(f"{error} Trying the temporary folder.")
            target = Path(tempfile.mkdtemp(prefix="jax-rwkv-"), path.name)
        save(model, target)
    return target
