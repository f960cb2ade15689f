"""Fast RWKV kernels for JAX."""

from jax_rwkv.ops.wkv7.api import wkv7, wkv7_step

__all__ = ["wkv7", "wkv7_step"]
