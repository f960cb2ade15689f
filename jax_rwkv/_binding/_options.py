"""How XLA is to compile a program that takes sequences through a whole model."""

from typing import Any

import jax

_ON_A_GPU = {
    # On products this large cuBLAS is as fast, and tuning Triton's takes long.
    "xla_gpu_enable_triton_gemm": False,
    # cuBLAS's own choices are as fast as timed ones, and round alike in every compilation.
    "xla_gpu_autotune_level": 0,
    # Merging products of different blocks, as XLA does where their states are zeros, only copies.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def compiler_options() -> dict[str, Any] | None:
    """It starts JAX's back end, so no module may call it on import."""
    return _ON_A_GPU if jax.default_backend() == "gpu" else None
