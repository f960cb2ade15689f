"""The fused kernels: their limits, and the operands that their handlers take.

A parameter has a copy for each row. A handler reads an empty buffer as absent.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import Kernel, Placement, custom_call
from jax_rwkv.ops.rwkv7_block import reference
from jax_rwkv.ops.rwkv7_block.operands import (
    Gated,
    GateOperands,
    Mixed,
    MixOperands,
    OutputOperands,
)
from jax_rwkv.ops.rwkv7_block.stream import Stream

VECTOR = 8  # Channels that a thread loads at once.
MAX_NORM_CHANNELS = 8192
HEAD_SIZES = (4, 8, 16, 32, 64, 128)
# The fewest and most tokens to a block. A backward block takes more, since it writes its own sums.
STRETCHES = {"forward": (2, 32), "backward": (8, 64)}
CHANNELS_AT_ONCE = 2**19  # What an H100's blocks hold. Stretches shorten until they fill it.


def width_limit(width: int) -> str | None:
    if width % VECTOR == 0 and width <= MAX_NORM_CHANNELS:
        return None
    return (
        f"the CUDA kernel takes widths that are multiples of {VECTOR} up to {MAX_NORM_CHANNELS}; "
        f"got {width}"
    )


def head_limit(size: int) -> str | None:
    if size in HEAD_SIZES:
        return None
    return f"the CUDA kernel takes the head sizes {', '.join(map(str, HEAD_SIZES))}; got {size}"


class Handler:
    """Builds a call whose activations are shaped like `lead`, of the trailing `axes`."""

    def __init__(self, name: str, axes: str, lead: Array) -> None:
        self._target, self._channels = f"jax_rwkv_block_{name}", axes[1:]
        self._placement = Placement(jax.typeof(lead), axes)
        self._sizes = dict(zip(axes, lead.shape[-len(axes) :], strict=True))
        self._elements = lead.size

    def result(self, axes: str, dtype: DTypeLike, wanted: bool = True) -> Any:
        sizes = self._sizes if wanted else self._sizes | {"T": 0}
        return axes, [sizes[axis] for axis in axes], dtype

    def optional(self, axes: str, x: Array | None) -> tuple[str, Array]:
        return axes, self._placement.zeros(*self.result(axes, bool, False)) if x is None else x

    def or_zeros(self, axes: str, x: Array | None, dtype: DTypeLike) -> tuple[str, Array]:
        return axes, self._placement.zeros(*self.result(axes, dtype)) if x is None else x

    def forward(
        self, activations: Sequence[Any], parameters: Sequence[Array], results: Any, **options: Any
    ) -> list[Array]:
        if len({p.dtype for p in parameters}) > 1:
            parameters = [p.astype(jnp.float32) for p in parameters]
        return self._call("forward", activations, parameters, results, **options)

    def backward(
        self, activations: Sequence[Any], parameters: Sequence[Array], results: Any, **options: Any
    ) -> tuple[list[Array], list[Array]]:
        """The `results`, and the gradients of the parameters."""
        _, per_channel, _ = self.result(self._channels, jnp.float32)
        shape = (self.stretches("backward"), len(parameters), *per_channel)
        *gradients, parts = self._call(
            "backward",
            activations,
            [p.astype(jnp.float32) for p in parameters],
            [*results, (f"SP{self._channels}", shape, jnp.float32)],
            **options,
        )
        axis = -1 - len(self._channels)
        sums = jnp.unstack(parts.sum(axis - 1), axis=axis)
        return gradients, [x.astype(p.dtype) for x, p in zip(sums, parameters, strict=True)]

    def stretches(self, direction: str) -> int:
        fewest, most = STRETCHES[direction]
        tokens = min(max(self._elements // CHANNELS_AT_ONCE, fewest), most)
        return -(-self._sizes["T"] // tokens)

    def _call(
        self,
        direction: str,
        activations: Sequence[Any],
        parameters: Sequence[Array],
        results: Any,
        **options: Any,
    ) -> list[Array]:
        return custom_call(
            f"{self._target}_{direction}",
            [*activations, *((self._channels, p) for p in parameters)],
            results,
            same_in_each_row=range(len(activations), len(activations) + len(parameters)),
            stretches=np.int32(self.stretches(direction)),
            **options,
        )


def _mix(
    given: MixOperands, *, split_anew: bool, with_standard: bool, save: bool = True
) -> tuple[Any, ...]:
    """With `save`, the residuals are the standard tokens and the factors that made them so."""
    handler, dtype = Handler("mix", "TC", given.rest), given.rest.dtype
    # With a single block to a row, the carried token can be replaced in place.
    in_place = handler.stretches("forward") == 1 and not save
    carried, coarse, rest, standard, *mixes, factors = handler.forward(
        [
            ("TC", given.coarse),
            ("TC", given.rest),
            ("C", given.carried),
            handler.optional("T", given.mask),
            handler.optional("T", given.reset),
        ],
        [given.scale, given.bias, *given.shares],
        [
            handler.result("C", jnp.float32),
            handler.result("TC", jnp.bfloat16, split_anew),
            handler.result("TC", dtype, split_anew),
            handler.result("TC", dtype, with_standard or save),
            *[handler.result("TC", dtype)] * len(given.shares),
            handler.result("T", jnp.float32, save),
        ],
        aliases={MixOperands._fields.index("carried"): 0} if in_place else None,
        mixes=np.int32(len(given.shares)),
        eps=np.float32(reference.LAYER_NORM_EPSILON),
    )
    stream = Stream(rest, coarse) if split_anew else Stream(given.rest, given.coarse)
    mixed = Mixed(carried, stream, standard if with_standard else None, tuple(mixes))
    return (mixed, standard, factors) if save else mixed


def _mix_backward(
    given: MixOperands, standard: Array, factors: Array, d: Mixed, **_: Any
) -> MixOperands:
    handler, dtype = Handler("mix", "TC", standard), standard.dtype
    (d_coarse, d_rest, d_carried), (d_scale, d_bias, *d_shares) = handler.backward(
        [
            ("TC", standard),
            ("T", factors),
            ("C", given.carried),
            handler.optional("T", given.mask),
            handler.optional("T", given.reset),
            handler.or_zeros("C", d.carried, jnp.float32),
            handler.optional("TC", d.stream.coarse),
            handler.optional("TC", d.stream.rest),
            handler.optional("TC", d.standard),
            *(handler.or_zeros("TC", x, dtype) for x in d.mixes),
        ],
        [given.scale, given.bias, *given.shares],
        [
            handler.result("TC", jnp.bfloat16),
            handler.result("TC", dtype),
            handler.result("C", jnp.float32),
        ],
        mixes=np.int32(len(given.shares)),
    )
    return MixOperands(d_rest, d_coarse, d_carried, None, None, d_scale, d_bias, (*d_shares,))


def _gate_operands(given: GateOperands) -> tuple[Handler, list[Any], list[Array]]:
    handler = Handler("gates", "THN", given.r)
    projections = given.r, given.k, given.v, given.decay, given.rate, given.v_first, given.blend
    mask = given.mask
    if mask is not None:  # Every operand needs the head axis, or XLA would gather them all.
        mask = handler.or_zeros("TH", None, bool)[1] | mask[..., None]
    activations = [*(handler.optional("THN", x) for x in projections), handler.optional("TH", mask)]
    return handler, activations, [given.w0, given.a0, given.v0, given.k_k, given.k_a, given.r_k]


def _gates(given: GateOperands) -> Gated:
    handler, activations, parameters = _gate_operands(given)
    results = [
        handler.result("THN", jnp.float32),
        *[handler.result("THN", given.r.dtype)] * 4,
        handler.result("TH", jnp.float32),
    ]
    log_decay, k, v, a, b, score = handler.forward(activations, parameters, results)
    return Gated(given.r, log_decay, k, v, a, b, v, score)


def _gates_backward(given: GateOperands, _: Array, d: Gated) -> GateOperands:
    (handler, activations, parameters), dtype = _gate_operands(given), given.r.dtype
    blends = given.v_first is not None
    cotangents = [
        handler.or_zeros("THN", d.log_decay, jnp.float32),
        *(handler.or_zeros("THN", x, dtype) for x in (d.k, d.v, d.a, d.b)),
        handler.or_zeros("TH", d.score, jnp.float32),
        *(handler.or_zeros("THN", x, dtype) for x in (d.r, d.bonus_v)),
    ]
    results = [handler.result("THN", dtype)] * 5 + [handler.result("THN", dtype, blends)] * 2
    of_projections, sums = handler.backward([*activations, *cotangents], parameters, results)
    gradients = GateOperands._make([*of_projections, None, *sums])
    return gradients if blends else gradients._replace(v_first=None, blend=None)


def _output_operands(given: OutputOperands) -> tuple[Handler, list[Any], list[Array]]:
    activations = [("THN", given.y), ("THN", given.v), ("THN", given.gate), ("TH", given.score)]
    return Handler("output", "THN", given.y), activations, [given.scale, given.bias]


def _output(given: OutputOperands) -> Array:
    handler, activations, parameters = _output_operands(given)
    results, eps = [handler.result("THN", given.y.dtype)], np.float32(reference.HEAD_NORM_EPSILON)
    return handler.forward(activations, parameters, results, eps=eps)[0]


def _output_backward(given: OutputOperands, _: Array, d_out: Array) -> OutputOperands:
    handler, activations, parameters = _output_operands(given)
    gradients, sums = handler.backward(
        [*activations, handler.or_zeros("THN", d_out, given.y.dtype)],
        parameters,
        [handler.result(axes, x.dtype) for axes, x in activations],
        eps=np.float32(reference.HEAD_NORM_EPSILON),
    )
    return OutputOperands(*gradients, *sums)


def _products(*operands: Array, activations: Sequence[reference.Activation]) -> list[Array]:
    return custom_call(
        "jax_rwkv_block_products",
        [("IO" if index % 2 else "I", x) for index, x in enumerate(operands)],
        [("O", matrix.shape[-1:], matrix.dtype) for matrix in operands[1::2]],
        activations="".join(name[0] for name in activations),
    )


def _named_kernel(
    definition: Callable[..., Any],
    infer: Callable[..., Any],
    backward: Callable[..., Any],
    forward: Callable[..., Any] | None = None,
    residuals: int = 1,
) -> Callable[..., Any]:
    """A `Kernel` whose functions take and give named arrays, where it has flat lists."""

    def flat(function: Callable[..., Any]) -> Callable[..., list[Array]]:
        def of_leaves(*leaves: Array, trees: Any, **static: Any) -> list[Array]:
            return jax.tree.leaves(function(trees[0].unflatten(leaves), **static))

        return of_leaves

    def flat_backward(leaves: Any, *rest: Any, trees: Any, **static: Any) -> list[Array]:
        given, cotangents = trees[0].unflatten(leaves), trees[1].unflatten(rest[-1])
        return jax.tree.leaves(backward(given, *rest[:-1], cotangents, **static))

    kernel = Kernel(
        f"rwkv7_{definition.__name__}",
        fallback=flat(definition),
        infer=flat(infer),
        forward=forward and flat(forward),
        backward=flat_backward,
        residuals=residuals,
    )

    def run(given: Any, *, required: bool, **static: Any) -> Any:
        leaves, operands = jax.tree.flatten(given)
        results = jax.tree.structure(jax.eval_shape(partial(definition, **static), given))
        outputs = kernel(*leaves, required=required, trees=(operands, results), **static)
        return jax.tree.unflatten(results, outputs)

    return run


# Each takes the arguments of its definition.
norm_and_mix = _named_kernel(
    reference.norm_and_mix, partial(_mix, save=False), _mix_backward, _mix, residuals=2
)
gates = _named_kernel(reference.gates, _gates, _gates_backward)
output = _named_kernel(reference.output, _output, _output_backward)
products = Kernel(
    "thin_products", fallback=reference.products, infer=_products, shared=(1, 3, 5, 7)
)
