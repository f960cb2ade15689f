"""The ops that the contract suite tests. An op joins the whole suite by one entry in `OPS`."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import oracles

import jax_rwkv


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """An op's signature, typical inputs and oracle.

    Axes are strings with a letter each: B batch, T time, H heads, N head size, P pool.
    """

    name: str
    function: Callable
    oracle: Callable
    draw: Callable  # (rng, sizes) -> every argument by name, floating ones in float64.
    inputs: dict[str, str]  # The axes of each argument.
    outputs: dict[str, str]
    sizes: dict[str, int]  # Typical, yet small enough for the emulator.
    odd_sizes: tuple[dict[str, int], ...]  # Changes to `sizes`, each a test.
    random_sizes: dict[str, tuple[int, int]]  # Ranges for Hypothesis.
    targets: tuple[str, ...]  # The handlers that a gradient calls; inference calls the first.
    optional: tuple[str, ...] = ()
    coefficients: tuple[str, ...] = ()  # May be float32 beside 16-bit activations.
    sharded: str = "BH"  # The axes that it splits over without gathering.
    step: "Op | None" = None  # The decoding form of a recurrence.

    def make(self, dtype="float32", *, wide=False, without=(), seed=0, edit=None, **sizes):
        """NumPy arguments. `wide` keeps the coefficients float32; `edit` acts before rounding."""
        arguments = self.draw(np.random.default_rng(seed), self.sizes | sizes)
        if edit is not None:
            edit(arguments)

        def rounded(name, x):
            if x.dtype != np.float64 or dtype == "float64":
                return x
            is_wide = name == "state" or (wide and name in self.coefficients)
            return x.astype(jnp.dtype("float32" if is_wide else dtype))

        return {name: rounded(name, x) for name, x in arguments.items() if name not in without}


def _draw_wkv7(rng, sizes):
    batch, time, heads, size = shape = tuple(sizes[axis] for axis in "BTHN")
    direction = rng.normal(size=shape)
    direction /= np.linalg.norm(direction, axis=-1, keepdims=True)
    return {
        "r": rng.normal(size=shape),
        "log_decay": -np.exp(-0.5) / (1 + np.exp(2 * rng.normal(size=shape))),  # As in the model.
        "k": rng.normal(size=shape),
        "v": rng.normal(size=shape),
        "a": -direction,
        "b": direction * rng.uniform(size=shape),
        "state": rng.normal(size=(batch, heads, size, size)),
        "mask": rng.uniform(size=(batch, time)) > 0.15,
        "reset": rng.uniform(size=(batch, time)) < 0.06,
    }


def _step_of(draw_sequence):
    def draw(rng, sizes):
        drawn = draw_sequence(rng, sizes | {"T": 1})
        arguments = {name: x if name == "state" else x[:, 0] for name, x in drawn.items()}
        del arguments["mask"]
        arguments["reset"] = np.arange(sizes["B"]) % 3 == 1
        if "P" in sizes:
            arguments["state"] = rng.normal(size=(sizes["P"], *drawn["state"].shape[1:]))
            slots = rng.permutation(max(sizes["P"], sizes["B"])).astype(np.int32)[: sizes["B"]]
            slots[2::4], slots[3::4] = -1, sizes["P"]  # Idle rows, of both kinds.
            arguments["slots"] = slots
        return arguments

    return draw


_WKV7_INPUTS = ("r", "log_decay", "k", "v", "a", "b")

wkv7_step = Op(
    name="wkv7_step",
    function=jax_rwkv.wkv7_step,
    oracle=oracles.step_of(oracles.wkv7),
    draw=_step_of(_draw_wkv7),
    inputs=dict.fromkeys(_WKV7_INPUTS, "BHN") | {"state": "BHNN", "reset": "B"},
    outputs={"y": "BHN", "state": "BHNN"},
    sizes={"B": 4, "H": 3, "N": 64},
    odd_sizes=({"N": 1}, {"N": 7}, {"N": 48}, {"N": 100}, {"N": 128}, {"B": 0}, {"H": 0}),
    random_sizes={"B": (1, 6), "H": (1, 4), "N": (8, 128)},
    targets=("jax_rwkv_wkv7_step",),
    optional=("reset",),
    coefficients=("log_decay",),
)

wkv7_step_pooled = dataclasses.replace(
    wkv7_step,
    name="wkv7_step_pooled",
    inputs=wkv7_step.inputs | {"state": "PHNN", "slots": "B"},
    outputs={"y": "BHN", "state": "PHNN"},
    sizes=wkv7_step.sizes | {"B": 5, "P": 7},
    odd_sizes=({"N": 7}, {"N": 100}, {"N": 128}, {"P": 1}, {"P": 0}, {"B": 0}),
    random_sizes=wkv7_step.random_sizes | {"P": (1, 9)},
    targets=("jax_rwkv_wkv7_step_pooled",),
    sharded="",
)

wkv7 = Op(
    name="wkv7",
    function=jax_rwkv.wkv7,
    oracle=oracles.wkv7,
    draw=_draw_wkv7,
    inputs=dict.fromkeys(_WKV7_INPUTS, "BTHN") | {"state": "BHNN", "mask": "BT", "reset": "BT"},
    outputs={"y": "BTHN", "state": "BHNN"},
    sizes={"B": 3, "T": 130, "H": 2, "N": 64},
    odd_sizes=(
        {"T": 0},
        {"B": 0},
        {"H": 0},
        {"T": 1},
        {"T": 15, "N": 8},
        {"T": 17, "N": 48},
        {"T": 63, "N": 100},
        {"T": 65, "N": 128},
    ),
    random_sizes={"B": (1, 3), "T": (1, 140), "H": (1, 3), "N": (8, 128)},
    targets=("jax_rwkv_wkv7_forward", "jax_rwkv_wkv7_backward"),
    optional=("state", "mask", "reset"),
    coefficients=("log_decay",),
    step=wkv7_step,
)

OPS = (wkv7, wkv7_step, wkv7_step_pooled)
RECURRENCES = tuple(op for op in OPS if op.step is not None)
POOLED = tuple(op for op in OPS if "slots" in op.inputs)
