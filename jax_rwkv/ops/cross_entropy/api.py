"""The public cross_entropy: documentation, validation and the choice of implementation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends, common_placement, dispatch
from jax_rwkv._binding.dispatch import Implementation, Plan
from jax_rwkv.ops import checks
from jax_rwkv.ops.cross_entropy import cuda, reference, xla

OP = "cross_entropy"
_TOTAL = Backends(
    OP,
    Backend("cuda", cuda.total, "cuda", dispatch.dtype_limit),
    Backend("xla", lambda *operands: [xla.total(*operands)]),
    Backend("reference", lambda *operands: [reference.total(*operands)]),
)


def cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    max_logit_penalty: float | Array = 0.0,
    implementation: Implementation | None = None,
) -> Array:
    """The weighted mean cross-entropy, in nats, of the logits `features @ kernel`.

    The logits are float32 and exist only a piece at a time, for the gradients too.

    >>> features, kernel = jnp.ones((2, 3, 8)), jnp.zeros((8, 100))
    >>> targets = jnp.array([[5, 99, 0], [7, -1, -1]])
    >>> print(f"{jax_rwkv.cross_entropy(features, kernel, targets):.3f}")  # log(100)
    4.605

    Args:
        features: [..., C], bfloat16, float16, float32 or float64.
        kernel: [C, V], in the same dtype.
        targets: integer [...]. A row with a negative one is left out, whatever it holds. One of V
            or more raises ValueError if it is in a NumPy array, and otherwise gives NaN.
        weights: [...], bool or numbers from 0. By default the rows count alike.
        max_logit_penalty: adds the gradient of the weighted mean of `penalty * z**2 / 2`, where z
            is a row's largest logit, and leaves the value as it is. 1e-4 is RWKV's L2Wrap.
        implementation: "cuda" and "xla" loop over pieces; "reference" holds all the logits. On
            a mesh, outside `shard_map`, None is "xla", which can split the vocabulary.

    Returns:
        A float32 scalar (float64 for float64 inputs). It is 0 if no row has any weight.
    """
    features = checks.tokens(OP, "features", features, "C")
    kernel = _checked_kernel(kernel, features)
    rows, wide = features.shape[:-1], checks.state_dtype(features.dtype)
    targets = _checked_targets(targets, rows, kernel.shape[1])
    weights = None if weights is None else _checked_weights(weights, rows)
    penalty = _checked_penalty(max_logit_penalty, wide)
    if implementation is None and _is_left_to_xla(features, kernel):
        implementation = "xla"
    plan = _TOTAL.plan(implementation, features.dtype)
    loss: Array = _on_any_mesh(features, kernel, targets, weights, penalty, plan=plan)
    return loss


def _is_left_to_xla(*arrays: Array) -> bool:
    """Whether they are on a mesh, along whose axes XLA may have split the vocabulary."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return any(m.shape[axis] > 1 for m in meshes for axis in (*m.auto_axes, *m.explicit_axes))


def _checked_kernel(kernel: ArrayLike, features: Array) -> Array:
    kernel = checks.as_array(OP, "kernel", kernel)
    if kernel.ndim != 2 or kernel.shape[0] != features.shape[-1] or kernel.shape[1] == 0:
        raise ValueError(
            f"{OP}: kernel must be [C, V] = ({features.shape[-1]}, V) to match features, "
            f"with V from 1; got {kernel.shape}."
        )
    if kernel.dtype != features.dtype:
        raise TypeError(
            f"{OP}: kernel must be {features.dtype} to match features; got {kernel.dtype}. "
            "Cast features, kernel to one dtype."
        )
    return kernel


def _checked_targets(given: ArrayLike, rows: tuple[int, ...], vocabulary: int) -> Array:
    targets = checks.as_array(OP, "targets", given)
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise TypeError(f"{OP}: targets must be integer ids; got {targets.dtype}.")
    checks.check_shape(OP, "targets", targets, "...", rows, "features")
    if isinstance(given, np.ndarray) and given.max(initial=0) >= vocabulary:
        raise ValueError(
            f"{OP}: targets must be below V = {vocabulary}; got {given.max()}. "
            "Mark a row to leave out with -1."
        )
    return targets


def _checked_weights(given: ArrayLike, rows: tuple[int, ...]) -> Array:
    weights = checks.as_array(OP, "weights", given)
    if jnp.issubdtype(weights.dtype, jnp.complexfloating):
        raise TypeError(f"{OP}: weights must be bool or real; got {weights.dtype}.")
    checks.check_shape(OP, "weights", weights, "...", rows, "features")
    if isinstance(given, np.ndarray) and (given < 0).any():
        raise ValueError(f"{OP}: weights must not be negative; got {given.min()}.")
    return weights


def _checked_penalty(given: float | Array, dtype: np.dtype[np.floating]) -> Array | None:
    if not isinstance(given, Array):
        if not checks.number(OP, "max_logit_penalty", given, may_be_zero=True):
            return None
    elif given.ndim:
        raise ValueError(f"{OP}: max_logit_penalty must be a scalar; got shape {given.shape}.")
    return jnp.asarray(given, dtype)


@partial(jax.jit, static_argnames="plan")
def _on_any_mesh(*operands: Any, plan: Plan) -> Array:
    """Explicit mode refuses to sum over a sharded axis, so XLA is left to place the sums."""
    mean = partial(_mean, plan=plan)
    for mesh in (jax.typeof(x).sharding.mesh for x in operands if x is not None):
        if mesh.explicit_axes:
            whole = NamedSharding(mesh, PartitionSpec())
            mean = jax.sharding.auto_axes(mean, axes=mesh.explicit_axes, out_sharding=whole)
            break
    return mean(*operands)


def _mean(
    features: Array,
    kernel: Array,
    targets: Array,
    weights: Array | None,
    penalty: Array | None,
    *,
    plan: Plan,
) -> Array:
    wide = checks.state_dtype(features.dtype)
    if targets.size == 0:
        return jnp.zeros((), wide)
    scored = targets >= 0
    weights = scored.astype(wide) if weights is None else jnp.where(scored, weights.astype(wide), 0)
    total_weight = weights.sum()
    shares = weights / jnp.where(total_weight == 0, 1, total_weight)
    last_id = min(kernel.shape[1] - 1, np.iinfo(targets.dtype).max)
    shares *= jnp.where((targets > last_id) & (weights != 0), jnp.nan, 1).astype(wide)
    targets = jnp.clip(targets, 0, last_id).astype(jnp.int32)
    features = jnp.where(scored[..., None], features, 0)
    # Under shard_map, the kernel's gradient varies from device to device as the rows do.
    kernel = common_placement(OP, "", [kernel, features, shares, penalty]).put(kernel, "")
    return _TOTAL.run(plan, features[None], kernel, targets[None], shares[None], penalty)[0]
