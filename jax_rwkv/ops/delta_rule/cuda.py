"""The delta rule on the CUDA kernels: the operands that their handlers take.

For a sequence, H names the G groups of heads, so that operands shard alike, and R a group's heads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv._binding import Kernel, Placement, custom_call, dispatch
from jax_rwkv.ops.delta_rule import reference, xla
from jax_rwkv.ops.delta_rule._heads import for_each_head, merge, repeat, split
from jax_rwkv.ops.recurrence import flag_words, keep, matrix_kernels
from jax_rwkv.ops.recurrence.flag_words import TOKENS_PER_WORD as CHUNK
from jax_rwkv.ops.wkv7 import cuda as wkv7

MAX_VALUE_SIZE = 256
_PREPARED_ELEMENTS = 1280  # See launch.h.


def limit(inputs: Sequence[Array]) -> str | None:
    """The kernels' limit that such inputs break."""
    _, k, v, *_ = inputs
    if v.shape[-1] > MAX_VALUE_SIZE:
        return f"the CUDA kernel takes value sizes up to {MAX_VALUE_SIZE}; got {v.shape[-1]}"
    return dispatch.head_limit(k.shape[-1], k.dtype)


class _Heads:
    """Between a call's heads and the kernels' square ones, of N keys and N values.

    Sizes are padded with zeros. Values do not interact, so a head with more than N of them becomes
    several heads of its group.
    """

    def __init__(self, k: Array, v: Array) -> None:
        self.groups, self._keys = k.shape[-2:]
        self._heads, self._values = v.shape[-2:]
        self.size = matrix_kernels.padded_size(max(self._keys, 64))
        self._parts = -(-self._values // self.size)

    def keys(self, x: Array) -> Array:
        """[..., K] -> [..., N]."""
        return _pad(x, -1, self.size)

    def values(self, x: Array) -> Array:
        """[..., H, V] -> [..., H', N]."""
        x = split(_pad(x, -1, self._parts * self.size), -1, self._parts)
        return merge(x, -3)

    def gates(self, x: Array) -> Array:
        """[..., H, D] -> [..., H', D]."""
        return repeat(x, self._parts, -2)

    def state(self, x: Array) -> Array:
        """[..., H, K, V] -> [..., H', N, N]."""
        return self.values(_pad(x, -2, self.size).swapaxes(-2, -3)).swapaxes(-2, -3)

    def own_values(self, x: Array) -> Array:
        return merge(split(x, -2, self._heads), -2)[..., : self._values]

    def own_state(self, x: Array) -> Array:
        return self.own_values(x.swapaxes(-2, -3)).swapaxes(-2, -3)[..., : self._keys, :]


def _pad(x: Array, axis: int, size: int) -> Array:
    extra = size - x.shape[axis]
    widths = [(0, extra if i == axis % x.ndim else 0) for i in range(x.ndim)]
    return x if extra == 0 else jnp.pad(x, widths)


def _as_wkv7(
    heads: _Heads, mask: Array | None, scale: float, normalize: bool, inputs: Sequence[Array]
) -> list[Array]:
    """float32 goes token by token, where a kernel of its own would gain little."""
    q, k, v, w, beta = (keep(mask, x) for x in inputs)
    if normalize:
        q, k = reference.unit(q), reference.unit(k)
    q, k = (for_each_head(x, v) for x in (q, k))
    keyed = scale * q, w + jnp.zeros_like(k), beta * k, -k * jnp.exp(w)
    r, w, b, a = (heads.gates(heads.keys(x)) for x in keyed)
    return [r, w, b, heads.values(v), a, b]


def _as_operands(heads: _Heads, inputs: Sequence[Array]) -> list[Array]:
    q, k, v, w, beta = inputs
    w = w if w.shape[-1] == 1 else heads.keys(w)
    by_head = heads.values(v), *(heads.gates(x.astype(jnp.float32)) for x in (w, beta))
    return [heads.keys(q), heads.keys(k), *(split(x, -2, heads.groups) for x in by_head)]


_INPUT_AXES = ("THN", "THN", "THRN", "THRN", "THRN")


class _Call:
    """A sequence call as a kernel takes it. `convert` makes its inputs of the op's."""

    def __init__(self, operands: Sequence[Any], scale: float, normalize: bool) -> None:
        *self.inputs, state, mask, reset = operands
        self.heads = heads = _Heads(*self.inputs[1:3])
        self.rest = [None if state is None else heads.state(state), mask, reset]
        self.is_float32 = self.inputs[0].dtype == jnp.float32
        self.convert: Callable[[Sequence[Array]], list[Array]] = (
            partial(_as_wkv7, heads, mask, scale, normalize)
            if self.is_float32
            else partial(_as_operands, heads)
        )
        self._attributes = _attributes(scale, normalize)

    def forward(self, inputs: Sequence[Array], save: bool) -> list[Array]:
        if self.is_float32:
            return wkv7.forward(*inputs, *self.rest, save=save)
        time, groups, members, size = inputs[2].shape[-4:]
        span, dtype = matrix_kernels.span_and_dtype(inputs[0])
        record = size * size + span // CHUNK * (2 * CHUNK * size + _PREPARED_ELEMENTS)
        y, final, records, _ = custom_call(
            "jax_rwkv_delta_rule_forward",
            self._operands(inputs),
            [
                ("THRN", (time, groups, members, size), inputs[2].dtype),
                ("HRNN", (groups, members, size, size), jnp.float32),
                ("HRCX", (groups, members, -(-time // span), record if save else 0), dtype),
                _seams(inputs[2]),
            ],
            **self._attributes,
        )
        return [merge(y, -3), merge(final, -4), *[records] * save]

    def backward(
        self, inputs: Sequence[Array], records: Array, dy: Array | None, dfinal: Array | None
    ) -> list[Array]:
        if self.is_float32:
            return wkv7.backward([*inputs, *self.rest], records, (dy, dfinal))
        *given, (_, state), _ = operands = self._operands(inputs)
        v, groups = inputs[2], self.heads.groups
        dq, dk, *others, dstate, _ = custom_call(
            "jax_rwkv_delta_rule_backward",
            [
                *operands,
                ("HRCX", records),
                ("THRN", jnp.zeros_like(v) if dy is None else split(dy, -2, groups)),
                ("HRNN", self._optional_state(dfinal, v)),
            ],
            [
                *((axes, x.shape[-len(axes) :], x.dtype) for axes, x in [given[2]] * 2 + given[2:]),
                ("HRNN", state.shape[-4:], jnp.float32),
                _seams(v),
            ],
            **self._attributes,
        )
        by_group = [x.sum(-2) for x in (dq, dk)]
        return [*by_group, *others, *[merge(dstate, -4)] * (self.rest[0] is not None)]

    def _operands(self, inputs: Sequence[Array]) -> list[tuple[str, Array]]:
        (state, mask, reset), v = self.rest, inputs[2]
        groups, members = v.shape[-3:-1]
        flags = flag_words.pack(mask, reset, v.shape[:-4], groups)
        return [
            *zip(_INPUT_AXES, inputs, strict=True),
            ("HRNN", self._optional_state(state, v)),
            ("HRC", jnp.repeat(flags[..., None, :], members, -2)),
        ]

    def _optional_state(self, state: Array | None, v: Array) -> Array:
        if state is None:
            return Placement(jax.typeof(v), "THRN").zeros("HRNN", (*v.shape[-3:], 0), jnp.float32)
        return split(state, -3, self.heads.groups)


def _seams(v: Array) -> matrix_kernels.Result:
    """The scratch memory of matrix_state/seams.cuh."""
    time, groups, members, size = v.shape[-4:]
    return "HRCX", (groups, members, time // (4 * size), 2 * size + size // 16), jnp.float32


def _attributes(scale: float, normalize: bool) -> dict[str, Any]:
    return {"scale": np.float32(scale), "normalize": np.bool_(normalize)}


def _forward(*operands: Any, save: bool = True, **options: Any) -> list[Array]:
    call = _Call(operands, **options)
    y, final, *records = call.forward(call.convert(call.inputs), save)
    return [call.heads.own_values(y), call.heads.own_state(final), *records]


def _backward(
    operands: Sequence[Any], records: Array, cotangents: Sequence[Array | None], **options: Any
) -> list[Array]:
    call = _Call(operands, **options)
    heads, (dy, dfinal) = call.heads, cotangents
    inputs, pull_back = jax.vjp(call.convert, call.inputs)
    gradients = call.backward(
        inputs,
        records,
        None if dy is None else heads.values(dy),
        None if dfinal is None else heads.state(dfinal),
    )
    (of_inputs,) = pull_back(gradients[: len(inputs)])
    return [*of_inputs, *map(heads.own_state, gradients[len(inputs) :])]


def _step(kernel: Callable[..., list[Array]], *operands: Any, **options: Any) -> list[Array]:
    """Beside the state, a token's keys are so small that each head may have a copy."""
    q, k, v, *others = operands
    q, k = (for_each_head(x, v) for x in (q, k))
    return kernel(q, k, v, *others, like=2, **_attributes(**options))


# Each takes the arguments of its fallback.
sequence = Kernel(
    "delta_rule",
    fallback=xla.sequence,
    infer=partial(_forward, save=False),
    forward=_forward,
    backward=_backward,
)
step, step_pooled = matrix_kernels.step_kernels(
    "delta_rule_step", "jax_rwkv_delta_rule_step", reference.step, inputs=5, through=_step
)
