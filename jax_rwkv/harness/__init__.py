"""A model in EleutherAI's lm-evaluation-harness. docs/evaluation.md is the manual."""

from jax_rwkv._extras import import_optional

import_optional("lm_eval", "Running tasks", "eval")

from jax_rwkv.harness._model import LanguageModel
from jax_rwkv.harness._tasks import evaluate

__all__ = ["LanguageModel", "evaluate"]
