"""Training RWKV models. docs/training.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.training._adapters import add_lora, add_tuned_state
from jax_rwkv.training._devices import DataParallel as DataParallel, OneDevice as OneDevice
from jax_rwkv.training._loss import loss
from jax_rwkv.training._optimizer import optimizer, schedule as schedule
from jax_rwkv.training._progress import Progress as Progress
from jax_rwkv.training._resume import Checkpoints as Checkpoints, fingerprint as fingerprint
from jax_rwkv.training._trainer import (
    Trainer as Trainer,
    next_token_loss as next_token_loss,
    parameters_of as parameters_of,
)

__all__ = ["add_lora", "add_tuned_state", "loss", "optimizer"]
