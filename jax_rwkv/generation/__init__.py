"""Generating text from a model. docs/generation.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.generation._sampling import Sampling  # noqa: E402
from jax_rwkv.generation._session import Session  # noqa: E402

__all__ = ["Sampling", "Session"]
