"""Checkpoints of a run in progress.

A step is a folder, `step_N`, that appears whole or not at all:

    learned/        Orbax's checkpoint of `Trainer.learned`
    run/metadata    JSON: the format version, the settings and, from format 2, the data's position
    checksums.json  from format 2: the CRC-32 of every other file
"""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv._extras import import_optional
from jax_rwkv.checkpoint import free_name
from jax_rwkv.training import _processes
from jax_rwkv.training._trainer import Trainer

FORMAT_VERSION = 2
CHECKPOINTS_KEPT = 2
METADATA, CHECKSUMS = "run/metadata", "checksums.json"
UNFINISHED = re.compile(r"step_\d+\.(partial|orbax-checkpoint-tmp.*)")


@jax.jit
def _sum_of_bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32)


def fingerprint(tree: Any) -> int:
    """Tells one set of weights from another, without copying them to the host."""
    return zlib.crc32(np.array([_sum_of_bits(x) for x in jax.tree.leaves(tree)], "<u4").tobytes())


class Saved(NamedTuple):
    step: int
    format_version: int
    settings: dict[str, Any]
    position: Any  # None if the batches had none, as in format 1.


class Checkpoints:
    """A folder of one run's last two steps, locked against other runs until it is closed.

    Every process of the run must make the same calls, on a folder that all of them share.

    Attributes:
      settings: all that the losses depend on, as JSON. A run with others is not resumed.
      latest: the newest step that was intact when the folder was opened, or None.
      damaged: the names of the later ones, which have been moved aside.
    """

    def __init__(
        self, folder: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
    ) -> None:
        self._orbax = import_optional("orbax.checkpoint", "--checkpoints")
        self.folder, self.settings = Path(folder), dict(settings or {})
        self.damaged: list[str] = []
        self._held = contextlib.ExitStack()
        try:
            found = _processes.on_first(self._open)
            step = _processes.highest(found or 0)
            with _processes.all_or_none():
                self.latest = self._describe(step) if step else None
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def save(self, step: int, trainer: Trainer, position: Any = None) -> None:
        partial = self.folder.resolve() / f"step_{step}.partial"
        run = {"format_version": FORMAT_VERSION, "settings": self.settings, "position": position}

        def finish() -> None:
            (partial / METADATA).parent.mkdir()
            (partial / METADATA).write_text(json.dumps(run))
            (partial / CHECKSUMS).write_text(json.dumps(_checksums(partial)))
            partial.rename(self._path(step))
            for old in self._steps()[CHECKPOINTS_KEPT:]:
                self._path(old).rename(self._path(old).with_suffix(".partial"))

        try:
            with self._checkpointer() as checkpointer:
                checkpointer.save(partial / "learned", trainer.learned)
            _processes.on_first(finish)
        finally:
            if jax.process_index() == 0:
                self._clear_unfinished()

    def restore(self, trainer: Trainer) -> Saved | None:
        """Brings `trainer` to the latest step, if there is one."""
        if self.latest is None:
            return None
        self.check(self.latest.settings)
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), trainer.learned
        )
        for x in jax.tree.leaves(trainer.learned):
            x.delete()  # To make room for the saved ones.
        path, wanted = self._path(self.latest.step), self._orbax.args.StandardRestore(like)
        try:
            with self._checkpointer() as checkpointer:
                trainer.learned = checkpointer.restore(path.resolve() / "learned", args=wanted)
        except Exception as error:  # Orbax passes on whatever its storage raises.
            raise ValueError(
                f"Cannot resume from {path}: it is damaged, or of another model or optimiser "
                f"({error!s:.200}). Move it away to use the step before."
            ) from error
        return self.latest

    def check(self, saved: Mapping[str, Any]) -> None:
        """Compares the settings that both runs name."""
        for name, value in json.loads(json.dumps(self.settings)).items():
            if saved.get(name, value) != value:
                raise ValueError(
                    f"Cannot resume from {self.folder}: it is of a run with another {name} "
                    f"({saved[name]}, not {value}). Repeat that run's flags, or choose a new "
                    "folder."
                )

    def _checkpointer(self) -> Any:
        return contextlib.closing(self._orbax.Checkpointer(self._orbax.StandardCheckpointHandler()))

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def _steps(self) -> list[int]:
        """The newest first."""
        names = (re.fullmatch(r"step_([1-9]\d*)", name) for name in os.listdir(self.folder))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def _clear_unfinished(self) -> None:
        for path in self.folder.iterdir():
            if UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _open(self) -> int | None:
        """Takes the lock, and finds the step to resume from."""
        locks = import_optional("filelock", "--checkpoints")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._held.enter_context(locks.FileLock(self.folder / ".lock", timeout=0))
        except locks.Timeout:
            raise ValueError(
                f"Another run is using {self.folder}. Stop it, or choose another folder."
            ) from None
        self._clear_unfinished()
        steps = self._steps()
        intact = next((step for step in steps if _is_intact(self._path(step))), None)
        if steps and intact is None:
            raise ValueError(
                f"Cannot resume from {self.folder}: every step in it is damaged, or not from this "
                "library. Choose a new folder."
            )
        for step in steps[: steps.index(intact) if intact else 0]:
            aside = free_name(self._path(step).with_suffix(".damaged"))
            self.damaged.append(self._path(step).rename(aside).name)
        return intact

    def _describe(self, step: int) -> Saved:
        run = json.loads((self._path(step) / METADATA).read_bytes())
        if (version := run["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"Cannot resume from {self.folder}: its format version is {version}, and this "
                f"release reads up to {FORMAT_VERSION}."
            )
        return Saved(step, version, run["settings"], run.get("position"))


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(2**24):
            crc = zlib.crc32(piece, crc)
    return crc


def _checksums(folder: Path, names: list[str] | None = None) -> dict[str, int]:
    if names is None:
        files = (path for path in folder.rglob("*") if path.is_file())
        names = sorted(path.relative_to(folder).as_posix() for path in files)
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_crc, map(folder.joinpath, names)), strict=True))


def _is_intact(folder: Path) -> bool:
    try:
        version = json.loads((folder / METADATA).read_bytes())["format_version"]
        if not (folder / CHECKSUMS).exists():
            return bool(version != FORMAT_VERSION)  # Format 1 has none.
        recorded = json.loads((folder / CHECKSUMS).read_bytes())
        return bool(recorded == _checksums(folder, list(recorded)))
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return False
