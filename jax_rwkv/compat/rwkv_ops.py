"""The interface of rwkv-ops 0.6.1, on JAX: import from here instead of from `rwkv_ops`.

As there, `w` is the raw decay, whose factor is `exp(-exp(w))`; RWKV-7's state is indexed
[value, key] and RWKV-6's [key, value]; and an output has the dtype of the leading input. Inputs of
mixed dtypes are widened to a common one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rwkv import Implementation, mhc, wkv6, wkv6_step, wkv7, wkv7_step
from jax_rwkv.ops import checks

__all__ = [
    "RWKV6_OP",
    "RWKV7_USE_TRITON_KERNEL",
    "generalized_delta_rule",
    "generalized_delta_rule_inference",
    "get_generalized_delta_rule",
    "get_rnn_generalized_delta_rule",
    "mhc_post_op",
    "mhc_pre_op",
    "mhc_rmsnorm",
    "mhc_sinkhorn_knopp",
    "mhc_stream_aggregate",
    "mhc_stream_distribute",
    "mhc_stream_mix",
    "rnn_generalized_delta_rule",
    "rwkv7_op",
    "rwkv7_op_inference",
    "rwkv7_op_rnn",
]

RWKV7_USE_TRITON_KERNEL = False
_KERNEL_TYPES: dict[str, Implementation | None] = {"cuda": None, "triton": None, "native": "xla"}


def generalized_delta_rule(
    r: ArrayLike,
    w: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    initial_state: ArrayLike | None = None,
    output_final_state: bool = True,
    head_first: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """WKV-7 on [B, T, H, N] inputs, or with `head_first` on [B, H, T, N].

    Returns `y`, which is [B, T, H, N] either way, and with `output_final_state` the float32 state.
    """
    op = "generalized_delta_rule"
    (r, k, v, a, b), dtype = _common(op, r=r, k=k, v=v, a=a, b=b)
    inputs = [r, _log_decay(op, w), k, v, a, b]
    axes = "B, H, T, N" if head_first else "B, T, H, N"
    _check_inputs(op, axes, dict(zip("rwkvab", inputs, strict=True)))
    if head_first:
        inputs = [x.swapaxes(1, 2) for x in inputs]
    state = None
    if initial_state is not None:
        state = _wide(op, "initial_state", initial_state, "H, N, N", r).mT
    y, state = _recur(wkv7, wkv7_step, inputs, [state], implementation)
    return (y.astype(dtype), state.mT) if output_final_state else y.astype(dtype)


# One function serves: it saves nothing unless differentiated, and takes one token as a step.
rwkv7_op = generalized_delta_rule
rwkv7_op_inference = generalized_delta_rule_inference = generalized_delta_rule
rwkv7_op_rnn = rnn_generalized_delta_rule = generalized_delta_rule


def get_generalized_delta_rule(
    HEAD_SIZE: int = 64, KERNEL_TYPE: str = "native"
) -> tuple[Callable[..., Any], Callable[..., Any], bool]:
    """The op for training, the op for inference, and False, for "uses Triton"."""
    op = get_rnn_generalized_delta_rule(HEAD_SIZE, KERNEL_TYPE)
    return op, op, RWKV7_USE_TRITON_KERNEL


def get_rnn_generalized_delta_rule(
    HEAD_SIZE: int = 64, KERNEL_TYPE: str = "native"
) -> Callable[..., Any]:
    """The op, for any head size. "native" is pure JAX; the other types take the kernel on a GPU."""
    op = "get_generalized_delta_rule"
    checks.count(op, "HEAD_SIZE", HEAD_SIZE)
    if (kind := str(KERNEL_TYPE).lower()) not in _KERNEL_TYPES:
        raise ValueError(
            f"{op}: KERNEL_TYPE must be one of {', '.join(_KERNEL_TYPES)}; got {KERNEL_TYPE!r}."
        )
    return functools.partial(generalized_delta_rule, implementation=_KERNEL_TYPES[kind])


class RWKV6_OP:
    """WKV-6. A sequence may have any length: `max_sequence_length` and `ops_loop` do nothing."""

    def __init__(self, head_size: int, max_sequence_length: int, ops_loop: bool = False) -> None:
        self.head_size = checks.count("RWKV6_OP", "head_size", head_size)

    def __call__(
        self,
        r: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        w: ArrayLike,
        u: ArrayLike,
        with_state: bool = False,
        init_state: ArrayLike | None = None,
        state_map: ArrayLike | Sequence[int] | None = None,
    ) -> tuple[Array, Array | None]:
        """Returns `y`, [B, T, C], and the float32 state, or None without `with_state`.

        Args:
            r, k, v, w: [B, T, C], where C is H times the head size.
            u: [H, N] or [C].
            init_state: [H, N, N] or [kinds, H, N, N].
            state_map: [B], the kind that each row starts from. Needed unless kinds is 1 or B.
        """
        op, size = "RWKV6_OP", self.head_size
        (r, k, v), dtype = _common(op, r=r, k=k, v=v)
        inputs = [r, _log_decay(op, w), k, v]
        _check_inputs(op, "B, T, C", dict(zip("rwkv", inputs, strict=True)))
        batch, time, channels = r.shape
        if channels % size:
            raise ValueError(f"{op}: C must be a multiple of head_size {size}; got {channels}.")
        heads = channels // size
        u = _wide(op, "u", u, "C", r)
        if u.size != channels:
            raise ValueError(f"{op}: u must be {(heads, size)} or {(channels,)}; got {u.shape}.")
        state = None
        if init_state is not None:
            state = _wide(op, "init_state", init_state, "H, N, N", r)
            state = _state_per_row(state[None] if state.ndim == 3 else state, state_map, batch)
        elif state_map is not None:
            raise ValueError(f"{op}: state_map needs init_state.")
        inputs = [x.reshape(batch, time, heads, size) for x in inputs]
        y, state = _recur(wkv6, wkv6_step, inputs, [u.reshape(heads, size), state], None)
        return y.reshape(r.shape).astype(dtype), state if with_state else None


def mhc_sinkhorn_knopp(inp: ArrayLike, num_iters: int = 20, eps: float = 1e-8) -> Array:
    """`mhc.sinkhorn_knopp`, in the dtype of `inp`."""
    inp = checks.as_array("mhc_sinkhorn_knopp", "inp", inp)
    return mhc.sinkhorn_knopp(inp, num_iters, eps).astype(inp.dtype)


def mhc_rmsnorm(inp: ArrayLike, eps: float = 1e-5) -> Array:
    """`mhc.rmsnorm`."""
    return mhc.rmsnorm(inp, eps)


def mhc_stream_aggregate(inp: ArrayLike, H_pre: ArrayLike) -> Array:
    """`mhc.stream_aggregate`; `H_pre` may also be one [n] for all tokens."""
    op = "mhc_stream_aggregate"
    x = checks.tokens(op, "inp", inp, "n, C")
    return mhc.stream_aggregate(x, _per_token(_wide(op, "H_pre", H_pre, "n", x), x.shape[:-2]))


def mhc_stream_distribute(inp: ArrayLike, H_post: ArrayLike) -> Array:
    """`mhc.stream_distribute`; `H_post` may also be one [n] for all tokens."""
    op = "mhc_stream_distribute"
    y = checks.tokens(op, "inp", inp, "C")
    return mhc.stream_distribute(y, _per_token(_wide(op, "H_post", H_post, "n", y), y.shape[:-1]))


def mhc_stream_mix(inp: ArrayLike, M: ArrayLike) -> Array:
    """`mhc.stream_mix`."""
    op = "mhc_stream_mix"
    x = checks.tokens(op, "inp", inp, "n, C")
    return mhc.stream_mix(x, _wide(op, "M", M, "n, n", x))


def mhc_pre_op(
    x_expanded: ArrayLike,
    h_pre_raw: ArrayLike,
    h_post_raw: ArrayLike,
    h_res_raw: ArrayLike,
    num_iters: int = 20,
    eps: float = 1e-8,
) -> tuple[Array, Array, Array]:
    """`mhc.pre_op`."""
    op = "mhc_pre_op"
    x = checks.tokens(op, "x_expanded", x_expanded, "n, C")
    raw = {"h_pre_raw": h_pre_raw, "h_post_raw": h_post_raw, "h_res_raw": h_res_raw}
    pre, post, res = (_wide(op, name, h, "n", x) for name, h in raw.items())
    return mhc.pre_op(x, pre, post, res, num_iters, eps)


def mhc_post_op(
    layer_out: ArrayLike, x_expanded: ArrayLike, H_post: ArrayLike, H_res: ArrayLike
) -> Array:
    """`mhc.post_op`, in the dtype of `x_expanded`."""
    op = "mhc_post_op"
    (x, y), dtype = _common(op, x_expanded=x_expanded, layer_out=layer_out)
    h_post = _per_token(_wide(op, "H_post", H_post, "n", x), y.shape[:-1])
    return mhc.post_op(y, x, h_post, _wide(op, "H_res", H_res, "n, n", x)).astype(dtype)


def _common(op: str, **named: ArrayLike) -> tuple[list[Array], np.dtype[Any]]:
    """The arrays in the narrowest dtype that holds them all, and the first one's own dtype."""
    arrays = [checks.tokens(op, name, x, "C") for name, x in named.items()]
    dtypes = {x.dtype for x in arrays}
    common = (
        arrays[0].dtype if len(dtypes) == 1 else np.result_type(*map(checks.state_dtype, dtypes))
    )
    return [x.astype(common) for x in arrays], arrays[0].dtype


def _wide(op: str, name: str, x: ArrayLike, axes: str, beside: Array) -> Array:
    """A state or a coefficient, widened to the dtype of the arithmetic on `beside`."""
    x, dtype = checks.tokens(op, name, x, axes), checks.state_dtype(beside.dtype)
    return x.astype(dtype) if x.dtype.itemsize < dtype.itemsize else x


def _log_decay(op: str, w: ArrayLike) -> Array:
    w = checks.tokens(op, "w", w, "C")
    return -jnp.exp(w.astype(checks.state_dtype(w.dtype)))


def _check_inputs(op: str, axes: str, named: dict[str, Array]) -> None:
    """Names a wrong shape as the caller wrote it, before it is transposed or reshaped."""
    (r,) = checks.activations(op, axes, {"r": named["r"]})
    for name, x in named.items():
        checks.check_shape(op, name, x, axes, r.shape, "r")


def _recur(
    sequence: Callable[..., tuple[Array, Array]],
    step: Callable[..., tuple[Array, Array]],
    inputs: list[Array],
    rest: list[Array | None],
    implementation: Implementation | None,
) -> tuple[Array, Array]:
    time = inputs[0].shape[1]
    if jax.export.is_symbolic_dim(time) and implementation != "cuda":
        # Keras infers a layer's output shape with T left open, which the kernels do not take.
        implementation = "reference"
    if time != 1:
        return sequence(*inputs, *rest, implementation=implementation)
    y, state = step(*(x[:, 0] for x in inputs), *rest, implementation=implementation)
    return y[:, None], state


def _state_per_row(states: Array, state_map: Any, batch: int) -> Array:
    op, kinds = "RWKV6_OP", states.shape[0]
    if state_map is None:
        if kinds not in (1, batch):
            raise ValueError(
                f"{op}: init_state holds {kinds} states for {batch} rows. "
                "Pass state_map to say which each row starts from."
            )
        return states
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state_map))
    rows = jnp.asarray(state_map) if is_traced else np.asarray(state_map)
    if not np.issubdtype(rows.dtype, np.integer):
        raise TypeError(f"{op}: state_map must hold integers; got {rows.dtype}.")
    if rows.shape != (batch,):
        raise ValueError(f"{op}: state_map must be [B] = {(batch,)} to match r; got {rows.shape}.")
    if not is_traced and ((rows < 0) | (rows >= kinds)).any():
        raise ValueError(f"{op}: state_map must be in 0..{kinds - 1}; got {rows}.")
    # Traced values cannot be checked, so a bad one makes its row NaN.
    return states.at[rows].get(mode="fill", wrap_negative_indices=False)


def _per_token(h: Array, tokens: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(h, (*tokens, *h.shape)) if h.ndim == 1 else h
