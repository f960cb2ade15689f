"""rope on the CUDA kernel.

Positions come once per head, [..., H, 1], which lets XLA split the call over any axis but the last.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv._binding import LinearKernel, common_placement, custom_call, dispatch
from jax_rwkv.ops.rope import xla

_MAX_ROTARY_DIM = 8192  # As in launch.h.


def limit(x: Array, positions: Array | None, rotary_dim: int) -> str | None:
    """The limit of the kernel that such a call breaks, if there is one."""
    if rotary_dim > _MAX_ROTARY_DIM:
        return f"the CUDA kernel turns up to {_MAX_ROTARY_DIM} channels; got {rotary_dim}"
    if positions is not None and not np.can_cast(positions.dtype, np.int32):
        return f"the CUDA kernel takes positions that fit int32; got {positions.dtype}"
    return dispatch.dtype_limit(x.dtype)


def _rotate(
    x: Array, positions: Array, *, base: float, rotary_dim: int, interleaved: bool, transposed: bool
) -> list[Array]:
    return custom_call(
        "jax_rwkv_rope",
        [("N", x), ("X", positions.astype(jnp.int32))],
        [("N", x.shape[-1:], x.dtype)],
        base=np.float64(base),
        rotary_dim=np.int32(rotary_dim),
        interleaved=np.bool_(interleaved),
        backwards=np.bool_(transposed),
    )


def _fallback(x: Array, positions: Array, **static: Any) -> list[Array]:
    return xla.rotate(x, positions[..., :1, :], **static)


_kernel = LinearKernel("rope", fallback=_fallback, infer=_rotate)


def rotate(x: Array, positions: Array, **static: Any) -> list[Array]:
    return _kernel(x, common_placement("rope", "N", [x]).spread(positions, "X"), **static)
