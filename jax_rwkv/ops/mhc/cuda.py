"""mHC on the CUDA kernels. Each backward pass starts over from the operands."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import Kernel, custom_call, dispatch
from jax_rwkv.ops.mhc import reference

MAX_STREAMS = 8


def _mix_operands(x: Array, h: Array, y: Array | None, g: Array | None) -> list[tuple[str, Array]]:
    if y is None or g is None:  # The handler reads an empty operand as absent.
        y, g = x[..., 0, :0], h[..., :0, 0]
    return [("NC", x), ("MN", h), ("C", y), ("M", g)]


def _mix(x: Array, h: Array, y: Array | None, g: Array | None) -> list[Array]:
    out = ("MC", (h.shape[-2], x.shape[-1]), x.dtype)
    return custom_call("jax_rwkv_mhc_mix_forward", _mix_operands(x, h, y, g), [out])


def _mix_backward(*arrays: Any) -> list[Array]:
    *operands, cotangent = arrays
    named = _mix_operands(*operands)
    gradients = custom_call(
        "jax_rwkv_mhc_mix_backward",
        [*named, ("MC", cotangent)],
        [(axes, x.shape[-len(axes) :], x.dtype) for axes, x in named],
    )
    return [dx for dx, x in zip(gradients, operands, strict=True) if x is not None]


def _like_first(target: str, axes: str, *arrays: Array, eps: float, **counts: int) -> list[Array]:
    """A call whose operands and result all have one shape and dtype."""
    result = (axes, arrays[0].shape[-len(axes) :], arrays[0].dtype)
    attributes: dict[str, Any] = {name: np.int64(x) for name, x in counts.items()}
    return custom_call(
        target, [(axes, x) for x in arrays], [result], eps=np.float32(eps), **attributes
    )


def limit(dtype: DTypeLike, streams: int) -> str | None:
    if streams > MAX_STREAMS:
        return f"the CUDA kernel takes up to {MAX_STREAMS} streams; got {streams}"
    return dispatch.dtype_limit(dtype)


def _kernel(
    op: str,
    fallback: Callable[..., Sequence[Array]],
    infer: Callable[..., Sequence[Array]],
    gradients: Callable[..., Sequence[Array]],
) -> Kernel:
    """Binds a kernel that has one output and no residual."""

    def backward(operands: Any, _: Array, cotangents: Any, **static: Any) -> Sequence[Array]:
        return gradients(*operands, *cotangents, **static)

    return Kernel(op, fallback=fallback, infer=infer, backward=backward)


# Each gives a kernel that takes the arguments of its fallback, and names `op` in its errors.
@cache
def mix(op: str) -> Kernel:
    return _kernel(op, reference.mix, _mix, _mix_backward)


@cache
def sinkhorn(op: str) -> Kernel:
    return _kernel(
        op,
        reference.sinkhorn,
        partial(_like_first, "jax_rwkv_mhc_sinkhorn_forward", "MN"),
        partial(_like_first, "jax_rwkv_mhc_sinkhorn_backward", "MN"),
    )


@cache
def rmsnorm(op: str) -> Kernel:
    return _kernel(
        op,
        reference.rmsnorm,
        partial(_like_first, "jax_rwkv_mhc_rmsnorm_forward", "C"),
        partial(_like_first, "jax_rwkv_mhc_rmsnorm_backward", "C"),
    )
