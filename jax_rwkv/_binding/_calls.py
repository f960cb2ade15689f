"""Ways to call a function or a primitive, which `Kernel` and `Deferred` share."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array

from jax_rwkv._binding._internals import Primitive


def of_some(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array | None],
    positions: Sequence[int],
) -> Callable[..., list[Array]]:
    """`function` of the arguments at `positions`, with the others held fixed."""

    def restricted(*some: Array) -> list[Array]:
        replaced = dict(zip(positions, some, strict=True))
        return list(function(*(replaced.get(i, x) for i, x in enumerate(arguments))))

    return restricted


def run_eagerly(primitive: Primitive, *arrays: Array, **parameters: Hashable) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive)(tuple(parameters.items()), *arrays)


@functools.cache
def _jitted(primitive: Primitive) -> Any:
    return jax.jit(lambda named, *arrays: primitive.bind(*arrays, **dict(named)), static_argnums=0)
