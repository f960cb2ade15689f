"""Pure JAX that is traced only when it is lowered, and only for that platform.

`lax.platform_dependent` traces and differentiates every platform's branch, and `jax.custom_vjp`
rules out forward mode. Here a derivative is one more deferred function, so neither happens.
"""

import abc
import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array

from jax_rwkv._binding import _internals
from jax_rwkv._binding._calls import of_some, run_eagerly
from jax_rwkv._binding._internals import Lowering, MappedAxis

Arrays = Sequence[Array]


class Deferred(abc.ABC):
    """A hashable function of arrays. It must accept extra batch axes in front of all of them.

    `define` says what it is. `infer`, `forward` and `backward` may be quicker ways to the same
    values and first gradients, and are never differentiated.
    """

    def __call__(self, *operands: Array) -> list[Array]:
        return list(_deferred_p.bind(*operands, function=self, saving=False))

    @abc.abstractmethod
    def output_types(self, operands: Sequence[Any]) -> list[Any]: ...

    def residual_types(self, operands: Sequence[Any]) -> list[Any]:
        return []

    @abc.abstractmethod
    def define(self, on_cpu: bool, *operands: Array) -> Arrays: ...

    def infer(self, on_cpu: bool, *operands: Array) -> Arrays:
        return self.define(on_cpu, *operands)

    def forward(self, on_cpu: bool, *operands: Array) -> Arrays:
        """The outputs, then the residuals."""
        return self.infer(on_cpu, *operands)

    def backward(
        self,
        on_cpu: bool,
        moving: Sequence[int],
        operands: Arrays,
        residuals: Arrays,
        cotangents: Arrays,
    ) -> Arrays:
        """The gradients of the operands at the positions `moving`."""
        function = of_some(partial(self.define, on_cpu), operands, moving)
        gradients: Arrays = jax.vjp(function, *(operands[i] for i in moving))[1](list(cotangents))
        return gradients


@dataclasses.dataclass(frozen=True)
class _Derivative(Deferred):
    """Takes the operands of `of`, its residuals, and tangents or, if `transposed`, cotangents."""

    of: Deferred
    operand_count: int
    residual_count: int
    moving: tuple[int, ...]
    transposed: bool = False

    def parts(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, second = self.operand_count, self.operand_count + self.residual_count
        return arrays[:first], arrays[first:second], arrays[second:]

    def output_types(self, operands: Sequence[Any]) -> list[Any]:
        if self.transposed:
            return [operands[i] for i in self.moving]
        return self.of.output_types(operands[: self.operand_count])

    def define(self, on_cpu: bool, *arrays: Array) -> Arrays:
        if self.transposed:
            return Deferred.backward(self.of, on_cpu, self.moving, *self.parts(arrays))
        operands, _, tangents = self.parts(arrays)
        function = of_some(partial(self.of.define, on_cpu), operands, self.moving)
        pushed: Arrays = jax.jvp(function, [operands[i] for i in self.moving], list(tangents))[1]
        return pushed

    def infer(self, on_cpu: bool, *arrays: Array) -> Arrays:
        if self.transposed:
            return self.of.backward(on_cpu, self.moving, *self.parts(arrays))
        return self.define(on_cpu, *arrays)


def _result_types(*operands: Any, function: Deferred, saving: bool) -> list[Any]:
    return function.output_types(operands) + (function.residual_types(operands) if saving else [])


def _jvp(primals: Any, tangents: Any, *, function: Deferred, saving: bool) -> tuple[Any, Any]:
    results = _deferred_p.bind(*primals, function=function, saving=True)
    count = len(function.output_types([jax.typeof(x) for x in primals]))
    outputs, residuals = results[:count], results[count:]
    moving = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
    derivative = _Derivative(function, len(primals), len(residuals), moving)
    pushed = derivative(*primals, *residuals, *(tangents[i] for i in moving))
    # A higher derivative goes through `define`, which reads no residual.
    return (results, [*pushed, *[None] * len(residuals)]) if saving else (outputs, pushed)


def _transpose(cotangents: Any, *arrays: Any, function: _Derivative, saving: bool) -> list[Any]:
    operands, residuals, _ = function.parts(arrays)
    transposed = dataclasses.replace(function, transposed=not function.transposed)
    fixed = [*operands, *residuals]
    return [*[None] * len(fixed), *transposed(*fixed, *cotangents)]


def _vmap(axis: MappedAxis, arrays: Any, dims: Any, **parameters: Any) -> tuple[Any, Any]:
    is_mapped = any(dim is not None for dim in dims)
    results = _deferred_p.bind(
        *(map(axis.to_front, arrays, dims) if is_mapped else arrays), **parameters
    )
    return results, [0 if is_mapped else None] * len(results)


def _lower(on_cpu: bool, lowering: Lowering, *, function: Deferred, saving: bool) -> Any:
    return lowering.inline(partial(function.forward if saving else function.infer, on_cpu))


_deferred_p: _internals.Primitive = _internals.new_primitive(
    "deferred", _result_types, lambda *arrays, **how: run_eagerly(_deferred_p, *arrays, **how)
)
_internals.set_jvp(_deferred_p, _jvp)
_internals.set_transpose(_deferred_p, _transpose)
_internals.set_vmap(_deferred_p, _vmap)
_internals.set_lowering(_deferred_p, partial(_lower, False))
_internals.set_lowering(_deferred_p, partial(_lower, True), "cpu")
