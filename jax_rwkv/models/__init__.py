"""RWKV language models in Flax NNX. docs/models.md is the manual."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.models._inputs import check_state as check_state
from jax_rwkv.models._network import (
    Network as Network,
    check_network as check_network,
    implementation_of as implementation_of,
)
from jax_rwkv.models.config import Config
from jax_rwkv.models.rwkv import RWKV, State as State
from jax_rwkv.nn import BlockState

__all__ = ["RWKV", "BlockState", "Config"]
