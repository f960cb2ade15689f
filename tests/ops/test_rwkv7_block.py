"""The fused steps of an RWKV-7 block."""

import jax
import numpy as np
import pytest
import rwkv7_block_cases
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from rwkv7_block_cases import (
    factored_output,
    gates,
    one_mix,
    output,
    products,
    six_mixes,
    three_mixes,
)

from jax_rwkv._binding import extension
from jax_rwkv.ops.rwkv7_block import cuda

from . import harness, test_transformations as transformations
from .harness import check, implementations


def ops(*chosen):
    return pytest.mark.parametrize("op", chosen, ids=lambda op: op.name)


kernels = implementations("cuda")


@pytest.fixture(autouse=True)
def long_stretches(monkeypatch):
    """As in a large call. The models' tests have the short ones."""
    monkeypatch.setattr(cuda, "CHANNELS_AT_ONCE", 2**10)


@ops(*rwkv7_block_cases.WALKS)
@implementations("xla")
def test_the_definitions(op, implementation):
    check(op, implementation, op.make())


@pytest.mark.sanitize
@kernels
@ops(*rwkv7_block_cases.WALKS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_kernels(op, implementation, dtype):
    without = op.optional if dtype == "float16" else ()
    check(op, implementation, op.make(dtype, wide=dtype == "bfloat16", without=without))


@pytest.mark.sanitize
@kernels
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (six_mixes, {"T": 1, "C": 4096}),
        (three_mixes, {"B": 1, "T": 3, "C": 8192}),
        (one_mix, {"B": 1, "T": 2, "C": 4104}),
        (three_mixes, {"B": 1, "T": 2, "C": 2560}),
        (one_mix, {"T": 3, "C": 8}),
        (gates, {"T": 1, "H": 5, "N": 128}),
        (output, {"T": 2, "H": 131, "N": 4}),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_the_extreme_sizes(op, implementation, sizes):
    check(op, implementation, op.make("bfloat16", **sizes))


@implementations("cuda", "xla")
@ops(three_mixes, one_mix)
@pytest.mark.parametrize("real", [slice(0), slice(3), slice(40, 45), slice(0, None, 69)], ids=str)
def test_the_shift_skips_long_padding_whatever_it_holds(op, implementation, real):
    arguments = op.make()
    arguments["mask"][0] = False
    arguments["mask"][0, real] = True
    arguments["reset"] &= arguments["mask"]
    arguments["x"][~arguments["mask"]] = np.nan
    check(op, implementation, arguments)


@implementations("cuda", "xla")
@ops(three_mixes, one_mix)
def test_the_stream_and_its_cotangent_keep_twice_the_digits_of_bfloat16(op, implementation):
    arguments = op.make("bfloat16", wide=True)
    arguments["update"] /= 256

    def only_the_stream(carried, x, *others):
        for cotangent in (carried, *others):
            cotangent[...] = 0

    cotangents, (outputs, gradients) = harness.expect(op, arguments, edit=only_the_stream)
    (_, x, *_), actual = harness.run(op, implementation, arguments, cotangents)
    harness.assert_close(x, outputs[1], 2**-16, "the stream")
    harness.assert_close(actual["x"], gradients["x"], 2**-16, "its cotangent")


@implementations("cuda", "xla")
def test_a_key_of_zeros_has_a_finite_gradient(implementation):
    arguments = gates.make()
    arguments["k"][0, 3] = 0
    check(gates, implementation, arguments)


@pytest.fixture
def hopper(monkeypatch):
    """The emulated card is small, so that a block takes several tiles."""
    if not extension.has_hopper():
        pytest.skip("needs sm_90")
    monkeypatch.setenv("EMULATOR_MULTIPROCESSORS", "4")


@pytest.mark.sanitize
@kernels
@pytest.mark.parametrize(
    ("sizes", "wide"),
    [
        ({}, True),
        ({"B": 3, "T": 131, "H": 4, "C": 256, "I": 200}, False),
        pytest.param({"B": 1, "T": 900, "H": 40, "C": 2560, "I": 480}, True, marks=pytest.mark.gpu),
    ],
    ids=["small", "several tiles", "large"],
)
def test_the_gate_from_its_factors(implementation, hopper, sizes, wide):
    check(factored_output, implementation, factored_output.make("bfloat16", wide=wide, **sizes))


@pytest.mark.sanitize
@kernels
def test_the_gate_from_its_factors_under_vmap(implementation, hopper):
    def row_by_row(arguments):
        shared = {name: arguments.pop(name) for name in factored_output.parameters}
        function = harness.bind(factored_output, implementation)
        rows = {name: x[:, None] for name, x in arguments.items()}
        return [jax.vmap(lambda row: function(row | shared)[0][0])(rows)]

    arguments = factored_output.make("bfloat16", wide=True, B=3, T=130)
    harness.check_function(factored_output, implementation, row_by_row, arguments)


@kernels
def test_a_nan_among_the_factors_shows_in_its_token_alone(implementation, hopper):
    arguments = factored_output.make("bfloat16", wide=True)
    arguments["hidden"][1, -1, 70] = np.nan
    check(factored_output, implementation, arguments)


@kernels
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float16", {}), ("bfloat16", {"I": 12}), ("bfloat16", {"H": 3, "C": 192})],
)
def test_other_gates_are_read_from_memory(implementation, dtype, sizes):
    arguments = factored_output.make(dtype, **sizes)
    function = harness.bind(factored_output, implementation)
    compiled = harness.compile_for(function, arguments, targets=output.targets[:1])
    expected, _ = factored_output.oracle(**harness.widen(arguments))
    harness.assert_outputs(factored_output, dtype, compiled(arguments), expected)


@pytest.mark.sanitize
@kernels
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float32", {}), ("bfloat16", {"I": 4200}), ("float16", {"B": 1, "I": 530, "O": 600})],
)
def test_thin_products(implementation, dtype, sizes):
    check(products, implementation, products.make(dtype, **sizes))


@kernels
def test_other_products_are_left_to_xla(implementation):
    arguments = products.make(O=12)
    outputs = jax.jit(harness.bind(products, implementation))(arguments)
    expected, _ = products.oracle(**harness.widen(arguments))
    harness.assert_outputs(products, "float32", outputs, expected)


@pytest.mark.parametrize(
    ("op", "sizes", "reason"),
    [
        (one_mix, {"C": 12}, "norm_and_mix.* multiples of 8 up to 8192; got 12"),
        (one_mix, {"C": 8200}, "norm_and_mix.* multiples of 8 up to 8192; got 8200"),
        (gates, {"N": 12}, "gates.* head sizes 4, 8, 16, 32, 64, 128; got 12"),
        (output, {"N": 2}, "output.* head sizes 4, 8, 16, 32, 64, 128; got 2"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
@pytest.mark.parametrize("asked", [None, "cuda"])
def test_other_sizes_warn_on_a_gpu(op, sizes, reason, install, asked):
    install(["90"])
    arguments = op.make(T=2, **sizes)
    function = jax.jit(harness.bind(op, asked))
    with pytest.warns(RuntimeWarning, match=reason):
        function.trace(arguments).lower(lowering_platforms=("cuda",))
    harness.assert_outputs(
        op, "float32", function(arguments), op.oracle(**harness.widen(arguments))[0]
    )


def test_split_channels_warn_on_a_gpu(install):
    install(["90"])
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    arguments = one_mix.make(T=2, without=one_mix.optional)
    split = NamedSharding(mesh, PartitionSpec(None, None, "model"))
    arguments["x"] = jax.device_put(arguments["x"], split)
    arguments["carried"] = jax.device_put(arguments["carried"], split.update(spec=split.spec[1:]))
    with jax.set_mesh(mesh), pytest.warns(RuntimeWarning, match="got C on 'model'"):
        jax.jit(harness.bind(one_mix, None)).trace(arguments).lower(lowering_platforms=("cuda",))


@kernels
@pytest.mark.parametrize(
    ("op", "dtype", "time", "names"),
    [
        (one_mix, "float32", 3, one_mix.parameters),
        (gates, "float32", 3, gates.parameters),
        (factored_output, "bfloat16", 70, ["scale", "bias"]),
        (factored_output, "bfloat16", 70, ["matrix"]),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_vmap_over_the_parameters(op, implementation, dtype, time, names):
    arguments, *others = (op.make(dtype, T=time, seed=seed) for seed in range(3))
    members = [arguments | {name: other[name] for name in names} for other in others]
    stacked = {name: np.stack([x[name] for x in members]) for name in names}
    function = harness.bind(op, implementation)
    outputs = jax.jit(jax.vmap(lambda own: function(arguments | own)))(stacked)
    for index, member in enumerate(members):
        expected, _ = op.oracle(**harness.widen(member))
        harness.assert_outputs(op, dtype, [x[index] for x in outputs], expected)


@kernels
@ops(one_mix, gates, output)
def test_second_derivatives(op, implementation):
    transformations.test_second_derivatives(op, implementation, "reverse")


@kernels
@ops(three_mixes, gates)
def test_under_shard_map(op, implementation):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("B",), axis_types=(AxisType.Auto,))
    rows = {name: PartitionSpec("B" if "B" in axes else None) for name, axes in op.inputs.items()}
    function = harness.bind(op, implementation)
    split = jax.shard_map(function, mesh=mesh, in_specs=(rows,), out_specs=PartitionSpec("B"))
    harness.check_function(op, implementation, split, op.make(T=3))


@kernels
@ops(one_mix, gates, output)
@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_rows_and_heads_are_not_gathered(op, implementation, mode):
    check_not_gathered(op, implementation, mode, op.make(T=3, H=2))


def check_not_gathered(op, implementation, mode, arguments):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((2, 2), ("B", "H"), axis_types=(mode, mode))

    def place(x, axes):
        spec = PartitionSpec(*(axis if axis in "BH" else None for axis in axes))
        return jax.device_put(x, NamedSharding(mesh, spec))

    cotangents, expected = harness.expect(op, arguments)
    inputs = (
        {name: place(x, op.inputs[name]) for name, x in arguments.items()},
        list(map(place, cotangents, op.outputs.values())),
    )
    function = harness.with_gradients(harness.bind(op, implementation))
    with jax.set_mesh(mesh):
        compiled = harness.compile_for(function, *inputs, targets=op.targets)
        harness.assert_results(op, harness.dtype_of(arguments), compiled(*inputs), expected)
    assert "all-gather" not in compiled.as_text()
