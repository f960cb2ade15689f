"""A sequence split across devices, against the float64 loop over the whole of it."""

import functools
import math
import re

import cases
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from selection import binding_on_cuda, on_cuda, sample

from jax_rwkv import parallel

from . import harness
from .harness import implementations

PIECE = 17
SIZES = {"B": 4, "T": 4 * PIECE, "H": 2, "N": 16}
COLLECTIVE = r"= (.*?) (all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter)\S*\("
OPS = {"seven": cases.wkv7, "six": cases.wkv6, "delta": cases.gated_deltanet}
pytestmark = [pytest.mark.parametrize("op", OPS.values(), ids=OPS), sample(op=cases.wkv6), on_cuda]


def in_parallel(op):
    return functools.partial(getattr(parallel, op.function.__name__), **op.options)


def tokens_of(op):
    return [name for name, axes in op.inputs.items() if axes.startswith("BTH")]


def make_mesh(implementation, pieces=4, heads=2, kind=AxisType.Auto):
    devices = jax.devices() if implementation == "cuda" else jax.devices("cpu")
    shape = (pieces, heads) if len(devices) >= pieces * heads else (1, 1)
    return jax.make_mesh(
        shape, ("time", "heads"), (kind, kind), devices=devices[: math.prod(shape)]
    )


def spec_of(axes, mesh_axes=("time", "heads")):
    named = dict(zip("TH", mesh_axes, strict=False))
    return PartitionSpec(*map(named.get, axes))


def in_pieces(op, implementation, mesh, names, manual=("time", "heads"), **options):
    return jax.shard_map(
        lambda x: in_parallel(op)(**x, implementation=implementation),
        mesh=mesh,
        in_specs=({name: spec_of(op.inputs[name], manual) for name in names},),
        out_specs=tuple(spec_of(axes, manual) for axes in op.outputs.values()),
        axis_names=set(manual),
        **options,
    )


_compiled = {}


def run(op, implementation, arguments, cotangents, mesh=None, **options):
    """(outputs, gradients), and the compiled program. Equal shapes compile once."""
    mesh = mesh or make_mesh(implementation)
    specs = {name: spec_of(op.inputs[name]) for name in arguments}
    specs = (specs, [spec_of(axes) for axes in op.outputs.values()])
    placed = jax.device_put(
        (arguments, cotangents), jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    )
    key = (op, implementation, mesh, str(jax.tree.map(jax.typeof, placed)), str(options))
    with jax.set_mesh(mesh):
        if key not in _compiled:
            function = in_pieces(op, implementation, mesh, arguments, **options)
            targets = harness.targets_of(op, implementation) if arguments["k"].size else ()
            _compiled[key] = harness.compile_for(
                harness.with_gradients(function), *placed, targets=targets
            )
        return jax.device_get(_compiled[key](*placed)), _compiled[key]


def check(op, implementation, arguments, ill_conditioned=(), **options):
    cotangents, expected = harness.expect(op, arguments)
    actual, compiled = run(op, implementation, arguments, cotangents, **options)
    harness.assert_results(op, harness.dtype_of(arguments), actual, expected, ill_conditioned)
    assert [x.dtype for x in actual[0]] == [x.dtype for x in cotangents]
    return actual, compiled


def weak_decay(arguments):
    """With the usual decay, little of a state would outlast one piece."""
    arguments["log_decay"] = np.maximum(arguments["log_decay"], -1) / 20


def edges(arguments):
    weak_decay(arguments)
    mask, reset = arguments["mask"], arguments["reset"]
    reset[:3] = False
    mask[1, PIECE : 2 * PIECE], reset[1, PIECE + 3] = False, True  # A piece of nothing but padding.
    mask[2], reset[2, [PIECE, 3 * PIECE - 1]] = True, True  # A piece's first and last token.
    for name in ("r", "q", "log_decay", "k", "v", "a", "b", "beta"):
        if name in arguments:
            arguments[name][~mask] = np.nan


@implementations("cuda", "xla")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@binding_on_cuda(dtype="bfloat16")
def test_state_mask_and_reset(op, implementation, dtype):
    arguments = op.make(dtype, edit=edges, **SIZES)
    ((y, _), gradients), _ = check(op, implementation, arguments)
    for x in (y, *map(gradients.get, tokens_of(op))):
        np.testing.assert_array_equal(harness.widen(x)[~arguments["mask"]], 0)


@implementations("cuda", "xla")
def test_a_state_of_nan_is_cleared_or_left_alone(op, implementation):
    arguments = op.make(edit=edges, **SIZES)
    arguments["state"][:2, :, 3, 5] = np.nan
    arguments["mask"][0] = False
    arguments["mask"][1, : 2 * PIECE + 2] = np.arange(2 * PIECE + 2) > 2 * PIECE
    arguments["reset"][1, 2 * PIECE + 1] = True
    for name in tokens_of(op):
        arguments[name][1, 2 * PIECE + 1] = -0.1
    check(op, implementation, arguments)


@implementations("xla")
def test_nan_stays_in_a_document_that_spans_devices(op, implementation):
    arguments = op.make(edit=weak_decay, **SIZES)
    start, end = PIECE - 2, 3 * PIECE + 2
    arguments["mask"][:], arguments["reset"][:] = True, False
    arguments["reset"][:, [start, end]] = True
    cotangents, ((y, final), gradients) = harness.expect(op, arguments)
    arguments["log_decay"][0, PIECE + 4] = arguments["v"][1, start] = np.nan
    ((actual_y, actual_final), actual), _ = run(op, implementation, arguments, cotangents)
    assert np.isnan(actual_y[:2, 2 * PIECE : end]).all()
    others = np.r_[:start, end : SIZES["T"]]
    harness.assert_outputs(
        op, "float32", (actual_y[:, others], actual_final), (y[:, others], final)
    )
    for name in tokens_of(op):
        harness.assert_close(actual[name][:, others], gradients[name][:, others], 2e-4, name)


@implementations("cuda", "xla")
def test_strong_decay_at_the_edges_of_pieces(op, implementation):
    arguments = op.make(edit=weak_decay, **SIZES)
    arguments["log_decay"][:, [0, PIECE - 1, 2 * PIECE], ..., ::2] = -np.inf
    arguments["log_decay"][:, 3 * PIECE, ..., 1::4] = -100
    check(op, implementation, arguments)


@implementations("cuda")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_long_memory_in_16_bits_across_8_devices(op, implementation, dtype):
    def edit(arguments):
        arguments["log_decay"] = np.maximum(arguments["log_decay"], -1) / 200

    arguments = op.make(dtype, wide=True, without=["mask", "reset"], edit=edit, B=1, T=512, H=1)
    check(op, implementation, arguments, mesh=make_mesh(implementation, 8, 1))


@implementations("cuda")
def test_one_key_repeated(op, implementation):
    def edit(arguments):
        arguments["log_decay"][:] = -0.01
        arguments["k"][:] = arguments["k"][:, :1]
        if "beta" in arguments:
            arguments["beta"][:] = 0.97
        if "a" in arguments:
            arguments["a"][:] = arguments["a"][:, :1]
            arguments["b"] = -0.97 * arguments["a"]

    arguments = op.make(
        "bfloat16", wide=True, without=["mask", "reset"], edit=edit, B=1, T=512, H=1
    )
    check(op, implementation, arguments, ["a", "b"], mesh=make_mesh(implementation, 8, 1))


@implementations("cuda")
def test_a_shared_state_on_three_devices_without_check_vma(op, implementation):
    arguments = op.make(without=["mask"], edit=weak_decay, **SIZES | {"T": 3})
    arguments["state"] = arguments["state"][:1]
    check(op, implementation, arguments, mesh=make_mesh(implementation, 3), check_vma=False)


@implementations("cuda")
@binding_on_cuda
def test_heads_may_stay_explicit(op, implementation):
    mesh = make_mesh(implementation, kind=AxisType.Explicit)
    check(op, implementation, op.make(edit=weak_decay, **SIZES), mesh=mesh, manual=("time",))


@implementations("xla")
@sample(op=cases.gated_deltanet)
def test_no_tokens(op, implementation):
    check(op, implementation, op.make(**SIZES | {"T": 0}))


@implementations("cuda")
def test_only_states_travel_and_no_kernel_waits_for_one(op, implementation):
    mesh = make_mesh(implementation, 8, 1)
    if mesh.size == 1:
        pytest.skip("needs 8 devices")

    def traffic(time):
        arguments = op.make(without=op.optional, edit=weak_decay, B=1, T=time, H=1, R=1, N=8)
        _, compiled = check(op, implementation, arguments, mesh=mesh)
        return sorted(re.findall(COLLECTIVE, compiled.as_text())), arguments

    (short, _), (long, arguments) = traffic(8), traffic(8 * 24)
    assert short == long
    assert {kind for _, kind in long} == {"collective-permute", "all-reduce"}
    shapes = [shape for types, _ in long for shape in re.findall(r"\[([\d,]+)\]", types)]
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == 8 * 8

    # In a relay, a kernel would take what an earlier device sent.
    with jax.set_mesh(mesh):
        (mapped,) = jax.make_jaxpr(in_pieces(op, implementation, mesh, arguments))(arguments).eqns
    steps = [str(equation) for equation in mapped.params["jaxpr"].eqns]
    kernels = [i for i, step in enumerate(steps) if re.search("_sequence|jax_rwkv", step)]
    assert max(kernels) < min(i for i, step in enumerate(steps) if "ppermute" in step)


@implementations("xla")
def test_bad_calls(op, implementation):
    function, arguments = in_parallel(op), op.make(**SIZES)
    with pytest.raises(
        ValueError, match=rf"parallel.{op.function.__name__}: .* 'time'.*inside jax.shard_map"
    ):
        function(**arguments)

    def trace(state):
        with_state = arguments | {"state": state}
        return jax.eval_shape(in_pieces(op, None, make_mesh(implementation), arguments), with_state)

    with pytest.raises(ValueError, match=r"state must be \[B, H, ., .\] = \(4, ., 16, 16\)"):
        trace(arguments["state"][:2])

    def with_a_state_for_each(states):
        return function(**arguments | {"state": states[0]})[0]

    specs = {"in_specs": PartitionSpec("time"), "out_specs": PartitionSpec(None, "time")}
    mapped = jax.shard_map(with_a_state_for_each, mesh=make_mesh(implementation), **specs)
    with pytest.raises(ValueError, match="must be the same on all devices along 'time'"):
        jax.eval_shape(mapped, np.stack([arguments["state"]] * 4))


@implementations("xla")
def test_it_lowers_for_a_tpu(op, implementation):
    arguments, mesh = op.make(**SIZES | {"T": 8}), make_mesh(implementation)
    traced = jax.jit(in_pieces(op, None, mesh, arguments)).trace(arguments)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0
