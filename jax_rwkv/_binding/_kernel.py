"""Makes a kernel behave like a JAX function. Every op goes through `Kernel`.

An op is up to three primitives: inference, a forward pass that also returns a residual, and a
backward pass, joined by `jax.custom_vjp`. Each is lowered to the kernel where that can run and to
the pure-JAX fallback elsewhere, so the choice follows the platform that JAX compiles for. What a
kernel needs of its operands (padding, packing) happens within its lowering, and costs the fallback
nothing.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_rwkv._binding import _internals, dispatch
from jax_rwkv._binding._calls import of_some, run_eagerly
from jax_rwkv._binding._internals import Lowering, MappedAxis, Primitive
from jax_rwkv._binding._placement import detach_if_empty

Operands = Sequence[Array | None]


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static side of a call, and the primitives' one parameter."""

    required: bool
    static: tuple[tuple[str, Hashable], ...]
    present: tuple[bool, ...] = ()  # Which operands are not None.

    def bind(self, primitive: Primitive, operands: Operands) -> list[Array]:
        call = dataclasses.replace(self, present=tuple(x is not None for x in operands))
        return list(primitive.bind(*(x for x in operands if x is not None), call=call))

    def apply(self, function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
        remaining = iter(arrays)
        operands = [next(remaining) if present else None for present in self.present]
        return list(function(*operands, **dict(self.static)))


class Kernel:
    """An op's kernel, with its fallback.

    All the functions take the op's operands, any of which may be None, then its static parameters
    as keywords. They must accept extra batch axes in front of every operand, which is how `vmap`
    reaches them.

    Args:
        op: the public name, for errors and warnings.
        fallback: pure JAX; returns the outputs. Higher derivatives are taken through it.
        infer: returns the same outputs, through `custom_call`.
        forward: as `infer`, with `residuals` arrays after the outputs. By default one, and empty.
        backward: takes `(operands, *residuals, cotangents)`, a cotangent being None where it is
            zero. Returns a gradient for each floating-point operand that is given and not shared.
            Without it, first derivatives go through the fallback too.
        shared: the positions of operands that take no batch axes, such as a weight matrix. `vmap`
            does not copy them; mapping over one runs the kernel in a loop.
    """

    def __init__(
        self,
        op: str,
        *,
        fallback: Callable[..., Sequence[Array]],
        infer: Callable[..., Sequence[Array]],
        forward: Callable[..., Sequence[Array]] | None = None,
        backward: Callable[..., Sequence[Array]] | None = None,
        shared: Sequence[int] = (),
        residuals: int = 1,
    ) -> None:
        self._op, self._fallback, self._shared, self._residuals = op, fallback, shared, residuals
        self._infer_p = self._primitive(op, infer, fallback)
        self._run: Callable[[_Call, Operands], list[Array]] = self._infer
        if backward is not None:
            forward = forward or partial(_with_empty_residual, infer)
            self._forward, self._backward = forward, backward
            self._forward_p = self._primitive(f"{op}_forward", forward, self._fallback_forward)
            self._backward_p = self._primitive(
                f"{op}_backward",
                partial(_regroup, backward, residuals),
                partial(_regroup, self._pull_back, residuals),
            )
            # The first pass under `jax.checkpoint` keeps no residual.
            _internals.set_shortcut(self._forward_p, self._infer_p, residuals)
            run = jax.custom_vjp(self._infer, nondiff_argnums=(0,))
            run.defvjp(self._vjp_forward, self._vjp_backward, symbolic_zeros=True)
            self._run = run

    def __call__(self, *operands: Array | None, required: bool, **static: Hashable) -> list[Array]:
        """Runs the op. If `required`, a platform without the kernel is an error."""
        return self._run(_Call(required, tuple(static.items())), operands)

    def _infer(self, call: _Call, operands: Operands) -> list[Array]:
        return call.bind(self._infer_p, operands)

    def _vjp_forward(self, call: _Call, primals: Any) -> tuple[list[Array], Any]:
        operands = custom_vjp_primal_tree_values(primals)
        results = call.bind(self._forward_p, operands)
        return results[: -self._residuals], (operands, results[-self._residuals :])

    def _vjp_backward(self, call: _Call, saved: Any, cotangents: Any) -> tuple[Operands]:
        operands, residuals = saved[0], map(detach_if_empty, saved[1])
        cotangents = [None if isinstance(x, SymbolicZero) else x for x in cotangents]
        call = dataclasses.replace(call, static=(*call.static, ("operand_count", len(operands))))
        gradients = call.bind(self._backward_p, [*operands, *residuals, *cotangents])
        by_position = dict(zip(self._differentiable(operands), gradients, strict=True))
        return (tuple(map(by_position.get, range(len(operands)))),)

    def _differentiable(self, operands: Operands) -> list[int]:
        return [
            position
            for position, x in enumerate(operands)
            if x is not None and jnp.issubdtype(x.dtype, jnp.floating)
            if position not in self._shared
        ]

    def _fallback_forward(self, *operands: Array | None, **static: Hashable) -> list[Array]:
        # The fallback's backward pass starts over from the operands, and never reads the residual.
        avals = jax.make_jaxpr(partial(self._forward, **static))(*operands).out_avals
        zeros = map(_internals.zeros_of, avals[-self._residuals :])
        return [*self._fallback(*operands, **static), *zeros]

    def _pull_back(self, operands: Operands, *rest: Any, **static: Hashable) -> Sequence[Array]:
        positions, cotangents = self._differentiable(operands), rest[-1]
        function = of_some(partial(self._fallback, **static), operands, positions)
        outputs, pull_back = jax.vjp(function, *(operands[i] for i in positions))
        pairs = zip(outputs, cotangents, strict=True)
        gradients: Sequence[Array] = pull_back(
            [jnp.zeros_like(y) if c is None else c for y, c in pairs]
        )
        return gradients

    def _primitive(
        self,
        name: str,
        kernel: Callable[..., Sequence[Array]],
        fallback: Callable[..., Sequence[Array]],
    ) -> Primitive:
        primitive: Primitive = _internals.new_primitive(
            name,
            lambda *avals, call: jax.make_jaxpr(partial(call.apply, kernel))(*avals).out_avals,
            lambda *arrays, call: run_eagerly(primitive, *arrays, call=call),
        )
        _internals.set_jvp(primitive, partial(_jvp, primitive, fallback))
        _internals.set_vmap(primitive, partial(self._vmap, primitive))

        def lower(platform: str, lowering: Lowering, *, call: _Call) -> Any:
            use_kernel = dispatch.use_kernel(self._op, platform, required=call.required)
            return lowering.inline(partial(call.apply, kernel if use_kernel else fallback))

        _internals.set_lowering(primitive, partial(lower, "another platform"))
        for platform in ("cpu", "tpu", *dispatch.GPU_PLATFORMS):
            _internals.set_lowering(primitive, partial(lower, platform), platform)
        return primitive

    def _vmap(
        self, primitive: Primitive, axis: MappedAxis, arrays: Any, dims: Any, *, call: _Call
    ) -> tuple[list[Array], list[int | None]]:
        bind = partial(primitive.bind, call=call)
        mapped = [i for i, dim in enumerate(dims) if dim is not None]
        if not mapped:
            outputs = bind(*arrays)
            return outputs, [None] * len(outputs)

        def to_front(i: int) -> Any:
            return axis.to_front(arrays[i], dims[i])

        shared = [i in self._shared for i, present in enumerate(call.present) if present]
        # A handler is never launched on nothing; an empty loop gives the empty results.
        if any(shared[i] for i in mapped) or axis.size == 0:
            function = of_some(bind, arrays, mapped)
            outputs = lax.map(lambda row: function(*row), [to_front(i) for i in mapped])
        else:
            outputs = bind(*(x if shared[i] else to_front(i) for i, x in enumerate(arrays)))
        return outputs, [0] * len(outputs)


class LinearKernel(Kernel):
    """A kernel that is linear in its first operand.

    Its functions take one more static parameter, `transposed`, and return one output. Derivatives
    for that operand, of any order and mode, run the same kernel and keep nothing of its value.
    Those for the other operands go through the fallback.
    """

    def __init__(
        self,
        op: str,
        *,
        fallback: Callable[..., Sequence[Array]],
        infer: Callable[..., Sequence[Array]],
        shared: Sequence[int] = (),
    ) -> None:
        super().__init__(op, fallback=fallback, infer=infer, shared=shared)
        _internals.set_jvp(self._infer_p, self._push_forward)
        _internals.set_transpose(self._infer_p, self._transpose)

    def __call__(self, *operands: Array | None, required: bool, **static: Hashable) -> list[Array]:
        return super().__call__(*operands, required=required, transposed=False, **static)

    def _push_forward(self, primals: Any, tangents: Any, *, call: _Call) -> tuple[Any, Any]:
        bind = partial(self._infer_p.bind, call=call)
        first, *others = tangents
        terms = [] if first is None else bind(first, *primals[1:])
        if all(tangent is None for tangent in others):
            return bind(*primals), terms
        outputs, (rest,) = _jvp(self._infer_p, self._fallback, primals, [None, *others], call=call)
        return outputs, [sum(terms, rest)]

    def _transpose(self, cotangents: Any, _: Any, *constants: Array, call: _Call) -> list[Any]:
        static = tuple((name, not x if name == "transposed" else x) for name, x in call.static)
        (gradient,) = self._infer_p.bind(
            cotangents[0], *constants, call=dataclasses.replace(call, static=static)
        )
        return [gradient, *(None for _ in constants)]


def _jvp(
    primitive: Primitive,
    fallback: Callable[..., Sequence[Array]],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    call: _Call,
) -> tuple[list[Array], list[Array]]:
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    function = of_some(partial(call.apply, fallback), primals, moving)
    _, pushed = jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
    # The values come from the primitive: the fallback's residual is of no use to a kernel.
    return primitive.bind(*primals, call=call), pushed


def _with_empty_residual(
    infer: Callable[..., Sequence[Array]], *operands: Any, **static: Hashable
) -> list[Array]:
    return [*infer(*operands, **static), operands[0][..., :0]]


def _regroup(
    backward: Callable[..., Sequence[Array]],
    residuals: int,
    *flat: Any,
    operand_count: int,
    **static: Hashable,
) -> Sequence[Array]:
    saved = operand_count + residuals
    return backward(flat[:operand_count], *flat[operand_count:saved], flat[saved:], **static)
