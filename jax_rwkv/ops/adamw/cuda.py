"""The kernels, on arrays of one device. Arrays of one kind share a launch."""

import collections
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rwkv._binding import Kernel, custom_call, dispatch
from jax_rwkv._binding.dispatch import Implementation
from jax_rwkv.ops.adamw import reference
from jax_rwkv.ops.adamw.reference import Parameter, Settings, Step

_MAX_ARRAYS, _RUN = 64, 8192  # As in launch.h.


def norm(arrays: Sequence[Array], *, implementation: Implementation | None = None) -> Array:
    """The float32 norm of all their elements together."""
    sums = [
        _run(_squares, _sum_squares, implementation, [arrays[i] for i in group])[0]
        for group in _groups(x.dtype if x.size else None for x in arrays)
    ]
    return jnp.sqrt(jnp.concatenate(sums).sum())


def update(
    step: Step,
    gradients: Sequence[Array],
    parameters: Sequence[Parameter],
    settings: Sequence[Settings],
    *,
    implementation: Implementation | None = None,
) -> list[Parameter]:
    """A gradient is float32, or has the dtype of its parameter's value."""
    scalars, after = jnp.stack([jnp.asarray(x, jnp.float32) for x in step]), list(parameters)
    kinds = (
        (own, *(y.dtype for y in (gradient, *x) if y is not None)) if gradient.size else None
        for gradient, x, own in zip(gradients, parameters, settings, strict=True)
    )
    for group in _groups(kinds):
        operands = [scalars, *(gradients[i] for i in group), *_flat(parameters[i] for i in group)]
        static = {"count": len(group), "settings": settings[group[0]]}
        results = _run(_adamw, _update_each, implementation, operands, **static)
        for i, parameter in zip(group, _unflat(results, len(group)), strict=True):
            after[i] = parameter
    return after


def _groups(kinds: Iterable[Hashable]) -> Iterator[list[int]]:
    """The positions of one kind, for each launch. Those of kind None are left out."""
    positions = collections.defaultdict(list)
    for position, kind in enumerate(kinds):
        if kind is not None:
            positions[kind].append(position)
    for alike in positions.values():
        yield from (alike[at : at + _MAX_ARRAYS] for at in range(0, len(alike), _MAX_ARRAYS))


def _run(
    kernel: Kernel,
    definition: Any,
    implementation: Implementation | None,
    operands: Sequence[Array],
    **static: Any,
) -> Sequence[Array]:
    plan = dispatch.plan("adamw", implementation, None)
    if plan.implementation == "cuda":
        return kernel(*operands, required=plan.required, **static)
    return list(definition(*operands, **static))


def _flat(parameters: Iterable[Parameter]) -> list[Array]:
    """Field by field."""
    return [x for field in zip(*parameters, strict=True) for x in field if x is not None]


def _unflat(arrays: Sequence[Array], count: int) -> list[Parameter]:
    return [Parameter._make([*arrays[i::count], None][:4]) for i in range(count)]


def _whole(x: Array) -> tuple[str, Array]:
    return "X" * x.ndim, x


def _sums_shape(arrays: Sequence[Array]) -> tuple[int]:
    return (sum(-(-x.size // _RUN) for x in arrays),)


def _sum_squares(*arrays: Array) -> list[Array]:
    """Partial sums, of which only the total means anything."""
    sums = jnp.stack([jnp.square(x.astype(jnp.float32)).sum() for x in arrays])
    return [jnp.pad(sums, (0, _sums_shape(arrays)[0] - len(sums)))]


def _sum_squares_at_once(*arrays: Array) -> list[Array]:
    operands, sums = list(map(_whole, arrays)), ("X", _sums_shape(arrays), jnp.float32)
    return custom_call("jax_rwkv_sum_squares", operands, [sums], count=np.int32(len(arrays)))


def _update_each(scalars: Array, *arrays: Array, count: int, settings: Settings) -> list[Array]:
    pairs = zip(arrays[:count], _unflat(arrays[count:], count), strict=True)
    return _flat(reference.update(Step(*scalars), *pair, settings) for pair in pairs)


def _update_at_once(scalars: Array, *arrays: Array, count: int, settings: Settings) -> list[Array]:
    changed = arrays[count:]
    attributes: dict[str, Any] = {name: np.float64(x) for name, x in settings._asdict().items()}
    return custom_call(
        "jax_rwkv_adamw",
        list(map(_whole, (scalars, *arrays))),
        [("X" * x.ndim, x.shape, x.dtype) for x in changed],
        aliases={1 + count + i: i for i in range(len(changed))},
        count=np.int32(count),
        has_rest=np.bool_(len(changed) == 4 * count),
        **attributes,
    )


_squares = Kernel("sum_squares", fallback=_sum_squares, infer=_sum_squares_at_once)
_adamw = Kernel("adamw", fallback=_update_each, infer=_update_at_once)
