"""cross_entropy against a float64 loop over the rows, alone and under each transformation."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

from jax_rwkv import cross_entropy

from .harness import assert_close, compile_for

PENALTY = 0.05  # Large enough for a wrong one to show.
BOUNDS = {"float32": 1e-5, "bfloat16": 6e-3, "float16": 6e-3}


def oracle(features, kernel, targets, weights, penalty=PENALTY):
    """The loss, and its gradients for the features, the kernel and the weights."""
    features, kernel, weights = (np.asarray(x, np.float64) for x in (features, kernel, weights))
    scored = np.asarray(targets) >= 0
    total = weights[scored].sum()
    d_features, d_kernel, losses = map(np.zeros_like, (features, kernel, weights))
    for row in filter(scored.__getitem__, np.ndindex(scored.shape)):
        logits = features[row] @ kernel
        log_chances = logits - np.logaddexp.reduce(logits)
        losses[row] = -log_chances[targets[row]]
        slope = np.exp(log_chances)
        slope[targets[row]] -= 1
        slope[logits.argmax()] += penalty * logits.max()
        d_features[row] = kernel @ slope * weights[row] / total
        d_kernel += np.outer(features[row], slope) * weights[row] / total
    loss = (losses * weights).sum() / total
    return loss, (d_features, d_kernel, scored * (losses - loss) / total)


def make(rows=(3, 7), width=16, vocabulary=40, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    features, kernel = rng.normal(size=(*rows, width)), rng.normal(0, 0.5, (width, vocabulary))
    targets = np.asarray(rng.integers(0, vocabulary, rows))
    weights = np.asarray(rng.uniform(0, 2, rows), np.float32)
    if targets.size > 2:
        targets.flat[1], weights.flat[2] = -1, 0
    return features.astype(jnp.dtype(dtype)), kernel.astype(jnp.dtype(dtype)), targets, weights


def with_gradients(function=None, **options):
    function = function or partial(cross_entropy, max_logit_penalty=PENALTY, **options)
    return jax.jit(jax.value_and_grad(function, (0, 1, 3)))


def check(actual, expected, dtype="float32"):
    assert actual[0].dtype == np.float32
    assert float(actual[0]) == pytest.approx(expected[0], rel=1e-5)
    for name, x, y in zip(("features", "kernel", "weights"), actual[1], expected[1], strict=True):
        assert_close(x, y, BOUNDS[dtype], name)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("implementation", ["cuda", "xla", "reference"])
def test_the_value_and_every_gradient(implementation, dtype):
    arguments = make(dtype=dtype)
    check(with_gradients(implementation=implementation)(*arguments), oracle(*arguments), dtype)


@pytest.mark.parametrize("rows", [(), (9,), (9, 1), (2, 3, 2)])
def test_any_leading_axes_and_no_weights(rows):
    features, kernel, targets, _ = make(rows)
    loss, (d_features, *_) = oracle(features, kernel, targets, np.ones(rows), penalty=0)
    actual, gradient = jax.jit(jax.value_and_grad(cross_entropy))(features, kernel, targets)
    assert float(actual) == pytest.approx(loss, rel=1e-5)
    assert_close(gradient, d_features, 1e-5, "features")


@pytest.mark.sanitize
@pytest.mark.parametrize(("vocabulary", "dtype"), [(50_004, "bfloat16"), (12_301, "float32")])
def test_the_kernel_on_rows_that_its_registers_do_not_hold(vocabulary, dtype):
    features, kernel, targets, weights = make((4,), 4, vocabulary, dtype)
    targets[0] = vocabulary - 1
    arguments = features, kernel, targets, weights
    expected, handlers = oracle(*arguments), ["jax_rwkv_cross_entropy"]
    function = compile_for(with_gradients(implementation="cuda"), *arguments, targets=handlers)
    check(function(*arguments), expected, dtype)
    value = cross_entropy(*arguments, implementation="cuda")
    assert float(value) == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_huge_logits_and_a_tie_for_the_largest(implementation):
    features, kernel, targets, weights = make()
    features = np.round(features * 300)  # The products are then exact, and so are the ties.
    kernel = np.tile(np.round(kernel[:, :20] * 8) / 8, 2)
    arguments = features, kernel, targets, weights
    check(with_gradients(implementation=implementation)(*arguments), oracle(*arguments))


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_what_counts_and_what_shows_as_nan(implementation):
    features, kernel, targets, weights = make()
    expected = oracle(features, kernel, targets, weights)
    function = with_gradients(implementation=implementation)
    features[targets < 0] = weights[targets < 0] = np.nan
    check(function(features, kernel, targets, weights), expected)
    for nothing in ((0 * targets - 1, weights), (targets, np.zeros_like(weights))):
        loss, (d_features, d_kernel, _) = function(features, kernel, *nothing)
        assert (loss, d_features.any(), d_kernel.any()) == (0, False, False)
    assert np.isnan(function(features, kernel, np.where(targets < 0, -1, 40), weights)[0])
    features[2, 6, 0] = np.nan
    assert np.isnan(function(features, kernel, targets, weights)[0])


def test_no_rows():
    loss, (_, d_kernel, _) = with_gradients()(*make((2, 0)))
    assert (loss, d_kernel.any()) == (0, False)


def test_narrow_ids_and_bool_weights():
    features, kernel, targets, weights = make(vocabulary=300)
    arguments = features, kernel, targets.astype(np.uint8), weights > 1
    assert float(cross_entropy(*arguments)) == pytest.approx(oracle(*arguments)[0], rel=1e-5)


def test_a_scaled_loss_keeps_float16_gradients_from_underflowing():
    features, kernel, targets, weights = make(dtype="float16")
    weights[0] *= 1e-7
    scaled = with_gradients(lambda *xs: 2.0**14 * cross_entropy(*xs, max_logit_penalty=PENALTY))
    actual = scaled(features, kernel, targets, weights)[1][0]
    assert_close(actual[0], 2**14 * oracle(features, kernel, targets, weights)[1][0][0], 6e-3, "x")


@pytest.mark.parametrize("shared_kernel", [True, False])
def test_vmap(shared_kernel):
    rows = [list(make(seed=seed)) for seed in range(2)]
    stacked = [np.stack(x) for x in zip(*rows, strict=True)]
    if shared_kernel:
        stacked[1] = rows[1][1] = rows[0][1]
    function = with_gradients(implementation="cuda")
    results = jax.vmap(function, (0, None if shared_kernel else 0, 0, 0))(*stacked)
    for i, arguments in enumerate(rows):
        check(jax.tree.map(lambda x, i=i: x[i], results), oracle(*arguments))


def test_forward_mode_and_second_derivatives_with_a_traced_penalty():
    features, *rest = make()
    direction = make(seed=1)[0]

    @jax.jit
    def changes(penalty):
        def loss(x):
            return cross_entropy(x, *rest, max_logit_penalty=penalty, implementation="cuda")

        return [jax.jvp(f, [features], [direction])[1] for f in (loss, jax.grad(loss))]

    def gradient(step):
        return oracle(features + step * direction.astype(np.float64), *rest)[1][0]

    slope, curvature = changes(PENALTY)
    assert float(slope) == pytest.approx((gradient(0) * direction).sum(), rel=1e-4)
    assert_close(curvature, (gradient(1e-6) - gradient(-1e-6)) / 2e-6, 1e-4, "curvature")


@pytest.mark.parametrize(("moving", "products"), [((0, 1), 3), ((0,), 2), ((1,), 2)])
def test_a_frozen_operand_costs_no_product(moving, products):
    text = jax.jit(jax.value_and_grad(cross_entropy, moving)).lower(*make()).as_text()
    assert text.count("stablehlo.dot_general") == products


@pytest.mark.parametrize("rows", [(16, 4096), (65536, 1)])
def test_the_logits_are_never_held_whole(rows):
    shapes = ((*rows, 8), "float32"), ((8, 65536), "float32"), (rows, "int32"), (rows, "float32")
    compiled = with_gradients().lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 65536 * 65536 * 4 / 3


@pytest.mark.parametrize(
    ("shape", "rows"), [((12, 9), P("rows", None)), ((4, 32), P(None, "rows"))], ids=["B", "T"]
)
@pytest.mark.parametrize("mode", ["auto", "explicit", "explicit, no context", "shard_map"])
def test_rows_and_vocabulary_split_over_a_mesh(mode, shape, rows):
    kind = AxisType.Explicit if "explicit" in mode else AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("rows", "ids"), (kind, kind), devices=jax.devices("cpu"))
    arguments, function = make(shape), None
    specs = (P(*rows, None), P(None, None if mode == "shard_map" else "ids"), rows, rows)
    if mode == "shard_map":

        @partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P())
        def function(features, kernel, targets, weights):
            own = jnp.where(targets >= 0, weights, 0).sum()
            options = {"max_logit_penalty": PENALTY, "implementation": "cuda"}
            mean = cross_entropy(features, kernel, targets, weights, **options)
            return jax.lax.psum(mean * own, "rows") / jax.lax.psum(own, "rows")

    placed = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(None if mode == "explicit, no context" else mesh):
        compiled = with_gradients(function).lower(*placed).compile()
        results = compiled(*placed)
    check(results, oracle(*arguments))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    for gradient, x in zip(results[1], placed[:2], strict=False):
        assert gradient.sharding.is_equivalent_to(x.sharding, x.ndim)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"kernel": np.zeros((40, 16), np.float32)}, ValueError, r"kernel must be \[C, V\]"),
        ({"kernel": np.zeros((16, 40), np.float16)}, TypeError, "kernel must be float32"),
        ({"features": np.zeros((3, 7, 16))}, TypeError, "features is float64"),
        ({"targets": np.zeros((3, 7), np.float32)}, TypeError, "targets must be integer"),
        ({"targets": np.zeros((3, 8), int)}, ValueError, r"targets must be .* \(3, 7\)"),
        ({"targets": np.full((3, 7), 40)}, ValueError, "targets must be below V = 40; got 40"),
        ({"weights": np.ones(7, np.float32)}, ValueError, r"weights must be .* \(3, 7\)"),
        ({"weights": np.full((3, 7), -1)}, ValueError, "weights must not be negative"),
        ({"max_logit_penalty": -1.0}, ValueError, "max_logit_penalty must be finite"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_a_bad_call_says_what_is_wrong(changed, error, message):
    arguments = dict(zip(("features", "kernel", "targets", "weights"), make(), strict=True))
    with pytest.raises(error, match=f"cross_entropy: {message}"):
        cross_entropy(**arguments | changed)
