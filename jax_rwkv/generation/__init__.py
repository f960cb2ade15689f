"""Generating text from a model. docs/generation.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.generation._engine import Engine
from jax_rwkv.generation._functions import Rollout, rollout, sample
from jax_rwkv.generation._request import Event, Request
from jax_rwkv.generation._sampling import PRESETS, Sampling
from jax_rwkv.generation._score import score
from jax_rwkv.generation._session import Session

__all__ = [
    "PRESETS",
    "Engine",
    "Event",
    "Request",
    "Rollout",
    "Sampling",
    "Session",
    "rollout",
    "sample",
    "score",
]
