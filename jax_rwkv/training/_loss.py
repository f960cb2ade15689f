"""The next-token loss."""

import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jax_rwkv.models import RWKV
from jax_rwkv.tokenizer import END_OF_TEXT

FEWEST_PIECES = 4
MOST_LOGITS_AT_ONCE = 2**28  # 1 GiB.


def loss(model: RWKV, tokens: ArrayLike) -> jax.Array:
    """The mean cross-entropy, in nats, of each token of [B, T + 1] given those before it.

    Id 0 starts a document, which sees nothing before it. Negative ids pad the end of a row and are
    not scored. The logits exist only a piece of T at a time, in the backward pass too.
    """
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.shape[1] < 2:
        raise ValueError(f"loss: tokens must be [B, T + 1], with T from 1; got {tokens.shape}.")
    inputs, targets = jnp.maximum(tokens[:, :-1], END_OF_TEXT), tokens[:, 1:]
    batch, time = inputs.shape
    # A row starts from the model's initial state anyway, and a reset would erase a tuned one.
    reset = (inputs == END_OF_TEXT) & (jnp.arange(time)[None] > 0)
    features, _ = model.features(inputs, reset=reset)

    needed = math.ceil(batch * time * model.config.vocab_size / MOST_LOGITS_AT_ONCE)
    piece = math.ceil(time / max(needed, FEWEST_PIECES))

    def in_pieces(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, -time % piece), *[(0, 0)] * (x.ndim - 2)])
        return padded.reshape(batch, math.ceil(time / piece), piece, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def summed(arrays: tuple[jax.Array, ...]) -> jax.Array:
        features, targets, scored = arrays
        losses = optax.softmax_cross_entropy_with_integer_labels(model.head(features), targets)
        return jnp.where(scored, losses, 0).sum()

    scored = targets >= 0
    sums = jax.lax.map(summed, tuple(map(in_pieces, (features, jnp.maximum(targets, 0), scored))))
    mean: jax.Array = sums.sum() / jnp.maximum(scored.sum(dtype=jnp.float32), 1)
    return mean
