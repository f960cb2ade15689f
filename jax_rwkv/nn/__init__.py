"""The Flax NNX layers that `jax_rwkv.models` is made of: a file per RWKV version."""
