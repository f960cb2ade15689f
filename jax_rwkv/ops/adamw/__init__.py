"""AdamW in one pass over many arrays, in a few launches. Only the trainer calls it."""

from jax_rwkv.ops.adamw.cuda import norm as norm, update as update
from jax_rwkv.ops.adamw.reference import (
    Parameter as Parameter,
    Settings as Settings,
    Step as Step,
    join as join,
    rounded_like as rounded_like,
    split as split,
)
