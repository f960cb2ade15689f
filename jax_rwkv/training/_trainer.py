"""The training step."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike

from jax_rwkv.models import RWKV
from jax_rwkv.training import _loss


def parameters_of(model: RWKV) -> dict[str, Any]:
    # Plain dictionaries cross a jit boundary without running any Python per leaf.
    return nnx.to_pure_dict(nnx.state(model))


def next_token_loss(
    graph: nnx.GraphDef[RWKV], parameters: Any, tokens: jax.Array, *frozen: Any
) -> jax.Array:
    return _loss.loss(nnx.merge(graph, parameters, *frozen), tokens)


class Trainer:
    """Takes over a model's `trainable` parameters. `model()` hands back the result.

    Attributes:
      learned: all that a step changes: those parameters and the optimiser's moments.
    """

    def __init__(
        self,
        model: RWKV,
        optimizer: optax.GradientTransformation,
        trainable: nnx.filterlib.Filter = nnx.Param,
    ) -> None:
        graph, *states = nnx.split(model, trainable, ...)
        parameters, self._frozen = map(nnx.to_pure_dict, states)
        loss_of = functools.partial(next_token_loss, graph)

        def step(learned: dict[str, Any], tokens: jax.Array, frozen: Any) -> tuple[Any, ...]:
            parameters, moments = learned["parameters"], learned["moments"]
            loss, gradients = jax.value_and_grad(loss_of)(parameters, tokens, frozen)
            norm = optax.tree.norm(gradients)
            updates, moments = optimizer.update(gradients, moments, parameters)
            # The old parameters are donated, so this is the last chance to keep NaN out of them.
            finite = jnp.isfinite(loss) & jnp.isfinite(norm)
            updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
            parameters = optax.apply_updates(parameters, updates)
            return {"parameters": parameters, "moments": moments}, loss, norm

        self._graph = graph
        self._step, self._loss_of = jax.jit(step, donate_argnums=0), jax.jit(loss_of)
        self.learned = {"parameters": parameters, "moments": optimizer.init(parameters)}

    def step(self, tokens: ArrayLike) -> float:
        """Learns from one batch and returns its loss.

        Raises:
          FloatingPointError: the loss or a gradient is not finite. The parameters are unchanged.
        """
        self.learned, *results = self._step(self.learned, tokens, self._frozen)
        loss, norm = map(float, jax.device_get(results))
        if not np.isfinite([loss, norm]).all():
            raise FloatingPointError(f"the loss is {loss:.4g} and the gradient norm {norm:.4g}")
        return loss

    def evaluate(self, batches: Iterable[np.ndarray]) -> float:
        """The mean loss over every target of `batches`."""
        losses, counts = [], []
        for tokens in batches:
            losses.append(self._loss_of(self.learned["parameters"], tokens, self._frozen))
            counts.append(np.count_nonzero(tokens[:, 1:] >= 0))
        return float(np.average(jax.device_get(losses), weights=counts))

    def model(self) -> RWKV:
        """The model as trained so far, valid until the next step."""
        model: RWKV = nnx.merge(self._graph, self.learned["parameters"], self._frozen)
        return model
