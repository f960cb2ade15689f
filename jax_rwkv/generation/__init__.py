"""Generating text from a model. docs/generation.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.generation._sampling import Sampling
from jax_rwkv.generation._session import Session

__all__ = ["Sampling", "Session"]
