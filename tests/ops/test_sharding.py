"""Rows and heads split over 8 devices: right values, and no operand gathered."""

import re

import cases
import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from selection import binding_on_cuda, on_own_kernels, sample, unsampled_ops_only

from . import harness
from .harness import bind, implementations
from .meshes import SIZES, assert_nothing_moves, check_sharded, make_mesh, modes, spec_of


def name_of(op):
    return op.name


def sums_of(op):
    """The gradient of a parameter is a sum over all rows."""
    return ["all-reduce"] if op.parameters else []


@modes
@implementations("cuda", "xla")
@pytest.mark.parametrize("op", [op for op in cases.OPS if op.sharded], ids=name_of)
@pytest.mark.parametrize("plain", [False, True], ids=["full", "plain"])
@binding_on_cuda(plain=False)
@sample(plain=False)
def test_rows_and_heads(op, implementation, mode, plain):
    arguments = op.make("bfloat16", without=op.optional if plain else (), **SIZES)
    text = check_sharded(op, implementation, mode, arguments, op.sharded)
    assert_nothing_moves(text, allowed=sums_of(op))


@modes
@implementations("cuda", "xla")
@binding_on_cuda
@on_own_kernels
def test_a_replicated_state_sums_its_gradient_across_devices(recurrence, implementation, mode):
    arguments = recurrence.make(without=["mask", "reset"], **SIZES | {"N": 8})
    arguments["state"] = arguments["state"][:1]
    text = check_sharded(recurrence, implementation, mode, arguments, "B", replicated=["state"])
    assert_nothing_moves(text, allowed=["all-reduce"])


@implementations("cuda", "xla")
@binding_on_cuda
@unsampled_ops_only
def test_a_scan_carries_the_state_under_shard_map(recurrence, implementation):
    def in_two_pieces(arguments):
        def advance(state, piece):
            return bind(recurrence, implementation)(arguments | piece | {"state": state})[::-1]

        pieces = {
            name: jax.numpy.stack(jax.numpy.split(x, 2, axis=1))
            for name, x in arguments.items()
            if "T" in recurrence.inputs[name]
        }
        state, y = jax.lax.scan(advance, arguments["state"], pieces)
        return jax.numpy.concatenate(list(y), axis=1), state

    arguments = recurrence.make(**SIZES)
    text = check_sharded(recurrence, implementation, "shard_map", arguments, "BHC", in_two_pieces)
    assert_nothing_moves(text, allowed=sums_of(recurrence))


@modes
@implementations("cuda", "xla")
@binding_on_cuda
def test_a_pool_split_by_heads(pooled, implementation, mode):
    text = check_sharded(pooled, implementation, mode, pooled.make(**SIZES), "HC")
    assert_nothing_moves(text)


@implementations("cuda")
@binding_on_cuda
@on_own_kernels
def test_a_donated_pool_split_by_heads_stays_in_place(pooled, implementation):
    """With the shardings given to `jit` alone, so that no array's type names the mesh."""
    arguments, mesh = pooled.make(**SIZES | {"P": 256}), make_mesh(implementation, "auto")
    expected, _ = pooled.oracle(**harness.widen(arguments))
    shardings = {
        name: NamedSharding(mesh, spec_of(pooled.inputs[name], "HC")) for name in arguments
    }
    step = jax.jit(
        lambda pool, rest: bind(pooled, implementation)(rest | {"state": pool}),
        in_shardings=(shardings.pop("state"), shardings),
        donate_argnums=0,
    )
    pool = arguments.pop("state")
    compiled = step.lower(pool, arguments).compile()
    assert_nothing_moves(compiled.as_text())
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes // mesh.shape["heads"]
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 4
    harness.assert_outputs(pooled, "float32", compiled(pool, arguments), expected)


@modes
@implementations("cuda", "xla")
@pytest.mark.parametrize("op", [*cases.STATELESS, *cases.MHC_PARTS], ids=name_of)
@binding_on_cuda
def test_tokens(op, implementation, mode):
    split = {"B": "rows", "T": "heads"}
    text = check_sharded(op, implementation, mode, op.make("bfloat16", **SIZES), split)
    assert_nothing_moves(text, allowed=sums_of(op))


@implementations("cuda")
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@on_own_kernels
def test_any_other_axis_gives_right_values_or_says_what_to_do(any_op, implementation, mode):
    op, arguments = (
        any_op,
        any_op.make(**SIZES | {"N": 8} | ({"P": 8} if "P" in any_op.sizes else {})),
    )
    coupled = set("".join(op.inputs.values())) & set("NISC") - set(op.sharded)
    splits = [{axis: "heads"} for axis in sorted(coupled)]
    if "slots" in arguments:
        splits.append({"P": "rows", "B": "heads"})
    # Operands that disagree: all but the first are split by rows.
    for split, whole in [*((split, ()) for split in splits), ("B", list(op.inputs)[:1])]:
        try:
            check_sharded(
                op, implementation, mode, arguments, split, replicated=whole, as_asked=False
            )
        except ValueError as error:
            if mode == "auto" or not re.search(r"be sharded; .*jax\.sharding\.reshard", str(error)):
                raise


def split_in_time(op, mesh):
    arguments = op.make(without=op.optional, **SIZES)
    specs = {
        name: PartitionSpec() if name in op.parameters else PartitionSpec(None, "rows")
        for name in arguments
    }
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return arguments, jax.device_put(arguments, shardings)


@implementations("cuda")
@binding_on_cuda
@unsampled_ops_only
def test_time_split_in_auto_mode_is_gathered(recurrence, implementation):
    arguments, placed = split_in_time(recurrence, make_mesh(implementation, "auto"))
    expected, _ = recurrence.oracle(**harness.widen(arguments))
    actual = jax.jit(bind(recurrence, implementation))(placed)
    harness.assert_outputs(recurrence, "float32", actual, expected)


@implementations("xla")
@unsampled_ops_only
def test_time_split_in_explicit_mode_is_refused(recurrence, implementation):
    _, placed = split_in_time(recurrence, make_mesh(implementation, "explicit"))
    with pytest.raises(ValueError, match=r"only B and [HC] may be sharded.*jax\.sharding\.reshard"):
        bind(recurrence, implementation)(placed)
