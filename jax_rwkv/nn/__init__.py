"""Flax NNX layers: a module per RWKV version, and hyper-connections. See docs/layers.md."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.nn import rwkv4, rwkv5, rwkv6, rwkv7  # noqa: E402
from jax_rwkv.nn.hyper_connection import HyperConnection, merge_streams, widen_streams  # noqa: E402
from jax_rwkv.nn.sequence import BlockState, TimeMixState  # noqa: E402

__all__ = [
    "BlockState",
    "HyperConnection",
    "TimeMixState",
    "merge_streams",
    "rwkv4",
    "rwkv5",
    "rwkv6",
    "rwkv7",
    "widen_streams",
]
