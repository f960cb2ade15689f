"""The definition."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def total(
    features: Array, kernel: Array, targets: Array, shares: Array, penalty: Array | None
) -> Array:
    """The sum of each row's loss times its share. The penalty changes only the gradient."""
    wide = shares.dtype
    logits = jnp.dot(features.astype(wide), kernel.astype(wide), precision=lax.Precision.HIGHEST)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
    if penalty is not None:
        largest = jnp.take_along_axis(logits, logits.argmax(-1, keepdims=True), -1)[..., 0]
        term = penalty * largest**2 / 2
        losses += term - lax.stop_gradient(term)
    return (shares * losses).sum()
