"""The next-token loss."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_rwkv import cross_entropy
from jax_rwkv.models import RWKV
from jax_rwkv.tokenizer import END_OF_TEXT

BIAS_CHANNELS = 8  # One would do, but a GPU's fast products need multiples of 8.


def loss(
    model: RWKV,
    tokens: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    max_logit_penalty: float | jax.Array = 0.0,
    reset: ArrayLike | None = None,
) -> jax.Array:
    """The mean cross-entropy, in nats, of each token of [B, T + 1] given those before it.

    Negative ids pad the end of a row and are not scored. `weights` [B, T], of the targets, and
    `max_logit_penalty` are those of `jax_rwkv.cross_entropy`. `reset` [B, T] marks the inputs that
    start a document, which sees nothing before it; by default id 0 does.
    """
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.shape[1] < 2:
        raise ValueError(f"loss: tokens must be [B, T + 1], with T from 1; got {tokens.shape}.")
    inputs, targets = jnp.maximum(tokens[:, :-1], END_OF_TEXT), tokens[:, 1:]
    if weights is not None:
        weights = jnp.asarray(weights)
        if weights.shape != targets.shape:
            raise ValueError(
                f"loss: weights must be [B, T] = {targets.shape}, one for each token but a row's "
                f"first; got {weights.shape}."
            )
    if reset is None:
        # A row starts from the model's initial state anyway, and a reset would erase a tuned one.
        reset = (inputs == END_OF_TEXT) & (jnp.arange(inputs.shape[1])[None] > 0)
    features, _ = model.features(inputs, reset=reset)
    features, kernel = _as_product(features, model.head)
    return cross_entropy(features, kernel, targets, weights, max_logit_penalty=max_logit_penalty)


def _as_product(features: jax.Array, head: Any) -> tuple[jax.Array, jax.Array]:
    """The two factors of `head(features)`, in the dtype that the head multiplies in."""
    kernel = head.kernel[...] if isinstance(head, nnx.Linear) else head.dense()
    if getattr(head, "bias", None) is not None:
        features = jnp.pad(features, [(0, 0), (0, 0), (0, BIAS_CHANNELS)], constant_values=1)
        bias = jnp.pad(head.bias[...][None], [(0, BIAS_CHANNELS - 1), (0, 0)])
        kernel = jnp.concatenate([kernel, bias])
    dtype = getattr(head, "dtype", None) or jnp.result_type(features, kernel)
    return features.astype(dtype), kernel.astype(dtype)
