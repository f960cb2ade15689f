"""The public mHC functions: documentation, validation and the choice of implementation."""

from functools import cache, partial
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv._binding import Backend, Backends, common_placement
from jax_rwkv._binding.dispatch import Implementation, Plan
from jax_rwkv.ops import checks
from jax_rwkv.ops.mhc import cuda, reference


def sinkhorn_knopp(
    logits: ArrayLike,
    num_iters: int = 20,
    eps: float = 1e-8,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Makes [..., n, n] logits into nearly doubly stochastic float32 matrices.

    From `exp(logits)`, `num_iters` times: divide rows by (sum + eps), then columns. The first row
    step is a softmax, so that no row underflows. The gradient is that of these very steps.

    Example:
        >>> logits = jnp.log(jnp.array([[9.0, 1.0], [1.0, 1.0]]))
        >>> print(jax_rwkv.mhc.sinkhorn_knopp(logits))
        [[0.75 0.25]
         [0.25 0.75]]
    """
    op = "mhc.sinkhorn_knopp"
    logits = checks.tokens(op, "logits", logits, "n, n")
    if logits.shape[-1] != logits.shape[-2]:
        raise ValueError(f"{op}: logits must be [..., n, n]; got shape {logits.shape}.")
    plan = _plan(op, implementation, logits, logits.shape[-1])
    balanced: Array = _sinkhorn(op, plan, logits, **_iterations(op, num_iters, eps))
    return balanced


def rmsnorm(
    x: ArrayLike, eps: float = 1e-5, *, implementation: Implementation | None = None
) -> Array:
    """`x / sqrt(mean(x^2, -1) + eps)`, for `x` [..., C].

    Example:
        >>> print(jax_rwkv.mhc.rmsnorm(jnp.array([1.0, 7.0])))
        [0.2 1.4]
    """
    op = "mhc.rmsnorm"
    x = checks.tokens(op, "x", x, "C")
    eps = checks.number(op, "eps", eps, may_be_zero=True)
    y: Array = _rmsnorm(op, _plan(op, implementation, x, 1), x, eps)
    return y


def stream_aggregate(
    x: ArrayLike, h_pre: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """`sum_i h_pre[i] x[i]`, [..., C], for `x` [..., n, C] and `h_pre` [..., n].

    XLA's fusion of this is as fast as the kernel, so `implementation=None` means "xla".

    Example:
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> print(jax_rwkv.mhc.stream_aggregate(x, jnp.array([1.0, 10.0])))
        [31. 42.]
    """
    op = "mhc.stream_aggregate"
    implementation = "xla" if implementation is None else implementation
    x = checks.tokens(op, "x", x, "n, C")
    h_pre = _per_stream(op, "h_pre", h_pre, x)
    y: Array = _aggregate(op, _plan(op, implementation, x, x.shape[-2]), x, h_pre)
    return y


def stream_distribute(
    y: ArrayLike, h_post: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """`h_post[i] y`, [..., n, C], for `y` [..., C] and `h_post` [..., n].

    Example:
        >>> print(jax_rwkv.mhc.stream_distribute(jnp.array([1.0, 2.0]), jnp.array([1.0, 3.0])))
        [[1. 2.]
         [3. 6.]]
    """
    op = "mhc.stream_distribute"
    y = checks.tokens(op, "y", y, "C")
    n = checks.tokens(op, "h_post", h_post, "n").shape[-1]
    h_post = checks.coefficient(op, "h_post", h_post, "..., n", (*y.shape[:-1], n), "y", y.dtype)
    x: Array = _distribute(op, _plan(op, implementation, y, n), y, h_post)
    return x


def stream_mix(
    x: ArrayLike, h_res: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """`sum_j h_res[i, j] x[j]`, for `x` [..., n, C] and `h_res` [..., n, n] or one [n, n].

    Example:
        >>> x, swap = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([[0.0, 1.0], [1.0, 0.0]])
        >>> print(jax_rwkv.mhc.stream_mix(x, swap))
        [[3. 4.]
         [1. 2.]]
    """
    op = "mhc.stream_mix"
    x = checks.tokens(op, "x", x, "n, C")
    mixed: Array = _mix(op, _plan(op, implementation, x, x.shape[-2]), x, _matrix(op, h_res, x))
    return mixed


def pre_op(
    x: ArrayLike,
    h_pre_raw: ArrayLike,
    h_post_raw: ArrayLike,
    h_res_raw: ArrayLike,
    num_iters: int = 20,
    eps: float = 1e-8,
    *,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """All that comes before a layer, with one pass over `x`.

    Args:
        x: [..., n, C].
        h_pre_raw, h_post_raw: [..., n].
        h_res_raw: [..., n, n] or [..., n * n].
        num_iters, eps: as for `sinkhorn_knopp`.

    Returns:
        The layer's input `stream_aggregate(x, sigmoid(h_pre_raw))`, and for `post_op` the float32
        `h_post = 2 * sigmoid(h_post_raw)` and `h_res = sinkhorn_knopp(h_res_raw)`.

    Example:
        >>> x, zero = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.zeros(2)
        >>> y, h_post, h_res = jax_rwkv.mhc.pre_op(x, zero, zero, jnp.zeros((2, 2)))
        >>> print(y, h_post, h_res[0])
        [2. 3.] [1. 1.] [0.5 0.5]
    """
    op = "mhc.pre_op"
    x = checks.tokens(op, "x", x, "n, C")
    *lead, n, _ = x.shape
    h_pre_raw = _per_stream(op, "h_pre_raw", h_pre_raw, x)
    h_post_raw = _per_stream(op, "h_post_raw", h_post_raw, x)
    flat = checks.as_array(op, "h_res_raw", h_res_raw).ndim < x.ndim
    axes, shape = ("..., n * n", (*lead, n * n)) if flat else ("..., n, n", (*lead, n, n))
    h_res_raw = checks.coefficient(op, "h_res_raw", h_res_raw, axes, shape, "x", x.dtype)
    plan, static = _plan(op, implementation, x, n), _iterations(op, num_iters, eps)
    result: tuple[Array, Array, Array] = _pre(
        op, plan, x, h_pre_raw, h_post_raw, h_res_raw, **static
    )
    return result


def post_op(
    y: ArrayLike,
    x: ArrayLike,
    h_post: ArrayLike,
    h_res: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`stream_mix(x, h_res) + stream_distribute(y, h_post)`, in one pass and rounded once.

    Args:
        y: [..., C], the layer's output, in the dtype of `x`.
        x: [..., n, C].
        h_post: [..., n].
        h_res: [..., n, n] or one [n, n].

    Example:
        >>> x, y = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([10.0, 20.0])
        >>> print(jax_rwkv.mhc.post_op(y, x, h_post=jnp.array([1.0, 2.0]), h_res=jnp.eye(2)))
        [[11. 22.]
         [23. 44.]]
    """
    op = "mhc.post_op"
    x, y = checks.tokens(op, "x", x, "n, C"), checks.as_array(op, "y", y)
    checks.check_shape(op, "y", y, "..., C", (*x.shape[:-2], x.shape[-1]), "x")
    if y.dtype != x.dtype:
        raise TypeError(
            f"{op}: y must be {x.dtype} to match x; got {y.dtype}. Cast x, y to one dtype."
        )
    h_post, h_res = _per_stream(op, "h_post", h_post, x), _matrix(op, h_res, x)
    mixed: Array = _mix(op, _plan(op, implementation, x, x.shape[-2]), x, h_res, y, h_post)
    return mixed


def _per_stream(op: str, name: str, h: ArrayLike, x: Array) -> Array:
    return checks.coefficient(op, name, h, "..., n", x.shape[:-1], "x", x.dtype)


def _matrix(op: str, h_res: ArrayLike, x: Array) -> Array:
    *lead, n, _ = x.shape
    if checks.as_array(op, "h_res", h_res).ndim == 2:
        return checks.coefficient(op, "h_res", h_res, "n, n", (n, n), "x", x.dtype)
    return checks.coefficient(op, "h_res", h_res, "..., n, n", (*lead, n, n), "x", x.dtype)


def _iterations(op: str, num_iters: int, eps: float) -> dict[str, float]:
    return {
        "num_iters": checks.count(op, "num_iters", num_iters),
        "eps": checks.number(op, "eps", eps, may_be_zero=True),
    }


@cache
def _backends(op: str, part: str) -> Backends:
    """Of one of the three functions that all others are made of. Errors name `op`."""
    parts: dict[str, tuple[Any, Any]] = {
        "mix": (cuda.mix, reference.mix),
        "sinkhorn": (cuda.sinkhorn, reference.sinkhorn),
        "rmsnorm": (cuda.rmsnorm, reference.rmsnorm),
    }
    kernel, definition = parts[part]
    return Backends(
        op,
        Backend("cuda", kernel(op), "cuda", cuda.limit),
        Backend("xla", definition),
        Backend("reference", definition),
    )


def _plan(op: str, implementation: Implementation | None, x: Array, streams: int) -> Plan:
    """The parts have the same limits, so one plan serves all of them."""
    if streams == 0:
        raise ValueError(f"{op}: there must be at least one stream; got n = 0.")
    return _backends(op, "mix").plan(implementation, x.dtype, streams)


def _widen(h: Array, beside: Array) -> Array:
    return h.astype(checks.state_dtype(beside.dtype))


@partial(jax.jit, static_argnames=("op", "plan"))
def _mix(
    op: str, plan: Plan, x: Array, h: Array, y: Array | None = None, g: Array | None = None
) -> Array:
    placement = common_placement(op, "NC", [x, h, y, g])
    x, h = placement.put(x, "NC"), placement.spread(_widen(h, x), "MN")
    y = placement.put_optional(y, "C")
    g = None if g is None else placement.put(_widen(g, x), "M")
    return _backends(op, "mix").run(plan, x, h, y, g)[0]


@partial(jax.jit, static_argnames=("op", "plan"))
def _aggregate(op: str, plan: Plan, x: Array, h_pre: Array) -> Array:
    y: Array = _mix(op, plan, x, h_pre[..., None, :])
    return y.squeeze(-2)


@partial(jax.jit, static_argnames=("op", "plan"))
def _distribute(op: str, plan: Plan, y: Array, h_post: Array) -> Array:
    x: Array = _mix(op, plan, y[..., None, :], h_post[..., None])
    return x


@partial(jax.jit, static_argnames=("op", "plan", "num_iters", "eps"))
def _sinkhorn(op: str, plan: Plan, logits: Array, **static: Any) -> Array:
    logits = common_placement(op, "MN", [logits]).put(_widen(logits, logits), "MN")
    return _backends(op, "sinkhorn").run(plan, logits, **static)[0]


@partial(jax.jit, static_argnames=("op", "plan", "eps"))
def _rmsnorm(op: str, plan: Plan, x: Array, eps: float) -> Array:
    x = common_placement(op, "C", [x]).put(x, "C")
    return _backends(op, "rmsnorm").run(plan, x, eps=eps)[0]


@partial(jax.jit, static_argnames=("op", "plan", "num_iters", "eps"))
def _pre(op: str, plan: Plan, x: Array, *raw: Array, **static: Any) -> tuple[Array, Array, Array]:
    pre, post, res = (_widen(h, x) for h in raw)
    return (
        _aggregate(op, plan, x, jax.nn.sigmoid(pre)),
        2 * jax.nn.sigmoid(post),
        _sinkhorn(op, plan, res.reshape(*x.shape[:-1], x.shape[-2]), **static),
    )
