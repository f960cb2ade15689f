"""Flax NNX layers: those that `jax_rwkv.models` is made of, and hyper-connections."""

from jax_rwkv._extras import require_nn

require_nn()

from jax_rwkv.nn.hyper_connection import HyperConnection, merge_streams, widen_streams  # noqa: E402

__all__ = ["HyperConnection", "merge_streams", "widen_streams"]
