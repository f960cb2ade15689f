"""The public mm8: documentation, validation and the choice of implementation."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jax_rwkv._binding import Backend, Backends, common_placement, dispatch
from jax_rwkv._binding.dispatch import Implementation, Plan
from jax_rwkv.ops import checks
from jax_rwkv.ops.mm8 import cuda, matrix, reference, xla
from jax_rwkv.ops.mm8.matrix import QuantizedMatrix


def _by_kernel(x: Array, *fields: Array, required: bool, out_dtype: DTypeLike) -> list[Array]:
    return cuda.product(x, *fields, required=required, dtypes=(x.dtype, np.dtype(out_dtype)))


def _of_fields(product: Callable[..., Array]) -> Callable[..., list[Array]]:
    return lambda x, *fields, out_dtype: [product(x, QuantizedMatrix(*fields), out_dtype)]


_MM8 = Backends(
    "mm8",
    Backend("cuda", _by_kernel, "cuda", dispatch.dtype_limit),
    Backend("xla", _of_fields(xla.product)),
    Backend("reference", _of_fields(reference.product)),
)


def mm8(
    x: ArrayLike,
    q: QuantizedMatrix,
    *,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ dequantize(q)`, accumulated in float32.

    Up to 256 rows the kernel reads the bytes directly, and the dequantised matrix never exists.

    Args:
        x: [..., in], bfloat16, float16, float32 or float64.
        q: an [in, out] matrix from `quantize`. Gradients for its offsets and scales, if asked
            for, go through "xla".
        out_dtype: the result's dtype, by default that of `x`.
        implementation: "cuda" (the kernel, or an error), "xla" (dequantise, then multiply),
            "reference" (the same in float32), or None for the kernel where the computation is
            lowered for CUDA and "xla" elsewhere.

    Returns:
        [..., out].

    Example:
        >>> q = jax_rwkv.quantize(jnp.array([[1.0, 2.0], [4.0, 3.0], [5.0, 9.0]]))
        >>> print(jax_rwkv.mm8(jnp.ones(3), q).round())
        [10. 14.]
    """
    op = "mm8"
    x, q = checks.tokens(op, "x", x, "in"), matrix.checked(op, q)
    checks.check_shape(op, "x", x, "..., in", (*x.shape[:-1], q.values.shape[0]), "q.values")
    out_dtype = x.dtype if out_dtype is None else checks.float_dtype(op, "out_dtype", out_dtype)
    y: Array = _product(x, q, out_dtype, _MM8.plan(implementation, x.dtype, out_dtype))
    return y


@partial(jax.jit, static_argnames=("out_dtype", "plan"))
def _product(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike, plan: Plan) -> Array:
    x_sharding, q_sharding = jax.typeof(x).sharding, jax.typeof(q.values).sharding
    (*rows, x_inputs), (q_inputs, columns) = x_sharding.spec, q_sharding.spec
    if x_inputs or q_inputs:
        raise ValueError(
            f"mm8: the axis `in` may not be sharded; got it on {x_inputs or q_inputs!r}. "
            "Replicate it with jax.sharding.reshard, or sum the parts inside jax.shard_map."
        )
    local = partial(_local_product, out_dtype=out_dtype, plan=plan)
    split_over = set(jax.tree.leaves([rows, columns]))
    if not split_over:
        return local(x, q)
    # The operands share no batch axes, so XLA's partitioner could not split the kernel's call.
    mesh = (q_sharding if columns else x_sharding).mesh
    specs = (P(*rows), QuantizedMatrix._make([P(None, columns), P(columns), P(columns), P(), P()]))
    operands = jax.sharding.reshard((x, q), jax.tree.map(partial(NamedSharding, mesh), specs))
    y: Array = jax.shard_map(
        local, mesh=mesh, in_specs=specs, out_specs=P(*rows, columns), axis_names=split_over
    )(*operands)
    return y


def _local_product(x: Array, q: QuantizedMatrix, out_dtype: DTypeLike, plan: Plan) -> Array:
    x = common_placement("mm8", "", [x, *q]).put(x, "")
    return _MM8.run(plan, x, *q, out_dtype=out_dtype)[0]
