"""Training RWKV models, and networks like them. docs/training.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.data import Batch
from jax_rwkv.training._adapters import add_lora, add_tuned_state
from jax_rwkv.training._checkpoints import Checkpoints
from jax_rwkv.training._evaluation import Evaluation, evaluate
from jax_rwkv.training._job import Job
from jax_rwkv.training._loss import loss
from jax_rwkv.training._optimizer import optimizer, schedule
from jax_rwkv.training._output import Output
from jax_rwkv.training._run import Outcome, run
from jax_rwkv.training._train import Trained, train
from jax_rwkv.training._trainer import Trainer

__all__ = [
    "Batch",
    "Checkpoints",
    "Evaluation",
    "Job",
    "Outcome",
    "Output",
    "Trained",
    "Trainer",
    "add_lora",
    "add_tuned_state",
    "evaluate",
    "loss",
    "optimizer",
    "run",
    "schedule",
    "train",
]
