"""The next-token loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_rwkv import cross_entropy, sharding
from jax_rwkv.models import Network, check_network, implementation_of
from jax_rwkv.tokenizer import END_OF_TEXT

BIAS_CHANNELS = 8  # One would do, but a GPU's fast products need multiples of 8.


# `nnx.grad` refuses a function with keyword-only arguments.
def loss(
    model: Network,
    tokens: ArrayLike,
    weights: ArrayLike | None = None,
    max_logit_penalty: float | jax.Array = 0.0,
    reset: ArrayLike | None = None,
) -> jax.Array:
    """The mean cross-entropy, in nats, of each token of [B, T + 1] given those before it.

    Negative ids pad the end of a row and are not scored. `weights` [B, T], of the targets, and
    `max_logit_penalty` are those of `jax_rwkv.cross_entropy`. `reset` [B, T] marks the inputs that
    start a document, which sees nothing before it; by default id 0 does.

    A negative id before a real one raises ValueError; under `jit` it makes the loss NaN.
    """
    check_network("loss", model, ("features", "head"))
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.shape[1] < 2:
        raise ValueError(f"loss: tokens must be [B, T + 1], with T from 1; got {tokens.shape}.")
    if not isinstance(tokens, jax.core.Tracer) and tokens.is_fully_addressable:
        check_padding("loss", np.asarray(tokens))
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
    mean = of_features(model, features, targets, weights, max_logit_penalty)
    return mean * jnp.where(_pads_inside(tokens).any(), jnp.nan, 1).astype(mean.dtype)


def of_features(
    model: Any, features: jax.Array, targets: jax.Array, weights: Any, penalty: Any = 0.0
) -> jax.Array:
    features, kernel = _as_product(features, sharding.for_use(model, only="head").head)
    # Not "cuda", which would gather a vocabulary that is split over a mesh.
    implementation: Any = "xla" if implementation_of(model) == "xla" else None
    return cross_entropy(
        features, kernel, targets, weights, max_logit_penalty=penalty, implementation=implementation
    )


def _pads_inside(tokens: Any) -> Any:
    return (tokens[:, :-1] < 0) & (tokens[:, 1:] >= 0)


def check_padding(owner: str, tokens: np.ndarray) -> None:
    if (inside := _pads_inside(tokens)).any():
        row, place = np.argwhere(inside)[0]
        raise ValueError(
            f"{owner}: tokens[{row}, {place}] is {tokens[row, place]}, but negative ids only pad "
            "the end of a row. To leave a token out of the loss, keep its id, which the model must "
            "read, and give it 0 in `weights`."
        )


def _as_product(features: jax.Array, head: Any) -> tuple[jax.Array, jax.Array]:
    """The two factors of `head(features)`, in the dtype that the head multiplies in."""
    kernel = head.kernel[...] if isinstance(head, nnx.Linear) else head.dense()
    if getattr(head, "bias", None) is not None:
        features = jnp.pad(features, [(0, 0), (0, 0), (0, BIAS_CHANNELS)], constant_values=1)
        bias = jnp.pad(head.bias[...][None], [(0, BIAS_CHANNELS - 1), (0, 0)])
        kernel = jnp.concatenate([kernel, bias])
    dtype = getattr(head, "dtype", None) or jnp.result_type(features, kernel)
    return features.astype(dtype), kernel.astype(dtype)
