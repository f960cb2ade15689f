"""The training step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike

from jax_rwkv.models import RWKV


def parameters_of(model: RWKV) -> dict[str, Any]:
    # Plain dictionaries cross a jit boundary without running any Python per leaf.
    return nnx.to_pure_dict(nnx.state(model))


def next_token_loss(graph: nnx.GraphDef[RWKV], parameters: Any, tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy, in nats, of each token of [B, T + 1] given those before it."""
    logits, _ = nnx.merge(graph, parameters)(tokens[:, :-1])
    loss: jax.Array = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    return loss


class Trainer:
    """Takes over a model's parameters, and trains them. `model()` hands back the result."""

    def __init__(self, model: RWKV, optimizer: optax.GradientTransformation) -> None:
        graph = nnx.graphdef(model)

        def step(parameters: Any, moments: Any, tokens: jax.Array) -> tuple[Any, ...]:
            loss, gradients = jax.value_and_grad(next_token_loss, 1)(graph, parameters, tokens)
            norm = optax.tree.norm(gradients)
            updates, moments = optimizer.update(gradients, moments, parameters)
            # The old parameters are donated, so this is the last chance to keep NaN out of them.
            finite = jnp.isfinite(loss) & jnp.isfinite(norm)
            updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
            return optax.apply_updates(parameters, updates), moments, loss, norm

        self._graph = graph
        self._step = jax.jit(step, donate_argnums=(0, 1))
        self._parameters = parameters_of(model)
        self._moments = optimizer.init(self._parameters)

    def step(self, tokens: ArrayLike) -> float:
        """Learns from one batch and returns its loss.

        Raises:
          FloatingPointError: the loss or a gradient is not finite. The parameters are unchanged.
        """
        self._parameters, self._moments, *results = self._step(
            self._parameters, self._moments, tokens
        )
        loss, norm = map(float, jax.device_get(results))
        if not np.isfinite([loss, norm]).all():
            raise FloatingPointError(f"the loss is {loss:.4g} and the gradient norm {norm:.4g}")
        return loss

    def model(self) -> RWKV:
        """The model as trained so far, valid until the next step."""
        model: RWKV = nnx.merge(self._graph, self._parameters)
        return model
