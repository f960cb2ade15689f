"""What the delta rule has beyond the other recurrences."""

import dataclasses
from pathlib import Path

import cases
import jax
import numpy as np
import pytest

import jax_rwkv

from . import harness
from .harness import check, implementations, unflagged
from .meshes import SIZES, check_sharded

GDN, KDA = cases.gated_deltanet, cases.kda
both_decays = pytest.mark.parametrize("op", [GDN, KDA], ids=lambda op: op.name)
fast_paths = implementations("cuda", "xla")


@pytest.mark.parametrize("name", ["gated_deltanet", "kda"])
def test_it_computes_what_transformers_and_fla_do(name, implementation):
    """outside/record_delta_rule.py recorded their results. The float64 loop is held to them too."""
    with np.load(Path(__file__).parent / "outside" / "delta_rule.npz") as file:
        theirs = {key.partition(".")[2]: file[key] for key in file if key.startswith(name)}
    arguments = {n: theirs[n] for n in ("q", "k", "v", "log_decay", "beta", "state")}
    outputs = theirs["y"], theirs["final"]
    expected = outputs, {n: theirs[f"d_{n}"] for n in arguments}
    op = GDN.with_options(normalize=name == "gated_deltanet")
    actual = harness.run(op, implementation, arguments, outputs)
    harness.assert_results(op, "float32", actual, expected)
    of_loop, pull_back = op.oracle(**harness.widen(arguments))
    harness.assert_results(op, "float32", (of_loop, pull_back(*harness.widen(outputs))), expected)


@pytest.mark.sanitize
@implementations("cuda")
@pytest.mark.parametrize("op", [KDA, KDA.step], ids=lambda op: op.name)
@pytest.mark.parametrize(("dtype", "keys", "values"), [("bfloat16", 48, 7), ("float16", 96, 192)])
def test_kda_at_odd_sizes(op, implementation, dtype, keys, values):
    check(op, implementation, op.make(dtype, B=2, T=37, H=1, R=2, N=keys, V=values))


@pytest.mark.parametrize("op", [GDN, GDN.step], ids=lambda op: op.name)
def test_deltanet_has_no_decay(op, implementation):
    def without_decay(**arguments):
        return op.function(**arguments, log_decay=None)

    plain = dataclasses.replace(op, function=without_decay)
    check(plain, implementation, op.make("bfloat16", without=["log_decay"], B=1, T=40, N=16))


@fast_paths
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@both_decays
@pytest.mark.parametrize("beta", [0.97, 1.99])
def test_one_key_repeated(op, implementation, dtype, beta):
    def edit(arguments):
        unflagged(arguments)
        key = arguments["k"][:, :1]
        arguments["k"][:] = key / np.linalg.norm(key, axis=-1, keepdims=True)
        arguments["beta"][:], arguments["log_decay"][:] = beta, -0.01

    check(op, implementation, op.make(dtype, edit=edit))


@both_decays
@implementations("cuda")
@pytest.mark.parametrize(
    ("dtype", "beta", "distinct_keys"),
    [
        ("float16", 1.99, 1),
        ("float16", 1.99, 400),  # Reflections, which never forget an error.
        ("bfloat16", 1.0, 400),
        ("bfloat16", 1.0, 16),  # G grows where no key erases it, and no chunk has a key twice.
        ("bfloat16", 0.1, 1),
    ],
)
def test_rounding_does_not_build_up_under_a_weak_decay(
    op, implementation, dtype, beta, distinct_keys
):
    def edit(arguments):
        keys = arguments["k"][:, np.arange(400) % distinct_keys]
        arguments["k"] = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
        arguments["beta"][:], arguments["log_decay"][:] = beta, -1e-4

    flags = ["mask", "reset"]
    check(op, implementation, op.make(dtype, wide=True, without=flags, edit=edit, B=2, T=400, H=1))


@fast_paths
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_zero_keys_and_queries_are_normalised_to_zero(implementation, dtype):
    arguments = GDN.make(dtype)
    arguments["k"][:, 3::7] = arguments["q"][:, 5::9] = 0
    outputs, gradients = check(GDN, implementation, arguments)
    assert all(np.isfinite(harness.widen(x)).all() for x in [*outputs, *gradients.values()])


@implementations("cuda")
@pytest.mark.parametrize("length", [1e-2, 300])
def test_normalising_takes_any_length_in_float16(implementation, length):
    def edit(arguments):
        arguments["q"] *= length / 8
        arguments["k"] *= length

    op = KDA.with_options(normalize=True)
    for each in (GDN, op):
        check(each, implementation, each.make("float16", edit=edit, B=1, T=40))


@both_decays
@implementations("cuda")
def test_the_state_is_indexed_key_then_value(op, implementation):
    def edit(arguments):
        for x in arguments.values():
            x[:] = 0
        unflagged(arguments)
        arguments["state"][:, :, 3, 5] = arguments["q"][..., 3] = 1

    op = op.with_options(normalize=False)
    (y, _), _ = check(op, implementation, op.make("bfloat16", edit=edit))
    np.testing.assert_array_equal(
        harness.widen(y) > 0, np.broadcast_to(np.arange(64) == 5, y.shape)
    )


@both_decays
@implementations("cuda")
@pytest.mark.sanitize
@pytest.mark.parametrize(("keys", "values"), [(64, 128), (128, 256)])
def test_a_wide_head_becomes_several(op, implementation, keys, values):
    arguments = op.make("bfloat16", wide=True, B=2, T=40, H=2, R=2, N=keys, V=values)
    arguments["k"][:, 20:] = arguments["k"][:, 20:21]  # So that the kernel keeps the low bits.
    arguments["beta"][:, 20:] = 0.9
    check(op, implementation, arguments)


@implementations("cuda")
def test_the_gradient_of_a_weak_decay_over_many_heads(implementation):
    arguments = GDN.make("bfloat16", without=["mask", "reset"], B=1, T=48, H=12)
    arguments["log_decay"] /= 300
    check(GDN, implementation, arguments)


@both_decays
@implementations("cuda")
def test_16_bits_take_the_rules_own_kernels(op, implementation):
    arguments = op.make("float16", B=1, T=3)
    inputs = arguments, harness.expect(op, arguments)[0]
    text = (
        jax.jit(harness.with_gradients(harness.bind(op, implementation))).lower(*inputs).as_text()
    )
    assert "@jax_rwkv_delta_rule_backward(" in text
    assert "wkv7" not in text


@implementations("cuda")
def test_vmap_of_keys_alone_in_16_bits(implementation):
    """The other tests of transformations are in float32."""
    arguments = GDN.make("bfloat16", B=1, T=20, N=8)
    keys = np.stack([arguments["k"], arguments["q"]])
    cotangents, expected = zip(
        *(harness.expect(GDN, arguments | {"k": k}) for k in keys), strict=True
    )
    function = harness.with_gradients(jax.checkpoint(harness.bind(GDN, implementation)))
    mapped = jax.vmap(lambda k: function(arguments | {"k": k}, cotangents[0]))
    actual = harness.compile_for(mapped, keys, targets=GDN.targets)(keys)
    for row, reference in enumerate(expected):
        of_row = jax.tree.map(lambda x, row=row: x[row], actual)
        harness.assert_results(GDN, "bfloat16", of_row, reference)


@fast_paths
def test_an_explicit_mesh_may_split_a_group(implementation):
    arguments = GDN.make("bfloat16", **SIZES | {"H": 1, "R": 4})
    shared = dataclasses.replace(GDN, inputs=GDN.inputs | {"q": "BTGN", "k": "BTGN"})
    check_sharded(shared, implementation, "explicit", arguments, "BH")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": (1, 3, 3, 8), "k": (1, 3, 3, 8)}, ValueError, r"must divide v's 4; got 3"),
        ({"v": (1, 2, 4, 8)}, ValueError, r"v must be \[B, T, H, V\] = \(1, 3, 4, 8\) to match q"),
        ({"log_decay": (1, 3, 2)}, ValueError, r"log_decay must be \[B, T, H\] = \(1, 3, 4\)"),
        ({"log_decay": (1, 3, 4, 1)}, ValueError, r"or \[B, T, H, K\] = \(1, 3, 4, 8\)"),
        ({"state": (1, 2, 8, 8)}, ValueError, r"state must be \[B, H, K, V\] = \(1, 4, 8, 8\)"),
        ({"v": (1, 3, 4, 257), "state": None}, ValueError, "value sizes up to 256; got 257"),
        ({"scale": np.ones(8)}, TypeError, "scale must be a Python number"),
        ({"normalize": "no"}, TypeError, "normalize must be True or False; got str"),
    ],
)
def test_bad_calls(change, error, message):
    arguments = GDN.make(B=1, T=3, H=2, N=8) | {
        name: np.zeros(x, np.float32) if isinstance(x, tuple) else x for name, x in change.items()
    }
    with pytest.raises(error, match=f"^delta_rule: .*{message}"):
        jax_rwkv.delta_rule(**arguments, implementation="cuda")
