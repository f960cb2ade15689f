"""All that `train` can be told: a field for each flag of `jax-rwkv train`."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from jax_rwkv import Implementation

PathLike = str | os.PathLike[str]
DEFAULT_SIZES = {"layers": 2, "width": 128, "head_size": 64}
DEFAULT_LORA_RANK = 16
COUNTS = (
    *("lora_rank", "checkpoint_every", "held_out_every", "steps", "batch_size", "accumulate"),
    *("sequence_length", "devices", "processes", *DEFAULT_SIZES),
)
CHOICES = {
    "tune": ("full", "lora", "state"),
    "loss_on": ("answers", "all"),
    "dtype": (None, "bfloat16", "float32"),
}


def flag(field: str) -> str:
    return "--from" if field == "source" else "--" + field.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The flags of `jax-rwkv train`, which docs/training.md describes, with their defaults.

    `source` is `--from`. `mesh` is a `Mesh`, or its sizes by axis. Messages name the flags.
    """

    data: PathLike | None = None
    loss_on: Literal["answers", "all"] = "answers"
    eval_data: PathLike | None = None
    held_out: float | None = None
    held_out_every: int = 500

    source: PathLike | None = None
    revision: str | None = None
    adapter: Sequence[PathLike] | PathLike | None = None
    tokenizer: PathLike | None = None
    layers: int | None = None
    width: int | None = None
    head_size: int | None = None
    tune: Literal["full", "lora", "state"] = "full"
    lora_rank: int | None = None
    lora_alpha: float | None = None
    quantize: bool = False

    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    sequence_length: int = 128
    learning_rate: float | None = None
    weight_decay: float = 0.1
    max_logit_penalty: float | None = None
    seed: int = 0

    out: PathLike | None = None
    adapter_out: PathLike | None = None
    overwrite: bool = False
    checkpoints: PathLike | None = None
    checkpoint_every: int = 100
    extend: bool = False
    log: PathLike | None = None

    dtype: Literal["bfloat16", "float32"] | None = None
    implementation: Implementation | None = None
    remat: bool = False
    accumulate: int = 1
    devices: int | None = None
    mesh: Mesh | Mapping[str, int] | None = None
    shard_parameters: bool = False
    distributed: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        self._check_values()
        sizes = ", ".join(map(flag, self.given_sizes))
        learns_all, has_source = self.tune == "full", self.source is not None
        conflicts = {
            f"The checkpoint of --from fixes the model's sizes; drop {sizes}.": has_source
            and sizes,
            f"--tune {self.tune} needs a model to start from; pass --from.": (
                not learns_all and not has_source
            ),
            "--adapter and --revision need --from.": (
                (self.adapter or self.revision) and not has_source
            ),
            "8-bit weights cannot learn; --quantize needs --tune lora or state.": (
                self.quantize and learns_all
            ),
            "--lora-rank needs --tune lora.": self.lora_rank and self.tune != "lora",
            "--lora-alpha needs --tune lora or --adapter.": (
                self.lora_alpha and self.tune != "lora" and not self.adapter
            ),
            "--adapter-out needs --tune lora or state.": self.adapter_out and learns_all,
            "Give --steps or --epochs, not both.": self.steps and self.epochs,
            "--eval-data takes the place of --held-out; drop one.": self.eval_data
            and self.held_out,
            "--extend needs the run's --checkpoints.": self.extend and not self.checkpoints,
            "--shard-parameters is short for --mesh fsdp=N; drop one.": (
                self.shard_parameters and self.mesh is not None
            ),
            f"--accumulate {self.accumulate} cannot split a --batch-size of {self.batch_size}, "
            "which is the rows of a whole step.": self.accumulate > self.batch_size,
        }
        for message, holds in conflicts.items():
            if holds:
                raise ValueError(message)

    @property
    def given_sizes(self) -> dict[str, int]:
        return {name: size for name in DEFAULT_SIZES if (size := getattr(self, name))}

    @property
    def compute_dtype(self) -> str:
        return self.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")

    def _check_values(self) -> None:
        rules: list[tuple[tuple[str, ...], str, Callable[[Any], bool]]] = [
            (COUNTS, "a positive integer", lambda x: x > 0 and isinstance(x, numbers.Integral)),
            (("learning_rate", "epochs", "lora_alpha"), "positive", lambda x: 0 < x < math.inf),
            (("weight_decay", "max_logit_penalty"), "from 0", lambda x: 0 <= x < math.inf),
            (("held_out",), "from 0 to 0.5", lambda x: 0 <= x <= 0.5),
            (("seed",), "in 0..2^32-1", lambda x: 0 <= x < 2**32),
        ]
        for names, wanted, accept in rules:
            for name in names:
                if (value := getattr(self, name)) is not None and not accept(value):
                    raise ValueError(f"{flag(name)} must be {wanted}; got {value!r}.")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{flag(name)} must be one of {choices}; got {value!r}.")
