"""Saving at the end of a long run, without losing its result or anyone's file."""

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from jax_rwkv.checkpoint._api import save
from jax_rwkv.models import RWKV


def free_name(path: Path) -> Path:
    """`path` if nothing is there; otherwise the first free one of name-2, name-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def save_somewhere(model: RWKV, path: Path, overwrite: bool, warn: Callable[[str], None]) -> Path:
    """Saves at `path`, or elsewhere with a warning if that cannot be done. Returns the place."""
    target = path if overwrite else free_name(path)
    if target != path:
        warn(f"{path} appeared during training, and is left as it is.")
    try:
        save(model, target)
    except OSError as error:
        warn(f"{error} Trying the temporary folder.")
        target = Path(tempfile.mkdtemp(prefix="jax-rwkv-"), path.name)
        save(model, target)
    return target
