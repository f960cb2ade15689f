"""RWKV language models in Flax NNX. docs/models.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.models.config import Config  # noqa: E402
from jax_rwkv.models.rwkv import RWKV  # noqa: E402
from jax_rwkv.nn.sequence import BlockState  # noqa: E402

__all__ = ["RWKV", "BlockState", "Config"]
