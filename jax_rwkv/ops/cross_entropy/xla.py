"""A loop over pieces of the rows.

The result is a scalar, so a piece's gradients are taken while its logits are at hand. That makes
three products in all, as if the logits had been kept.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

FEWEST_PIECES = 4  # Each reads and writes the kernel's gradient.
MOST_LOGITS_PER_DEVICE = 2**28  # 1 GiB.

OfLogits = Callable[..., Sequence[Array]]  # Such as `losses_and_slopes`.


def losses_and_slopes(
    logits: Array, targets: Array, shares: Array, penalty: Array | None, *, dtype: DTypeLike | None
) -> list[Array]:
    """Each row's loss and, unless `dtype` is None, the total's gradient for the logits."""
    # Products with masks, since a gather or a scatter would not split over a sharded vocabulary,
    # and a scan would hoist the constants of `jnp.where` as arrays of the logits' size.
    count, wide = logits.shape[-1], logits.dtype
    ids = lax.expand_dims(jnp.arange(count, dtype=targets.dtype), range(targets.ndim))
    is_target = (ids == targets[..., None]).astype(wide)
    largest = logits.max(-1, keepdims=True)
    log_norm = jnp.log(jnp.exp(logits - largest).sum(-1, keepdims=True))
    losses = log_norm[..., 0] + (largest[..., 0] - (logits * is_target).sum(-1))
    if dtype is None:
        return [losses]
    slopes = jnp.exp(logits - largest - log_norm) - is_target
    if penalty is not None:
        from_end = (logits == largest).astype(ids.dtype) * (count - ids)
        is_first_largest = ids == count - from_end.max(-1, keepdims=True)
        slopes += is_first_largest.astype(wide) * (penalty[..., None] * largest)
    return [losses, (slopes * shares[..., None]).astype(dtype)]


def total(
    features: Array,
    kernel: Array,
    targets: Array,
    shares: Array,
    penalty: Array | None,
    of_logits: OfLogits = losses_and_slopes,
) -> Array:
    """As `reference.total`."""
    axis, count = targets.ndim - 1, FEWEST_PIECES
    if isinstance(targets.size, int):  # An export may leave it open.
        devices = max(jax.typeof(x).sharding.mesh.size for x in (features, kernel))
        while targets.size * kernel.shape[1] > count * MOST_LOGITS_PER_DEVICE * max(devices, 1):
            count *= 2
        # The last axis that is long enough, since earlier ones are more often split over devices.
        axis = max(range(targets.ndim), key=lambda axis: (min(targets.shape[axis], count), axis))
        count = min(count, targets.shape[axis])

    def in_pieces(x: Array) -> Array:
        """A piece takes every `count`-th row, so it is spread over devices as the whole is."""
        x = jnp.pad(x, [(0, -size % count * (i == axis)) for i, size in enumerate(x.shape)])
        shape = (*x.shape[:axis], x.shape[axis] // count, count, *x.shape[axis + 1 :])
        return jnp.moveaxis(x.reshape(shape), axis + 1, 0)

    result: Array = _total(of_logits, kernel, penalty, *map(in_pieces, (features, targets, shares)))
    return result


def _product(subscripts: str, x: Array, y: Array, *, like: Array, wide: Any) -> Array:
    precision = lax.Precision.HIGHEST if like.dtype == wide else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=wide)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(of_logits: OfLogits, kernel: Array, penalty: Array | None, *pieces: Array) -> Array:
    losses, _, _ = _sweep(of_logits, kernel, penalty, *pieces, for_kernel=False, for_features=False)
    return (pieces[-1] * losses).sum()


@partial(_total.defjvp, symbolic_zeros=True)
def _total_with_change(of_logits: OfLogits, primals: Any, tangents: Any) -> tuple[Array, Array]:
    d_kernel, _, d_features, _, d_shares = (
        None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents
    )
    gradients = losses, _, _ = _sweep(
        of_logits, *primals, for_kernel=d_kernel is not None, for_features=d_features is not None
    )
    value = (primals[-1] * losses).sum()
    changes = (
        (gradient * tangent.astype(value.dtype)).sum()
        for gradient, tangent in zip(gradients, (d_shares, d_kernel, d_features), strict=True)
        if tangent is not None
    )
    return value, sum(changes, jnp.zeros_like(value))


def _sweep(
    of_logits: OfLogits,
    kernel: Array,
    penalty: Array | None,
    features: Array,
    targets: Array,
    shares: Array,
    *,
    for_kernel: bool,
    for_features: bool,
) -> tuple[Array, Any, Any]:
    """The rows' losses, and the gradients for the kernel and the features, or None for each."""
    wide = shares.dtype
    product = partial(_product, like=kernel, wide=wide)
    narrow = wide if kernel.dtype == jnp.float16 else kernel.dtype  # Slopes would underflow.

    def add_piece(of_kernel: Any, piece: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        features, targets, shares = piece
        logits = product("...c,cv->...v", features, kernel)
        penalties = None if penalty is None else jnp.full_like(shares, penalty)
        dtype, of_features = narrow if for_kernel or for_features else None, None
        losses, *slopes = of_logits(logits, targets, shares, penalties, dtype=dtype)
        if for_kernel:
            of_kernel += product("...c,...v->cv", features.astype(narrow), slopes[0])
        if for_features:
            of_features = product("...v,cv->...c", slopes[0], kernel.astype(narrow))
        return of_kernel, (losses, of_features)

    start = jnp.zeros_like(kernel, wide) if for_kernel else None
    of_kernel, (losses, of_features) = lax.scan(add_piece, start, (features, targets, shares))
    return losses, of_kernel, of_features
