"""Manifold-constrained hyper-connections (DeepSeek, arXiv 2512.24880).

A model keeps n residual streams, `x` [..., n, C], in bfloat16, float16, float32 or float64.
Coefficients have that dtype or float32, and the arithmetic is at least float32.

`implementation` is "cuda" (the kernel, which takes up to 8 streams, or an error), "xla" or
"reference" (both the definition in pure JAX), or None for the kernel where the computation is
lowered for CUDA and "xla" elsewhere.
"""

from jax_rwkv.ops.mhc.api import (
    post_op,
    pre_op,
    rmsnorm,
    sinkhorn_knopp,
    stream_aggregate,
    stream_distribute,
    stream_mix,
)

__all__ = [
    "post_op",
    "pre_op",
    "rmsnorm",
    "sinkhorn_knopp",
    "stream_aggregate",
    "stream_distribute",
    "stream_mix",
]
