"""Training RWKV models. docs/training.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.training._adapters import add_lora, add_tuned_state  # noqa: E402
from jax_rwkv.training._loss import loss  # noqa: E402
from jax_rwkv.training._optimizer import optimizer  # noqa: E402

__all__ = ["add_lora", "add_tuned_state", "loss", "optimizer"]
