"""The ops that the contract suite tests. An op joins the whole suite by one entry in `OPS`."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import oracles
import stateless_oracles

import jax_rwkv


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """An op's signature, typical inputs and oracle.

    Axes are strings with a letter each: B batch, T time, H heads, N head size, C channels, P pool,
    V values, S streams, I and O a matrix's inputs and outputs.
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
    wide_outputs: tuple[str, ...] = ("state",)  # Float32 beside 16-bit activations.
    any_rank: bool = False  # Whether the first argument takes any leading axes.
    # Sizes that the kernel refuses, and what it then says.
    too_large: tuple[dict[str, int], str] | None = ({"N": 256}, "up to 128; got 256")
    step: "Op | None" = None  # The decoding form of a recurrence.
    options: dict = dataclasses.field(default_factory=dict)  # See `with_options`.
    # For the marks of selection.py.
    sampled: bool = False  # It shares most of its Python with an op that takes the whole suite.
    own_kernels: bool = True  # False for a variant of another op's kernels.
    own_handlers: bool = True  # False if it calls another op's as they are.
    own_xla: bool = True  # False if "xla" is the reference.

    @property
    def parameters(self):
        """The arguments that all rows share."""
        return [name for name, axes in self.inputs.items() if not set(axes) & set("BP")]

    def with_options(self, **options):
        """The op with static options, such as `eps`, that its oracle takes too."""
        function, oracle = (functools.partial(f, **options) for f in (self.function, self.oracle))
        functools.update_wrapper(function, self.function)
        return dataclasses.replace(self, function=function, oracle=oracle, options=options)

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
    } | _draw_flags(rng, batch, time)


def _draw_wkv6(rng, sizes, constant_decay=False):
    batch, time, heads, size = shape = tuple(sizes[axis] for axis in "BTHN")
    return {
        "r": rng.normal(size=shape),
        "log_decay": -np.exp(rng.normal(-2, 2, shape[2:] if constant_decay else shape)),
        "k": rng.normal(size=shape),
        "v": rng.normal(size=shape),
        "u": rng.normal(size=(heads, size)),
        "state": rng.normal(size=(batch, heads, size, size)),
    } | _draw_flags(rng, batch, time)


def _draw_wkv4(rng, sizes):
    batch, time, channels = shape = tuple(sizes[axis] for axis in "BTC")
    state = rng.normal(size=(batch, 3, channels))
    state[:, 1] = 1 + np.abs(state[:, 1])  # The largest weight in the sum is 1.
    return {
        "k": 2 * rng.normal(size=shape),  # First, since the first argument gives the dtype.
        "v": rng.normal(size=shape),
        "log_decay": -np.exp(rng.normal(-2, 2, channels)),
        "u": rng.normal(size=channels),
        "state": state,
    } | _draw_flags(rng, batch, time)


def _draw_delta_rule(rng, sizes, by_channel):
    """H counts the key heads. Each has R heads, with V values if that is given."""
    batch, time, groups, size = shape = tuple(sizes[axis] for axis in "BTHN")
    heads, values = (batch, time, groups * sizes["R"]), sizes.get("V", size)
    k = rng.normal(size=shape)
    # Stretches of tokens take turns, since the kernels keep more bits where beta passes 1.
    highest_beta = 1 + np.add.outer(np.arange(batch), np.arange(time) // 40) % 2
    return {
        "q": rng.normal(size=shape),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True) * rng.uniform(0.5, 1, (*shape[:3], 1)),
        "v": rng.normal(size=(*heads, values)),
        "log_decay": -np.exp(rng.normal(-3, 2, (*heads, size) if by_channel else heads)),
        "beta": rng.uniform(0, highest_beta[..., None], heads),
        "state": rng.normal(size=(batch, heads[2], size, values)),
    } | _draw_flags(rng, batch, time)


def _draw_flags(rng, *shape):
    return {"mask": rng.uniform(size=shape) > 0.15, "reset": rng.uniform(size=shape) < 0.06}


def _step_of(draw_sequence, shared=()):
    def draw(rng, sizes):
        drawn = draw_sequence(rng, sizes | {"T": 1})
        whole = ("state", *shared)
        arguments = {name: x if name in whole else x[:, 0] for name, x in drawn.items()}
        del arguments["mask"]
        arguments["reset"] = np.arange(sizes["B"]) % 3 == 1
        if "P" in sizes:
            arguments["state"] = draw_sequence(rng, sizes | {"B": sizes["P"], "T": 0})["state"]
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
    own_xla=False,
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


def _family(name, draw, oracle, inputs, state, step_handler):
    """A recurrence, its step and its pooled step, at WKV-7's sizes."""
    shared = [argument for argument, axes in inputs.items() if "B" not in axes]
    own_step = step_handler == f"jax_rwkv_{name}_step"
    marks = {"sampled": True, "own_kernels": own_step}
    token = {argument: axes.replace("T", "") for argument, axes in inputs.items()}
    step = dataclasses.replace(
        wkv7_step,
        name=f"{name}_step",
        function=getattr(jax_rwkv, f"{name}_step"),
        oracle=oracles.step_of(oracle, shared),
        draw=_step_of(draw, shared),
        inputs=token | {"state": f"B{state}", "reset": "B"},
        outputs={"y": token["v"], "state": f"B{state}"},
        targets=(step_handler,),
        coefficients=("log_decay", "u"),
        own_handlers=own_step,
        **marks,
    )
    pooled = dataclasses.replace(
        step,
        name=f"{name}_step_pooled",
        inputs=step.inputs | {"state": f"P{state}", "slots": "B"},
        outputs=step.outputs | {"state": f"P{state}"},
        targets=(f"{step_handler}_pooled",),
        **{
            field: getattr(wkv7_step_pooled, field)
            for field in ("sizes", "odd_sizes", "random_sizes", "sharded")
        },
    )
    sequence = dataclasses.replace(
        wkv7,
        name=name,
        function=getattr(jax_rwkv, name),
        oracle=oracle,
        draw=draw,
        inputs=inputs | {"state": f"B{state}", "mask": "BT", "reset": "BT"},
        outputs={"y": inputs["v"], "state": f"B{state}"},
        targets=(f"jax_rwkv_{name}_forward", f"jax_rwkv_{name}_backward"),
        step=step,
        coefficients=("log_decay", "u"),
        **marks,
    )
    return sequence, step, pooled


def _by_channel(op):
    """The op with C channels in the place of heads."""

    def renamed(sizes):
        channels = {"C": 0} if sizes.get("H") == 0 else {"C": sizes["N"]} if "N" in sizes else {}
        return {axis: n for axis, n in sizes.items() if axis not in "HN"} | channels

    return dataclasses.replace(
        op,
        sizes=renamed(op.sizes),
        odd_sizes=(*map(renamed, op.odd_sizes), {"C": 700}),
        random_sizes=renamed(op.random_sizes),
        sharded=op.sharded.replace("H", "C"),
        too_large=None,
        step=op.step and _by_channel(op.step),
    )


_WKV6_INPUTS = dict.fromkeys(("r", "log_decay", "k", "v"), "BTHN") | {"u": "HN"}
wkv6, *_wkv6_steps = _family(
    "wkv6", _draw_wkv6, oracles.wkv6, _WKV6_INPUTS, "HNN", "jax_rwkv_wkv6_step"
)
wkv5, *_wkv5_steps = _family(
    "wkv5",
    lambda rng, sizes: _draw_wkv6(rng, sizes, constant_decay=True),
    oracles.wkv6,
    _WKV6_INPUTS | {"log_decay": "HN"},
    "HNN",
    "jax_rwkv_wkv6_step",
)
_WKV4_INPUTS = {"k": "BTC", "v": "BTC", "log_decay": "C", "u": "C"}
wkv4, *_wkv4_steps = map(
    _by_channel,
    _family("wkv4", _draw_wkv4, oracles.wkv4, _WKV4_INPUTS, "3C", "jax_rwkv_wkv4_step"),
)
EARLIER_GENERATIONS = (wkv6, *_wkv6_steps, wkv5, *_wkv5_steps, wkv4, *_wkv4_steps)


def _delta_rule_family(name, decay_axes, members, **options):
    inputs = {"q": "BTHN", "k": "BTHN", "v": "BTHV", "log_decay": decay_axes, "beta": "BTH"}
    draw = functools.partial(_draw_delta_rule, by_channel="N" in decay_axes)
    family = _family(
        "delta_rule", draw, oracles.delta_rule, inputs, "HNV", "jax_rwkv_delta_rule_step"
    )

    def adapted(op):
        # With one channel, a normalised key has no gradient to speak of.
        odd_sizes = [sizes for sizes in op.odd_sizes if sizes != {"N": 1}]
        unlike = {"T": 33} if op.step else {}
        return dataclasses.replace(
            op.with_options(**options),
            name=op.name.replace("delta_rule", name),
            sizes=op.sizes | {"R": members} | ({"H": 1} if members > 1 else {}),
            odd_sizes=(*odd_sizes, unlike | {"N": 96, "V": 192}, unlike | {"N": 40, "V": 7}),
            random_sizes=op.random_sizes | {"H": (1, 2), "R": (1, 3), "V": (8, 256)},
            coefficients=("log_decay", "beta"),
            step=op.step and adapted(op.step),
        )

    sequence, _, pooled = map(adapted, family)
    return sequence, sequence.step, pooled


gated_deltanet, *_gated_deltanet_steps = _delta_rule_family("gdn", "BTH", 2, normalize=True)
# It shares its Python with those, so it takes only the tests of recurrences and test_delta_rule.py.
kda, *_ = _delta_rule_family("kda", "BTHN", 1, scale=0.7)
DELTA_RULES = (gated_deltanet, *_gated_deltanet_steps)


def _returning_a_tuple(name, function):
    def call(**arguments):
        outputs = function(**arguments)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    call.__name__ = name
    return call


def _normal(rng, sizes, inputs):
    return {name: rng.normal(size=[sizes[a] for a in axes]) for name, axes in inputs.items()}


def _draw_mm8(rng, sizes):
    drawn = _normal(rng, sizes, mm8.inputs)
    # As from `quantize`: the offsets nearly cancel the mean of the scaled bytes.
    return drawn | {
        "values": np.clip(128 + 35 * drawn["values"], 0, 255).astype(np.uint8),
        "mx": -0.46 + 0.02 * drawn["mx"],
        "rx": 0.06 + 0.003 * drawn["rx"],
        "my": 0.02 * drawn["my"],
        "ry": 0.06 + 0.003 * drawn["ry"],
    }


def _mm8(x, implementation, **fields):
    return jax_rwkv.mm8(x, jax_rwkv.QuantizedMatrix(**fields), implementation=implementation)


mm8 = Op(
    name="mm8",
    function=_returning_a_tuple("mm8", _mm8),
    oracle=stateless_oracles.mm8,
    draw=_draw_mm8,
    inputs={"x": "BTI", "values": "IO", "mx": "O", "rx": "O", "my": "I", "ry": "I"},
    outputs={"y": "BTO"},
    sizes={"B": 2, "T": 3, "I": 80, "O": 48},
    odd_sizes=({"B": 0}, {"I": 0}, {"O": 0}, {"I": 1, "O": 1}, {"I": 700, "O": 141}),
    random_sizes={"B": (1, 3), "T": (1, 85), "I": (8, 600), "O": (8, 200)},
    targets=("jax_rwkv_mm8",),
    coefficients=("mx", "rx", "my", "ry"),
    sharded="",  # test_mm8.py splits it, since its gradient takes a sum.
    any_rank=True,
    too_large=None,
)


rope = Op(
    name="rope",
    function=_returning_a_tuple("rope", jax_rwkv.rope),
    oracle=stateless_oracles.rope,
    draw=lambda rng, sizes: (
        _normal(rng, sizes, {"x": "BTHN"})
        | {"positions": rng.integers(0, 200, (sizes["B"], sizes["T"]), np.int32)}
    ),
    inputs={"x": "BTHN", "positions": "BT"},
    outputs={"y": "BTHN"},
    sizes={"B": 2, "T": 5, "H": 3, "N": 64},
    odd_sizes=({"T": 0}, {"H": 0}, {"N": 2}, {"N": 100}, {"H": 70, "N": 128}, {"N": 1040}),
    random_sizes={"B": (1, 3), "T": (1, 9), "H": (1, 40)},
    targets=("jax_rwkv_rope",),
    optional=("positions",),
    too_large=({"N": 8194}, "up to 8192 channels; got 8194"),
)


def _mhc(name, inputs, outputs, *kernels, **fields):
    directions = ("forward", "backward")
    return Op(
        name=name,
        function=_returning_a_tuple(f"mhc.{name}", getattr(jax_rwkv.mhc, name)),
        oracle=getattr(stateless_oracles, name),
        draw=lambda rng, sizes: _normal(rng, sizes, inputs),
        inputs=inputs,
        outputs=outputs,
        sizes={"B": 2, "T": 3, "S": 4, "C": 24},
        random_sizes={"B": (1, 3), "T": (1, 9), "S": (1, 8), "C": (8, 300)},
        targets=tuple(f"jax_rwkv_mhc_{kernel}_{way}" for kernel in kernels for way in directions),
        coefficients=tuple(name for name in inputs if name.startswith("h_")),
        sharded="B",
        wide_outputs=("h_post", "h_res"),
        any_rank=True,
        own_xla=False,
        **{
            "odd_sizes": ({"T": 0}, {"C": 0}, {"S": 1, "C": 1}, {"S": 5, "C": 700}, {"S": 8}),
            "too_large": ({"S": 9}, "up to 8 streams; got 9"),
        }
        | fields,
    )


_X, _Y, _H_POST, _H_RES = {"x": "BTSC"}, {"y": "BTC"}, {"h_post": "BTS"}, {"h_res": "BTSS"}
_RAW = {"h_pre_raw": "BTS", "h_post_raw": "BTS", "h_res_raw": "BTSS"}
pre_op = _mhc("pre_op", _X | _RAW, _Y | _H_POST | _H_RES, "mix", "sinkhorn")
post_op = _mhc("post_op", _X | _Y | _H_POST | _H_RES, _X, "mix")
rmsnorm = _mhc(
    "rmsnorm",
    {"x": "BTC"},
    _Y,
    "rmsnorm",
    odd_sizes=({"T": 0}, {"C": 0}, {"C": 700}),
    too_large=None,
).with_options(eps=0.1)  # With a tiny eps the norm of y is constant, which leaves nothing to test.

# The fused ops take these kernels through the whole suite.
sinkhorn_knopp = _mhc("sinkhorn_knopp", {"logits": "BTSS"}, _H_RES, "sinkhorn")
stream_mix = _mhc("stream_mix", _X | _H_RES, _X, "mix")
MHC_PARTS = (
    sinkhorn_knopp,
    stream_mix,
    _mhc("stream_aggregate", _X | {"h_pre": "BTS"}, _Y, "mix"),
    _mhc("stream_distribute", _Y | _H_POST, _X, "mix"),
)

STATELESS = (mm8, rope, pre_op, post_op, rmsnorm)
OPS = (wkv7, wkv7_step, wkv7_step_pooled, *EARLIER_GENERATIONS, *DELTA_RULES, *STATELESS)
EVERY_FUNCTION = (*OPS, *MHC_PARTS)
RECURRENCES = (*(op for op in OPS if op.step is not None), kda)
POOLED = tuple(op for op in OPS if "slots" in op.inputs)
