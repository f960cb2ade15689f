"""What training and generation need of a model, so that a network of one's own can stand in."""

from collections.abc import Iterable
from typing import Any, Protocol

import jax
from flax import nnx
from jax.typing import ArrayLike

from jax_rwkv import Implementation
from jax_rwkv.nn import Block


class Network(Protocol):
    """An `nnx.Module` with these members. `RWKV` is one. See docs/layers.md."""

    @property
    def head(self) -> Any:
        """A linear layer from features to logits. Its `out_features` is the vocabulary's size."""

    def features(
        self,
        tokens: ArrayLike,
        state: Any = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[jax.Array, Any]:
        """Gives [B, T, width] and the state after the last token, as `RWKV.features` does."""

    def initial_state(self, batch_size: int) -> Any:
        """What `state=None` stands for: a pytree of arrays whose first axis is the batch."""


def check_network(
    owner: str, model: Any, needs: Iterable[str] = ("features", "head", "initial_state")
) -> nnx.Module:
    lacking = [name for name in needs if not hasattr(model, name)]
    if not isinstance(model, nnx.Module):
        fault = "is no nnx.Module"
    elif lacking:
        fault = f"lacks {' and '.join(lacking)}"
    elif "head" in needs and not hasattr(model.head, "out_features"):  # type: ignore[attr-defined]
        fault = "has a head that is no linear layer"
    else:
        return model
    raise TypeError(
        f"{owner}: model must be an RWKV, or a Network as in docs/layers.md; got "
        f"{type(model).__name__}, which {fault}."
    )


def implementation_of(model: Any) -> Implementation | None:
    """What the model's blocks were asked to run on. The kernels around them follow that."""
    blocks = (layer for _, layer in nnx.iter_modules(model) if isinstance(layer, Block))
    asked: Implementation | None = next((block.implementation for block in blocks), None)
    return "xla" if asked == "reference" else asked
