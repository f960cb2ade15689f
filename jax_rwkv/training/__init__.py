"""Training RWKV models. docs/training.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.training._optimizer import optimizer  # noqa: E402

__all__ = ["optimizer"]
