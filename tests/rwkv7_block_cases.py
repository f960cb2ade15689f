"""The fused steps of an RWKV-7 block, as entries for the contract suite's harness."""

from functools import partial

import jax
import numpy as np
import rwkv7_block_oracles
from cases import Op

from jax_rwkv._binding import matmul
from jax_rwkv.ops import rwkv7_block as fused


def _op(kernel, function, oracle, inputs, outputs, sizes, float32=(), **fields):
    def draw(rng, sizes):
        def one(name, shape):
            if name in ("mask", "reset"):
                return rng.uniform(size=shape) < (0.8 if name == "mask" else 0.1)
            x = rng.normal(size=shape) / (np.sqrt(shape[0]) if inputs[name][0] == "I" else 1)
            return x.astype(np.float32) if name in float32 else x

        return {name: one(name, [sizes[a] for a in axes]) for name, axes in inputs.items()}

    handler = f"jax_rwkv_block_{kernel}"
    defaults = {"targets": (f"{handler}_forward", f"{handler}_backward"), "name": kernel}
    return Op(
        function=function,
        oracle=oracle,
        draw=draw,
        inputs=inputs,
        outputs=outputs,
        sizes=sizes,
        odd_sizes=(),
        random_sizes={},
        coefficients=tuple(name for name, axes in inputs.items() if axes in ("C", "HN")),
        **defaults | fields,
    )


def _norm_and_mix(shares, x, with_standard, implementation, update=None, **given):
    stream = fused.Stream.of(x, shares.dtype)
    stream = stream if update is None else stream.plus(update)
    given = dict.fromkeys(("mask", "reset")) | given | {"shares": tuple(shares)}
    mixed = fused.norm_and_mix(
        fused.MixOperands(*stream, **given),
        split_anew=len(shares) > 1,
        with_standard=with_standard,
        implementation=implementation,
    )
    return jax.tree.leaves(mixed._replace(stream=mixed.stream.total()))


def _mix_op(name, mixes, with_standard=False):
    return _op(
        "mix",
        partial(_norm_and_mix, with_standard=with_standard),
        partial(rwkv7_block_oracles.norm_and_mix, with_standard=with_standard),
        {"shares": "MC", "x": "BTC", "update": "BTC", "carried": "BC", "scale": "C", "bias": "C"}
        | {"mask": "BT", "reset": "BT"},
        {"carried": "BC", "x": "BTC"}
        | dict.fromkeys(["standard"] * with_standard + [f"mix {i}" for i in range(mixes)], "BTC"),
        {"B": 2, "T": 70, "C": 136, "M": mixes},
        float32=("x", "carried"),
        name=name,
        wide_outputs=("carried", "x"),
        optional=("update", "mask", "reset"),
    )


six_mixes, one_mix = _mix_op("six_mixes", 6), _mix_op("one_mix", 1)
three_mixes = _mix_op("three_mixes", 3, with_standard=True)

_PROJECTIONS = ("r", "k", "v", "decay", "rate", "v_first", "blend")
_GATE_PARAMETERS = ("w0", "a0", "v0", "k_k", "k_a", "r_k")
_HEADS = {"B": 2, "T": 35, "H": 3, "N": 64}


def _gates(implementation, **given):
    operands = fused.GateOperands(**dict.fromkeys(("v_first", "blend", "mask")) | given)
    return fused.gates(operands, implementation=implementation)


gates = _op(
    "gates",
    _gates,
    rwkv7_block_oracles.gates,
    dict.fromkeys(_PROJECTIONS, "BTHN") | dict.fromkeys(_GATE_PARAMETERS, "HN") | {"mask": "BT"},
    dict.fromkeys(("r", "log_decay", "k", "v", "a", "b", "bonus_v"), "BTHN") | {"score": "BTH"},
    _HEADS,
    wide_outputs=("log_decay", "score"),
    optional=("v_first", "blend", "mask"),
)


def _output(implementation, **given):
    return (fused.output(fused.OutputOperands(**given), implementation=implementation),)


output = _op(
    "output",
    _output,
    rwkv7_block_oracles.output,
    dict.fromkeys(("y", "v", "gate"), "BTHN") | {"score": "BTH", "scale": "HN", "bias": "HN"},
    {"y": "BTHN"},
    _HEADS,
    float32=("score",),
)


def _factored_output(hidden, matrix, implementation, **given):
    operands = fused.OutputOperands(gate=matmul(hidden, matrix).reshape(given["y"].shape), **given)
    return (fused.output(operands, gate_factors=(hidden, matrix), implementation=implementation),)


factored_output = _op(
    "factored_output",
    _factored_output,
    rwkv7_block_oracles.factored_output,
    {name: axes for name, axes in output.inputs.items() if name != "gate"}
    | {"hidden": "BTI", "matrix": "IC"},
    output.outputs,
    {"B": 2, "T": 70, "H": 2, "N": 64, "I": 72, "C": 128},
    float32=("score",),
)


def _products(x, plain, for_tanh, for_sigmoid, implementation):
    matrices, activations = (plain, for_tanh, for_sigmoid), ("none", "tanh", "sigmoid")
    return fused.products([x, 2 * x, -x], matrices, activations, implementation=implementation)


products = _op(
    "products",
    _products,
    rwkv7_block_oracles.products,
    {"x": "BTI", "plain": "IO", "for_tanh": "IP", "for_sigmoid": "IQ"},
    {"plain": "BTO", "tanh": "BTP", "sigmoid": "BTQ"},
    {"B": 3, "T": 1, "I": 75, "O": 24, "P": 8, "Q": 40},
    targets=("jax_rwkv_block_products",),
)

WALKS = (six_mixes, three_mixes, one_mix, gates, output)
