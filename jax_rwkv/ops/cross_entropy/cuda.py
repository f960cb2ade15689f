"""The loop of xla.py, with a kernel that reads a piece's logits from memory once."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import Kernel, custom_call
from jax_rwkv.ops.cross_entropy import xla


def _losses_and_slopes(
    logits: Array, targets: Array, shares: Array, penalty: Array | None, *, dtype: DTypeLike | None
) -> list[Array]:
    penalty = jnp.zeros_like(shares) if penalty is None else penalty
    slopes = ("V", (0,), jnp.float32) if dtype is None else ("V", logits.shape[-1:], dtype)
    results = custom_call(
        "jax_rwkv_cross_entropy",
        [("V", logits), ("", targets), ("", shares), ("", penalty)],
        [("", (), jnp.float32), slopes],
    )
    return results[:1] if dtype is None else results


_kernel = Kernel("cross_entropy", fallback=xla.losses_and_slopes, infer=_losses_and_slopes)


def total(
    features: Array,
    kernel: Array,
    targets: Array,
    shares: Array,
    penalty: Array | None,
    *,
    required: bool,
) -> list[Array]:
    of_logits = partial(_kernel, required=required)
    return [xla.total(features, kernel, targets, shares, penalty, of_logits)]
