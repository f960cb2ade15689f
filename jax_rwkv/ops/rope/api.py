"""The public rope: documentation, validation and the choice of implementation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends, common_placement
from jax_rwkv._binding.dispatch import Implementation, Plan
from jax_rwkv.ops import checks
from jax_rwkv.ops.rope import cuda, reference, xla

_ROPE = Backends(
    "rope",
    Backend("cuda", cuda.rotate, "cuda", cuda.limit),
    Backend("xla", xla.rotate),
    Backend("reference", lambda *operands, **static: [reference.rotate(*operands, **static)]),
)


def rope(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    base: float = 10000.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Rotary position embedding.

    With D the `rotary_dim`, pair j of each head turns by `position * base ** (-2 * j / D)`::

        (p, q) -> (p cos - q sin, q cos + p sin)

    Args:
        x: [B, T, H, N], bfloat16, float16, float32 or float64.
        positions: [T] or [B, T] integers; `arange(T)` by default.
        base: a Python number above 0.
        rotary_dim: even, and N by default. Channels from it on pass through.
        interleaved: whether pair j is channels `(2j, 2j + 1)` rather than `(j, j + D/2)`.
        implementation: "cuda" (the kernel, or an error), "xla", "reference" (plain float32 angles,
            which lose accuracy at far positions), or None for the kernel where the computation is
            lowered for CUDA and "xla" elsewhere.

    Returns:
        An array like `x`.

    Example:
        >>> x = jnp.array([1.0, 0.0]).reshape(1, 1, 1, 2)
        >>> print(jax_rwkv.rope(x, positions=jnp.array([1])).ravel())  # cos 1, sin 1
        [0.54 0.84]
    """
    op = "rope"
    (x,) = checks.activations(op, "B, T, H, N", {"x": x})
    positions = None if positions is None else _check_positions(positions, x.shape[:2])
    base = checks.number(op, "base", base, may_be_zero=False)
    size = x.shape[-1]
    rotary_dim = size if rotary_dim is None else checks.count(op, "rotary_dim", rotary_dim)
    if rotary_dim % 2 or rotary_dim > size:
        raise ValueError(
            f"{op}: rotary_dim, which is N by default, must be even and at most N = {size}; "
            f"got {rotary_dim}."
        )
    plan = _ROPE.plan(implementation, x, positions, rotary_dim)
    y: Array = _rotate(
        x, positions, plan, base=base, rotary_dim=rotary_dim, interleaved=bool(interleaved)
    )
    return y


def _check_positions(positions: ArrayLike, shape: tuple[int, ...]) -> Array:
    if isinstance(positions, np.ndarray) and np.issubdtype(positions.dtype, np.integer):
        # The values are at hand, so NumPy's int64 narrows without loss.
        if np.any(positions != positions.astype(np.int32)):
            raise ValueError(
                f"rope: positions must fit int32; got {positions.min()} to {positions.max()}."
            )
        positions = positions.astype(np.int32)
    if (dtype := getattr(positions, "dtype", None)) is not None and dtype.kind not in "iu":
        raise TypeError(f"rope: positions must be integers; got {dtype}.")
    positions = checks.as_array("rope", "positions", positions)
    if positions.shape not in (shape[1:], shape):
        raise ValueError(
            f"rope: positions must be [T] = {shape[1:]} or [B, T] = {shape} to match x; "
            f"got {positions.shape}."
        )
    return positions


@partial(jax.jit, static_argnames=("plan", "base", "rotary_dim", "interleaved"))
def _rotate(x: Array, positions: Array | None, plan: Plan, **static: Any) -> Array:
    x = common_placement("rope", "N", [x, positions]).put(x, "N")
    if x.size == 0:
        return x
    if positions is None:
        positions = jnp.arange(x.shape[1], dtype=jnp.int32)
    return _ROPE.run(plan, x, jnp.atleast_2d(positions)[..., None, None], **static)[0]
