"""`jax_rwkv.compat.rwkv_ops` against the native path of the real package, and under Keras."""

import importlib
import importlib.metadata
import inspect
import os

import cases
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from ops.harness import assert_close, compile_for, widen

from jax_rwkv.compat import rwkv_ops as ours

pytestmark = pytest.mark.usefixtures("quick_compilation")

BOUNDS = {"float32": 1e-4, "bfloat16": 6e-3}
B, T, H, N = 3, 5, 2, 8
STREAMS = 4


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    found = [package.version for package in importlib.metadata.distributions(name="rwkv-ops")]
    if found[:1] != ["0.6.1"]:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs rwkv-ops 0.6.1, from the extra `test`; found {found or 'none'}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("KERNEL_TYPE", "native")
        importlib.import_module("setuptools")  # Supplies distutils, which Python 3.12 dropped.
        package = importlib.import_module("rwkv_ops")
    with jax.default_matmul_precision("highest"):  # On a GPU its products would be TF32.
        yield package


def draw(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def raw_inputs(op, dtype="float32", **sizes):
    """The op's typical inputs, with `w` in place of `log_decay`."""
    inputs = op.make(dtype, without=("mask", "reset"), **{"B": B, "T": T, "H": H, "N": N} | sizes)
    return inputs | {"w": np.log(-inputs.pop("log_decay"))}


def rwkv7_inputs(dtype="float32", **sizes):
    inputs = raw_inputs(cases.wkv7, dtype, **sizes)
    return [*(inputs[name] for name in "rwkvab"), inputs["state"]]


def rwkv6_inputs(**sizes):
    inputs = raw_inputs(cases.wkv6, **sizes)
    return [*(inputs[name].reshape(B, -1, H * N) for name in "rkvw"), inputs["u"]]


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (x, reference) in enumerate(pairs):
        assert x.dtype == reference.dtype
        assert_close(x, widen(reference), BOUNDS[x.dtype.name], f"result {index}")


def with_gradients(function):
    def run(*inputs):
        outputs, pull_back = jax.vjp(function, *inputs)
        cotangents = jax.tree.map(lambda x: draw(*x.shape, dtype=x.dtype, seed=1), outputs)
        return outputs, pull_back(cotangents)

    return jax.jit(run)


@pytest.mark.parametrize("name", ours.__all__)
def test_each_name_takes_the_packages_arguments(theirs, name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in found if p.kind != p.KEYWORD_ONLY]

    mine, other = getattr(ours, name), getattr(theirs, name)
    assert parameters(mine) == parameters(other) if callable(other) else mine == other
    if name == "RWKV6_OP":
        assert parameters(mine.__call__) == parameters(other.__call__)


@pytest.mark.usefixtures("kernels_by_default")
@pytest.mark.parametrize(
    ("name", "time", "target"), [("rwkv7_op", 19, "forward"), ("rwkv7_op_rnn", 1, "step")]
)
def test_rwkv7_and_its_gradients_match_on_the_kernels(theirs, name, time, target):
    inputs = rwkv7_inputs(T=time)
    mine = with_gradients(getattr(ours, name))
    mine = compile_for(mine, *inputs, targets=[f"jax_rwkv_wkv7_{target}"])
    assert_same(mine(*inputs), with_gradients(getattr(theirs, name))(*inputs))


def test_rwkv7_takes_mixed_dtypes_and_one_16_bit_state_for_all_rows(theirs):
    r, w, k, v, a, b, state = rwkv7_inputs("bfloat16")
    inputs = r, w, k, v, a.astype(np.float32), b, state[:1].astype(r.dtype)
    mine, _, uses_triton = ours.get_generalized_delta_rule(N, KERNEL_TYPE="native")
    assert uses_triton is False
    assert_same(jax.jit(mine)(*inputs), jax.jit(theirs.rwkv7_op)(*inputs))


def test_head_first_transposes_the_inputs_but_not_the_output(theirs):
    def run(package, inputs, head_first):
        return jax.jit(lambda *x: package.rwkv7_op_inference(*x, None, False, head_first))(*inputs)

    inputs = rwkv7_inputs("bfloat16")[:6]
    mine = run(ours, [x.swapaxes(1, 2) for x in inputs], True)
    assert_same(mine, run(theirs, inputs, False))
    square = [x[:, :H] for x in inputs]  # The package's native path needs T = H for this flag.
    assert_same(run(ours, square, True), run(theirs, square, True))


@pytest.mark.parametrize(
    ("time", "options"),
    [
        (T, {}),
        (T, {"with_state": True, "init_state": draw(H, N, N)}),
        (T, {"with_state": True, "init_state": draw(2, H, N, N), "state_map": [1, 0, 1]}),
        (1, {"with_state": True, "init_state": draw(B, H, N, N)}),
    ],
    ids=["plain", "one state", "state_map", "step"],
)
def test_rwkv6_matches(theirs, time, options):
    *inputs, u = rwkv6_inputs(T=time)
    mine, other = (package.RWKV6_OP(N, 16, ops_loop=True) for package in (ours, theirs))
    actual = jax.jit(lambda *x: mine(*x, **options))(*inputs, u.reshape(-1))
    assert_same(actual, other(*inputs, u, **options))


def test_rwkv6_has_gradients_through_a_traced_state_map():
    """The package's native loop has no reverse mode, so these come from the oracle."""
    inputs, states, rows = rwkv6_inputs(), draw(2, H, N, N), np.array([1, 0, 1])

    @jax.jit
    def run(rows):
        op = ours.RWKV6_OP(N, T)
        return with_gradients(lambda *x: op(*x[:5], True, x[5], rows))(*inputs, states)

    r, k, v, w = (x.reshape(B, T, H, N) for x in widen(inputs[:4]))
    _, pull_back = oracles.wkv6(r, -np.exp(w), k, v, widen(inputs[4]), widen(states)[rows])
    expected = pull_back(*widen((draw(*r.shape, seed=1), draw(B, H, N, N, seed=1))))
    expected["w"] = -np.exp(w) * expected["log_decay"]
    expected["state"] = np.stack([expected["state"][rows == kind].sum(0) for kind in (0, 1)])
    for name, gradient in zip([*"rkvwu", "state"], run(rows)[1], strict=True):
        assert_close(gradient.reshape(expected[name].shape), expected[name], 2e-4, name)
    (y, _), _ = run(np.array([-1, 0, 2]))
    assert np.isnan(y).any((1, 2)).tolist() == [True, False, True]


X, Y = draw(B, T, STREAMS, N, dtype="bfloat16"), draw(B, T, N, seed=2)
PER_STREAM, MATRIX = draw(B, T, STREAMS, seed=3), draw(B, T, STREAMS, STREAMS, seed=4)


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("sinkhorn_knopp", [MATRIX.astype(X.dtype)], {"num_iters": 3, "eps": 1e-6}),
        ("rmsnorm", [Y], {"eps": 0.1}),
        ("stream_aggregate", [X, PER_STREAM[0, 0]], {}),
        ("stream_distribute", [Y, PER_STREAM.astype(X.dtype)], {}),
        ("stream_mix", [X, MATRIX[0, 0]], {}),
        ("pre_op", [X, PER_STREAM, -PER_STREAM, MATRIX.reshape(B, T, -1)], {"num_iters": 2}),
        ("post_op", [Y, X, PER_STREAM, MATRIX], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mhc_and_its_gradients_match(theirs, name, inputs, options):
    def run(package):
        return with_gradients(lambda *x: getattr(package, f"mhc_{name}")(*x, **options))(*inputs)

    assert_same(run(ours), run(theirs))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state_map": [0, 0, 0]}, ValueError, "state_map needs init_state"),
        ({"init_state": draw(2, H, N, N)}, ValueError, "2 states for 3 rows. Pass state_map"),
        ({"init_state": draw(2, H, N, N), "state_map": [0, 2, 1]}, ValueError, r"in 0\.\.1"),
        ({"init_state": draw(2, H, N, N), "state_map": [0]}, ValueError, r"must be \[B\]"),
        ({"init_state": draw(H, N, N), "state_map": [0.5] * B}, TypeError, "must hold integers"),
        ({"u": draw(N)}, ValueError, r"u must be \(2, 8\) or \(16,\)"),
        ({"k": draw(T, B, H * N)}, ValueError, r"k must be \[B, T, C\]"),
        (dict.fromkeys("rkvw", draw(B, T, 12)), ValueError, "a multiple of head_size 8"),
    ],
)
def test_a_bad_rwkv6_call_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ours.RWKV6_OP(N, T)(**dict(zip("rkvwu", rwkv6_inputs(), strict=True)) | options)


def test_a_bad_rwkv7_call_is_named():
    r, *rest, _ = rwkv7_inputs()
    with pytest.raises(ValueError, match=r"r must be \[B, H, T, N\]"):
        ours.rwkv7_op(r[0], *rest, head_first=True)
    with pytest.raises(TypeError, match="initial_state must be a JAX or NumPy array; got bool"):
        ours.rwkv7_op_inference(r, *rest, True)
    with pytest.raises(ValueError, match="KERNEL_TYPE must be one of cuda, triton, native"):
        ours.get_generalized_delta_rule(64, "pallas")


@pytest.mark.usefixtures("kernels_by_default")
def test_a_keras_layer_trains_as_it_does_on_the_package(theirs):
    import keras
    from keras import ops

    class TimeMix(keras.layers.Layer):
        def __init__(self, package):
            super().__init__()
            self.rule = package.generalized_delta_rule

        def build(self, shape):
            def learned(*shape):
                return self.add_weight(shape, keras.initializers.RandomNormal(0, 0.2, seed=0))

            self.projection, self.state = learned(N, 5 * N), learned(1, 1, N, N)

        def call(self, x):
            r, w, k, v, key = ops.split((x @ self.projection)[:, :, None], 5, axis=-1)
            key = ops.normalize(key)
            return self.rule(r, w, k, v, -key, key / 2, self.state, False)[:, :, 0]

    def train(package, time):
        x = draw(4, T, N)
        model = keras.Sequential([keras.Input((time, N)), TimeMix(package)])
        model.compile(keras.optimizers.SGD(0.3), "mse")
        history = model.fit(x, np.roll(x, 1, axis=1), epochs=10, shuffle=False, verbose=0)
        return [np.float32(history.history["loss"]), *model.get_weights()]

    losses, *weights = train(ours, time=None)
    assert losses[-1] < 0.9 * losses[0]
    assert_same([losses, *weights], train(theirs, time=T))
