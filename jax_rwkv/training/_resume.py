"""Orbax checkpoints of a run in progress."""

import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv._extras import import_optional
from jax_rwkv.training._trainer import Trainer

FORMAT_VERSION = 1
CHECKPOINTS_KEPT = 2


@jax.jit
def _sum_of_bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32)


def fingerprint(tree: Any) -> int:
    """Tells one set of weights from another, without copying them to the host."""
    return zlib.crc32(np.array([_sum_of_bits(x) for x in jax.tree.leaves(tree)], "<u4").tobytes())


class Checkpoints:
    """A folder of one run's latest steps. `settings` is all that its losses depend on, as JSON."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._orbax = orbax = import_optional("orbax.checkpoint", "--checkpoints")
        self._folder, self._settings = folder, settings
        folder.mkdir(parents=True, exist_ok=True)
        options = orbax.CheckpointManagerOptions(
            max_to_keep=CHECKPOINTS_KEPT,
            step_prefix="step",
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        self._manager = orbax.CheckpointManager(folder.resolve(), options=options)

    def save(self, step: int, trainer: Trainer) -> None:
        """A step appears whole or not at all."""
        args = self._orbax.args
        run = {"format_version": FORMAT_VERSION, "settings": self._settings}
        items = args.Composite(run=args.JsonSave(run), learned=args.StandardSave(trainer.learned))
        self._manager.save(step, args=items)

    def restore(self, trainer: Trainer) -> int:
        """Brings `trainer` to the latest step saved, and returns that; 0 if there is none."""
        step, args = self._manager.latest_step(), self._orbax.args
        if step is None:
            return 0
        self._check(self._read(step, run=args.JsonRestore())["run"])
        # Dropping the fresh arrays first leaves room for the saved ones.
        trainer.learned = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), trainer.learned
        )
        trainer.learned = self._read(step, learned=args.StandardRestore(trainer.learned))["learned"]
        return int(step)

    def _read(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=self._orbax.args.Composite(**items))
        except Exception as error:  # Orbax passes on whatever its storage raises.
            raise ValueError(
                f"Cannot resume from {self._folder / f'step_{step}'}: it is damaged, or not from "
                f"this command ({error!s:.200}). Move it away to use the step before."
            ) from error

    def _check(self, run: dict[str, Any]) -> None:
        if (version := run.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"Cannot resume from {self._folder}: its format version is {version}, and this "
                f"release reads {FORMAT_VERSION}."
            )
        for name, value in self._settings.items():
            if (saved := run["settings"].get(name)) != value:
                raise ValueError(
                    f"Cannot resume from {self._folder}: it is of a run with another {name} "
                    f"({saved}, not {value}). Repeat that run's flags, or choose a new folder."
                )
