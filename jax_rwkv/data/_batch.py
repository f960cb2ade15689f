"""What a training step learns from."""

from typing import NamedTuple

import jax
import numpy as np


class Batch(NamedTuple):
    """Rows of T inputs, `tokens[:, :-1]`, and their T targets, `tokens[:, 1:]`.

    Attributes:
      tokens: integers [B, T + 1].
      weights: [B, T], how much each target counts in the loss. By default, all count alike.
      resets: bool [B, T], true at each input that must see nothing before it. By default, at id 0.
    """

    tokens: np.ndarray | jax.Array
    weights: np.ndarray | jax.Array | None = None
    resets: np.ndarray | jax.Array | None = None
