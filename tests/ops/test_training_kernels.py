"""AdamW, the gradients' norm and the embedding, against loops in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

from jax_rwkv.ops import adamw
from jax_rwkv.ops.embedding import embed

from .harness import assert_close, compile_for

BOTH = pytest.mark.parametrize(
    "implementation", [pytest.param("cuda", marks=pytest.mark.sanitize), "xla"]
)
SETTINGS = adamw.Settings(0.9, 0.99, 1e-18, weight_decay=0.5, rate_multiplier=2.0)
STEP = adamw.Step(1.0, gradient_scale=0.5, first_correction=3.0, second_correction=7.0, rate=1e-3)
# The dtypes of a gradient, a value and its rest.
KINDS = [
    ("float32", "float32", None),
    ("bfloat16", "bfloat16", "int16"),
    ("float32", "bfloat16", "int16"),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "float16", "float32"),
]


def targets(implementation, name):
    return [f"jax_rwkv_{name}"] if implementation == "cuda" else []


def wide(x):
    return np.asarray(x).astype(np.float64)


def stored(value, dtype, rest):
    if rest == "int16":
        return adamw.split(value)
    rounded = value.astype(jnp.dtype(dtype))
    return rounded, rest and value - rounded.astype(np.float32)


def whole(parameter):
    value, rest = wide(parameter.value), parameter.rest
    if rest is not None and rest.dtype == np.int16:
        return wide(adamw.join(parameter.value, rest))
    return value if rest is None else value + wide(rest)


@BOTH
def test_each_kind_of_parameter_takes_adamws_step_or_none(implementation):
    rng, gradients, before = np.random.default_rng(0), [], []
    for gradient_dtype, *kind in KINDS:
        for shape in [(3, 2803), (1,)] if kind[0] == "bfloat16" else [(3, 2803)]:
            gradient, first, second, value = rng.normal(size=(4, *shape)).astype(np.float32)
            gradients.append(gradient.astype(jnp.dtype(gradient_dtype)))
            before.append(adamw.Parameter(first, 0.1 + second**2, *stored(value, *kind)))
    update = partial(adamw.update, settings=[SETTINGS] * len(before), implementation=implementation)
    update = compile_for(update, STEP, gradients, before, targets=targets(implementation, "adamw"))

    for gradient, old, new in zip(gradients, before, update(STEP, gradients, before), strict=True):
        first = 0.9 * wide(old.first) + 0.1 * wide(gradient) / 2
        second = 0.99 * wide(old.second) + 0.01 * (wide(gradient) / 2) ** 2
        value = whole(old) - 2e-3 * (3 * first / np.sqrt(7 * second) + 0.5 * whole(old))
        for actual, expected in ((new.first, first), (new.second, second), (whole(new), value)):
            np.testing.assert_allclose(actual, expected, 3e-7, 1e-7)
        half_a_unit = float(jnp.finfo(new.value.dtype).eps) / 2
        np.testing.assert_allclose(wide(new.value), value, half_a_unit + 3e-7, 1e-7)
    unchanged = update(STEP._replace(is_taken=0.0), gradients, before)
    jax.tree.map(np.testing.assert_array_equal, unchanged, before)
    for new in update(STEP._replace(rate=np.nan), gradients, before):
        assert np.isnan(wide(new.value)).all()


def test_a_float32_comes_back_from_its_halves_bit_for_bit():
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low).view(np.float32)
    value, rest = adamw.split(x)
    is_nan, is_tie = np.isnan(x), low == 0x8000
    assert (np.isnan(wide(value)) == is_nan).all()
    assert np.asarray(adamw.join(value, rest))[~is_nan].tobytes() == x[~is_nan].tobytes()
    nearest = ~is_nan & ~is_tie
    assert np.asarray(value)[nearest].tobytes() == x[nearest].astype(jnp.bfloat16).tobytes()


@BOTH
def test_the_norm_of_more_arrays_than_a_launch_takes(implementation):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(np.float32) for size in (*[5] * 65, (), 0, 8193)]
    arrays += [rng.normal(size=(3, 5463)).astype(dtype) for dtype in (jnp.bfloat16, np.float16)]
    norm = partial(adamw.norm, implementation=implementation)
    norm = compile_for(norm, arrays, targets=targets(implementation, "sum_squares"))
    expected = np.sqrt(sum((wide(x) ** 2).sum() for x in arrays))
    assert float(norm(arrays)) == pytest.approx(expected, rel=1e-6)


def embedding_case(width=8, dtype="float32"):
    rng = np.random.default_rng(0)
    table, slopes = (rng.normal(size=(*rows, width)) for rows in ((12,), (4, 9)))
    ids = rng.choice([0, 3, 3, 3, 4, 11, -1, 12], (4, 9))
    return table.astype(jnp.dtype(dtype)), ids, slopes.astype(jnp.dtype(dtype))


def rows_and_gradient(table, ids, slopes, implementation="cuda"):
    rows, pull_back = jax.vjp(lambda x: embed(x, ids, implementation=implementation), table)
    return rows, pull_back(slopes)[0]


def summed(table, ids, slopes):
    sums = np.zeros(table.shape)
    for place in np.ndindex(ids.shape):
        if 0 <= ids[place] < len(table):
            sums[ids[place]] += wide(slopes[place])
    return sums


@BOTH
@pytest.mark.parametrize(("width", "dtype"), [(1028, "float32"), (7, "bfloat16")])
def test_an_embeddings_rows_and_gradient(implementation, width, dtype):
    table, ids, _ = case = embedding_case(width, dtype)
    function = partial(rows_and_gradient, implementation=implementation)
    handlers = targets(implementation, "embedding_gradient")
    rows, gradient = compile_for(function, *case, targets=handlers)(*case)
    expected = np.concatenate([wide(table), np.full((1, width), np.nan)])[ids]
    np.testing.assert_array_equal(wide(rows), expected)
    assert_close(gradient, summed(*case), 1e-6 if dtype == "float32" else 6e-3, "gradient")


def test_an_embedding_under_vmap_and_forward_mode():
    table, ids, slopes = embedding_case()

    @jax.jit
    def results(table):
        own = jax.vmap(lambda ids: rows_and_gradient(table, ids, slopes[0])[1])(ids)
        rows = jax.vmap(partial(embed, implementation="cuda"), (None, 0))
        (shared,) = jax.vjp(lambda x: rows(x, ids), table)[1](slopes)
        return own, shared, jax.jvp(lambda x: rows(x, ids % 12), [table], [2 * table])[1]

    own, shared, change = results(table)
    assert_close(own, np.stack([summed(table, row, slopes[0]) for row in ids]), 1e-6, "each")
    assert_close(shared, summed(table, ids, slopes), 1e-6, "shared")
    np.testing.assert_array_equal(change, 2 * table[ids % 12])


@pytest.mark.skipif(len(jax.devices()) < 8, reason="needs 8 devices")
def test_an_embeddings_gradient_is_summed_over_a_mesh_and_not_gathered():
    mesh = jax.make_mesh((4, 2), ("rows", "ids"), (AxisType.Auto,) * 2)
    case, specs = embedding_case(), (P("ids"), P("rows"), P("rows"))
    placed = jax.device_put(case, tuple(NamedSharding(mesh, spec) for spec in specs))
    function = jax.jit(lambda *case: rows_and_gradient(*case)[1], out_shardings=placed[0].sharding)
    compiled = compile_for(function, *placed, targets=["jax_rwkv_embedding_gradient"])
    assert_close(compiled(*placed), summed(*case), 1e-6, "gradient")
    assert "all-gather" not in compiled.as_text()
    assert "all-reduce" in compiled.as_text()
