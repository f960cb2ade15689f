"""Every use of a part of JAX that carries no promise of stability.

tests/binding/test_internals.py has a canary for each, so that a new JAX names what it broke.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive as Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import AbstractMesh

Rule = Callable[..., Any]


def new_primitive(name: str, result_types: Rule, run_eagerly: Rule | None = None) -> Primitive:
    """One with a list of results."""
    primitive = Primitive(f"jax_rwkv_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    if run_eagerly is not None:
        primitive.def_impl(run_eagerly)
    return primitive


def set_jvp(primitive: Primitive, rule: Rule) -> None:
    """`rule(primals, tangents, **parameters)` gets and gives None for a tangent known to be 0."""

    def with_nones(primals: Any, tangents: Any, **parameters: Any) -> Any:
        tangents = [None if isinstance(x, ad.Zero) else x for x in tangents]
        results, pushed = rule(primals, tangents, **parameters)
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [zero if x is None else x for x, zero in zip(pushed, zeros, strict=True)]

    ad.primitive_jvps[primitive] = with_nones


def set_transpose(primitive: Primitive, rule: Rule) -> None:
    """`rule(cotangents, *operands, **parameters)`."""
    ad.primitive_transposes[primitive] = lambda cotangents, *operands, **parameters: rule(
        [ad.instantiate_zeros(x) for x in cotangents], *operands, **parameters
    )


@dataclasses.dataclass(frozen=True)
class MappedAxis:
    """The axis of a `vmap`."""

    size: int
    mesh_axis: Any

    def to_front(self, x: Array, position: int | None) -> Array:
        """With None, `x` is not mapped, and is broadcast."""
        moved: Array = batching.bdim_at_front(x, position, self.size, self.mesh_axis)
        return moved


def set_vmap(primitive: Primitive, rule: Rule) -> None:
    """`rule(axis, operands, positions, **parameters)` gives the results and their positions."""
    batching.fancy_primitive_batchers[primitive] = lambda axis, *rest, **parameters: rule(
        MappedAxis(axis.size, axis.explicit_mesh_axis), *rest, **parameters
    )


def set_shortcut(primitive: Primitive, shorter: Primitive, count: int) -> None:
    """Where the last `count` results are unused, `shorter`, which lacks them, runs instead."""

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # What comes before it differs between versions of JAX.
        if not any(used):
            return [False] * len(equation.invars), None
        if not any(used[-count:]):
            equation = equation.replace(primitive=shorter, outvars=equation.outvars[:-count])
        return [True] * len(equation.invars), equation

    partial_eval.dce_rules[primitive] = rule


def retyped(aval: Any, shape: Sequence[int], dtype: Any, sharding: Any) -> Any:
    """A type that varies over the same manual axes as `aval`."""
    return aval.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def zeros_of(aval: Any) -> Array:
    zeros: Array = ad.zeros_like_aval(aval)
    return zeros


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of the surrounding `shard_map` along which a value differs."""
    return frozenset(aval.manual_axis_type.varying)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """How a handler's operand or result is shown to XLA. Its memory stays row-major."""

    shape: tuple[int, ...]  # An operand that is larger is cut to it.
    dtype: Any
    order: tuple[int, ...]  # Of its axes.

    @property
    def shown_shape(self) -> list[int]:
        return [self.shape[axis] for axis in self.order]

    @property
    def inverse_order(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]


class Lowering:
    """A primitive on its way to XLA. A rule ends by returning what one of the methods gives."""

    def __init__(self, context: Any, values: Sequence[Any]) -> None:
        self._context, self._module, self.operands = context, context.module_context, list(values)
        self.operand_types, self.result_types = context.avals_in, context.avals_out

    @property
    def device_count(self) -> int | None:
        """None under `shard_map`."""
        return getattr(self._module.axis_context, "num_devices", None)

    @property
    def may_call_python(self) -> bool:
        """Whether the program is compiled in this process."""
        return not self._module.lowering_parameters.for_export and self._module.backend is not None

    def inline(self, function: Rule) -> Any:
        return mlir.lower_fun(function, multiple_results=True)(self._context, *self.operands)

    def inline_partitioned(
        self, function: Rule, mesh: AbstractMesh, partition: Rule, **sharding_rule: Any
    ) -> Any:
        """As `inline`, under `custom_partitioning`."""
        split = custom_partitioning(lambda *operands: function(*operands))
        split.def_partition(partition, **sharding_rule)
        # JAX withholds the devices from a lowering, and wants them here only to name positions.
        devices = (self._module.backend.devices()[0],) * mesh.size
        axes = dataclasses.replace(
            self._module.axis_context, device_assignment=devices, abstract_mesh=mesh
        )
        context = self._context.replace(module_context=self._module.replace(axis_context=axes))
        return Lowering(context, self.operands).inline(split)

    def call_handler(
        self,
        target: str,
        buffers: Sequence[Buffer],
        aliases: Mapping[int, int],
        attributes: Mapping[str, Any],
        batch_rule: tuple[int, str] | None,
    ) -> list[Any]:
        """`buffers` are the operands', then the results'.

        With `batch_rule`, a count of leading axes and Shardy's rule for them, XLA may split it.
        """
        count, partitioning = len(self.operands), {}
        shown = [jax.core.ShapedArray(x.shown_shape, x.dtype) for x in buffers]
        layouts = [x.inverse_order[::-1] for x in buffers]  # Minor to major.
        if batch_rule is not None:
            _make_partitionable(target)
            rank, rule = batch_rule
            partitioning = {
                "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
                "sdy.sharding_rule": ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}, custom>"),
            }
        outputs = jax.ffi.ffi_lowering(
            target,
            operand_layouts=layouts[:count],
            result_layouts=layouts[count:],
            operand_output_aliases=dict(aliases),
            extra_attributes=partitioning,
        )(
            self._context.replace(avals_in=shown[:count], avals_out=shown[count:]),
            *map(_as_shown, self.operands, self.operand_types, buffers),
            **attributes,
        )
        return [
            lower_with_sharding_in_types(self._context, _transpose(y, x.inverse_order), aval)
            for y, x, aval in zip(outputs, buffers[count:], self.result_types, strict=True)
        ]


def set_lowering(primitive: Primitive, rule: Rule, platform: str | None = None) -> None:
    """`rule(lowering, **parameters)`."""
    mlir.register_lowering(
        primitive,
        lambda context, *values, **parameters: rule(Lowering(context, values), **parameters),
        platform=platform,
    )


def _as_shown(value: Any, aval: Any, buffer: Buffer) -> Any:
    if aval.shape != buffer.shape:
        value = stablehlo.slice(value, [0] * aval.ndim, list(buffer.shape), [1] * aval.ndim)
    return _transpose(value, list(buffer.order))


def _transpose(value: Any, order: list[int]) -> Any:
    if order == sorted(order):
        return value
    return stablehlo.transpose(value, mlir.dense_int_array(order))


_make_partitionable = functools.cache(jax.ffi.register_ffi_target_as_batch_partitionable)
