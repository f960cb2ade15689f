"""Inputs that have broken other implementations of these recurrences."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from selection import on_cuda, on_own_handlers, on_own_kernels, sample

from . import harness
from .harness import check, implementations, unflagged

both_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
# The pure-JAX cases of these tests have the same shapes.
on_shared_compilations = sample(op=lambda op: op.own_kernels, dtype="float32")
FLAGS = ("mask", "reset")


def only(*ops):
    """Narrows the `recurrence` fixture."""
    return pytest.mark.parametrize("recurrence", ops, ids=lambda op: op.name)


matrix_states = only(cases.wkv7, cases.wkv6, cases.wkv5)


def tokens_of(op):
    return [name for name, axes in op.inputs.items() if "T" in axes and name not in FLAGS]


def parameters_of(op, arguments):
    return {name: arguments[name] for name in op.parameters}


@both_dtypes
@pytest.mark.parametrize("strong", [-100, -1e30, -np.inf])
@on_cuda(strong=(-100, -np.inf))
@sample(op=cases.wkv6, implementation="xla", strong=-np.inf, dtype="float32")
def test_strong_decay_at_the_edges_of_chunks(recurrence, implementation, dtype, strong):
    def edit(arguments):
        arguments["log_decay"][:] = -0.01
        if "log_decay" in recurrence.parameters:
            arguments["log_decay"][..., ::3] = strong
            return
        arguments["log_decay"][:, [0, 15, 16, 64]] = strong
        for time in (37, 100):  # And in some channels, mid-chunk.
            arguments["log_decay"][:, time, ..., ::3] = strong

    check(recurrence, implementation, recurrence.make(dtype, edit=edit, without=FLAGS))


@both_dtypes
@pytest.mark.parametrize("log_decay", [-5, -12, -16])
@on_own_kernels
def test_strong_decay_at_every_step(recurrence, implementation, dtype, log_decay):
    arguments = recurrence.make(dtype, without=FLAGS)
    arguments["log_decay"][:] = log_decay
    check(recurrence, implementation, arguments, ill_conditioned=["log_decay"])


@both_dtypes
@on_own_handlers
def test_wide_range_of_decay(recurrence, implementation, dtype):
    arguments = recurrence.make(dtype, without=FLAGS)
    exponents = np.random.default_rng(2).uniform(-8, 3, arguments["log_decay"].shape)
    arguments["log_decay"][:] = -np.exp(exponents)
    check(recurrence, implementation, arguments)


@pytest.mark.sanitize
@implementations("cuda")
@pytest.mark.parametrize(("dtype", "size"), [("float16", 32), ("bfloat16", 64), ("bfloat16", 128)])
def test_wkv7_with_steep_and_mild_chunks(implementation, dtype, size):
    arguments = cases.wkv7.make(dtype, wide=size == 128, B=1, T=83, N=size)
    arguments["log_decay"][:, 20:64] *= 30
    check(cases.wkv7, implementation, arguments)


@only(cases.wkv7, cases.wkv6, cases.wkv5, cases.gated_deltanet, cases.kda)
@both_dtypes
@on_cuda(dtype="bfloat16")
def test_weak_decay_is_not_rounded_away(recurrence, implementation, dtype):
    arguments = recurrence.make(dtype, wide=True, without=FLAGS, B=1, T=4096, H=1)
    arguments["log_decay"][:] = -1e-4
    for name in tokens_of(recurrence):  # Nothing but the decay acts on the first keys.
        if name not in ("r", "q", "v", "log_decay", "beta"):
            arguments[name][..., :8] = 0
    (_, state), _ = check(recurrence, implementation, arguments)
    decayed = harness.widen(arguments["state"])[:, :, :8] * np.exp(-1e-4 * 4096)
    harness.assert_close(state[:, :, :8], decayed, harness.BOUNDS[dtype][0], "untouched keys")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_wkv7_on_a_repeated_key(implementation, dtype):
    def edit(arguments):
        unflagged(arguments)
        arguments["a"][:] = arguments["a"][:, :1]
        arguments["b"][:] = -0.97 * arguments["a"]
        arguments["log_decay"][:] = -0.01

    check(cases.wkv7, implementation, cases.wkv7.make(dtype, edit=edit), ill_conditioned=["a", "b"])


@matrix_states
@both_dtypes
@on_cuda
@on_shared_compilations
def test_the_state_is_indexed_key_then_value(recurrence, implementation, dtype):
    def edit(arguments):
        for x in arguments.values():
            x[:] = 0
        unflagged(arguments)
        arguments["state"][:, :, 3, 5] = arguments["r"][..., 3] = 1

    (y, _), _ = check(recurrence, implementation, recurrence.make(dtype, edit=edit))
    np.testing.assert_array_equal(harness.widen(y), np.broadcast_to(np.arange(64) == 5, y.shape))


@on_own_handlers
def test_what_rows_share_gets_the_sum_of_their_gradients(recurrence, implementation):
    arguments = recurrence.make("bfloat16", without=FLAGS, B=64, T=33, H=1)
    arguments["state"] = arguments["state"][:1]
    _, first = check(recurrence, implementation, arguments)
    cotangents, _ = harness.expect(recurrence, arguments)
    for _ in range(20 if implementation == "cuda" and jax.default_backend() == "gpu" else 1):
        _, again = harness.run(recurrence, implementation, arguments, cotangents)
        for name in ["state", *recurrence.parameters]:
            np.testing.assert_array_equal(again[name], first[name])


@pytest.mark.parametrize("state", ["shared", None])
@on_own_handlers
def test_a_step_takes_a_shared_or_empty_state(recurrence, implementation, state):
    arguments = recurrence.step.make()
    arguments["state"] = arguments["state"][:1] if state else None
    actual = harness.bind(recurrence.step, implementation)(arguments)
    expected, _ = recurrence.step.oracle(**harness.widen(arguments))
    harness.assert_outputs(recurrence.step, "float32", actual, expected)


@implementations("cuda", "xla")
@on_own_kernels
def test_chained_calls_match_one_pass(recurrence, implementation):
    def chained(arguments):
        def part(op, time, state):
            tokens = {name: arguments[name][:, time] for name in tokens_of(recurrence)}
            tokens |= parameters_of(recurrence, arguments)
            return op.function(**tokens, state=state, implementation=implementation)

        head, state = part(recurrence, slice(2048), arguments["state"])
        middle, state = part(recurrence.step, 2048, state)
        tail, state = part(recurrence, slice(2049, None), state)
        return jnp.concatenate([head, middle[:, None], tail], axis=1), state

    arguments = recurrence.make("bfloat16", without=FLAGS, B=1, T=4097, H=1)
    harness.check_function(recurrence, implementation, chained, arguments)
    check(recurrence, implementation, arguments)


@both_dtypes
@pytest.mark.parametrize("side", ["left", "right", "middle"])
@on_cuda
@on_shared_compilations
def test_padding_is_inert_whatever_it_holds(recurrence, implementation, dtype, side):
    # Over so few tokens, the gradient of a head's one decay is a single sum that may be near 0.
    heads = {"R": 8} if recurrence.inputs["log_decay"] == "BTH" and dtype == "bfloat16" else {}
    arguments = recurrence.make(dtype, edit=unflagged, **heads)
    mask = arguments["mask"]
    time = np.arange(mask.shape[1])
    for row, length in enumerate([0, 3, 17]):
        real = {"left": time[::-1], "right": time, "middle": time[5::7]}[side][:length]
        mask[row] = np.isin(time, real)
    arguments["reset"][:] = ~mask
    for name in tokens_of(recurrence):
        arguments[name][~mask] = np.nan
        arguments[name][~mask, ..., ::2] = np.inf
    with np.errstate(invalid="ignore"):
        (y, state), gradients = check(recurrence, implementation, arguments)
    np.testing.assert_array_equal(state[0], arguments["state"][0])
    for x in [y, *(gradients[name] for name in tokens_of(recurrence))]:
        np.testing.assert_array_equal(harness.widen(x)[~mask], 0)


@both_dtypes
@on_cuda
@on_shared_compilations
def test_packed_documents_match_separate_runs(recurrence, implementation, dtype):
    starts = [[0, 2, 3], [0, 1, 2, 32], [0, 15, 16, 31, 47, 48, 63, 64, 129]]
    arguments = recurrence.make(dtype, edit=unflagged)
    for row, documents in enumerate(starts):
        arguments["reset"][row, documents] = True
    (y, _), _ = check(recurrence, implementation, arguments)
    for row, documents in enumerate(starts):
        for start, end in zip(documents, [*documents[1:], None], strict=True):
            at = np.s_[row : row + 1, start:end]
            alone = {name: arguments[name][at] for name in tokens_of(recurrence)}
            alone = harness.widen(alone | parameters_of(recurrence, arguments))
            (expected, _), _ = recurrence.oracle(**alone)
            harness.assert_close(y[at], expected, harness.BOUNDS[dtype][0], f"y of {at}")


@both_dtypes
@on_cuda
@on_shared_compilations
def test_a_reset_clears_a_state_of_nan(recurrence, implementation, dtype):
    arguments = recurrence.make(dtype, edit=unflagged)
    arguments["state"][:] = np.nan
    for row, start in enumerate([0, 5, 37]):  # At once, and after padding.
        arguments["mask"][row, :start], arguments["reset"][row, start] = False, True
    outputs, gradients = check(recurrence, implementation, arguments)
    assert all(np.isfinite(harness.widen(x)).all() for x in [*outputs, *gradients.values()])


@both_dtypes
@on_cuda
@on_shared_compilations
def test_nan_stays_in_its_document(recurrence, implementation, dtype):
    arguments = recurrence.make(dtype, edit=unflagged)
    arguments["reset"][:, 70] = True
    cotangents, (outputs, gradients) = harness.expect(recurrence, arguments)
    # A kernel may carry NaN between the documents that share its 16-token chunk.
    spoiled = 40 if implementation == "cuda" else 68
    for row, name in enumerate(["k", "v", "log_decay"]):
        # The earlier generations read the state before they decay it.
        early = name == "log_decay" and recurrence in cases.EARLIER_GENERATIONS
        arguments["k" if name in recurrence.parameters else name][row, spoiled - early] = np.nan
    (y, state), actual = harness.run(recurrence, implementation, arguments, cotangents)
    assert np.isnan(harness.widen(y)[:, spoiled:70]).all()
    harness.assert_outputs(recurrence, dtype, (y[:, 70:], state), (outputs[0][:, 70:], outputs[1]))
    later = [{n: x[n][:, 70:] for n in tokens_of(recurrence)} for x in (actual, gradients)]
    harness.assert_gradients(dtype, *later)
