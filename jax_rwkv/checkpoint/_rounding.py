"""Changing a tensor's dtype, without hiding a bad value or losing what LoRA has learned."""

import zlib

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_rwkv.checkpoint._tensors import BadCheckpointError, LazyTensor

SIGN_BIT = 0x8000
DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # Of float32's mantissa.


def _is_finite(array: np.ndarray) -> bool:
    if array.itemsize != 2:
        return bool(np.isfinite(array).all())
    # NumPy tests 16-bit floats one at a time, but integers at the speed of memory.
    infinity = np.array(np.inf, array.dtype).view(np.uint16)
    return bool((array.view(np.uint16) & (SIGN_BIT - 1)).max() < infinity)


def _round_at_random(array: np.ndarray, dtype: DTypeLike, seed: list[int]) -> np.ndarray:
    """Moves each float32 to one of its two neighbours in `dtype`, with no error on average.

    A merged matrix is a 16-bit one plus a small term. The nearest value is mostly the old one.
    """
    step = 2 ** DROPPED_BITS[jnp.dtype(dtype).name]
    bits = np.random.default_rng(seed).integers(step, size=array.shape, dtype=np.uint32)
    bits += array.view(np.uint32)
    bits &= 2**32 - step
    return bits.view(np.float32)


def cast(name: str, tensor: LazyTensor, dtype: DTypeLike | None, is_merged: bool) -> LazyTensor:
    """`tensor` in `dtype`, or in its own. Reading it fails on a value that is not finite."""
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise BadCheckpointError(f"{name} must be floating-point; got {tensor.dtype}.")
    target = tensor.dtype if dtype is None else jnp.dtype(dtype)

    def read_rows(rows: slice) -> np.ndarray:
        array = tensor.read_rows(rows)
        if not _is_finite(array):
            raise BadCheckpointError(f"{name} holds NaN or infinity.")
        if target == array.dtype:
            return array
        if is_merged and array.dtype == np.float32 and target.itemsize == 2:
            array = _round_at_random(array, target, [zlib.crc32(name.encode()), rows.start or 0])
        with np.errstate(over="ignore"):
            array = array.astype(target)
        if not _is_finite(array):
            raise BadCheckpointError(f"{name} overflows {target}.")
        return array

    return LazyTensor(tensor.shape, target, read_rows)
