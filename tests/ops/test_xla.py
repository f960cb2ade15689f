"""The "xla" recurrences' schedules, and what their loop saves."""

import dataclasses

import cases
import jax
import numpy as np
import pytest
from selection import sample, unsampled_ops_only

from jax_rwkv.ops.recurrence import _op, chunk_loop

from . import harness
from .harness import check, implementations

FLAGS = ("mask", "reset")


@pytest.fixture
def as_on_accelerators(monkeypatch):
    """Gives a CPU their schedule, with short spans. On a GPU, float32 must not become TF32."""
    schedule = chunk_loop.ACCELERATOR_SCHEDULE._replace(span=2)
    monkeypatch.setattr(chunk_loop, "CPU_SCHEDULE", schedule)
    monkeypatch.setattr(_op, "_sequence", _op._sequence.__wrapped__)  # Past its cached traces.


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@sample(op=(cases.gated_deltanet, cases.kda), dtype="bfloat16")
@pytest.mark.usefixtures("as_on_accelerators")
def test_xla_as_scheduled_for_accelerators(recurrence, dtype):
    arguments = recurrence.make(dtype, B=1, T=170)
    harness.check_function(recurrence, "xla", harness.bind(recurrence, "xla"), arguments)


@pytest.mark.usefixtures("as_on_accelerators")
class TestByHalves:
    """The bfloat16 path of accelerators, which limits the decay within a chunk."""

    op = dataclasses.replace(cases.wkv7)  # So that it is compiled anew.

    @pytest.fixture
    def arguments(self):
        return self.op.make("bfloat16", without=FLAGS, B=1, T=83)

    @pytest.mark.parametrize("log_decay", [-3, -7, -12, -16, -30])
    @pytest.mark.parametrize("scale", [1e-10, 1, 1e8])
    def test_strong_decay_under_small_and_large_cotangents(self, arguments, log_decay, scale):
        def edit(*cotangents):
            for x in cotangents:
                x *= x.dtype.type(scale)

        arguments["log_decay"][:] = log_decay
        cotangents, expected = harness.expect(self.op, arguments, edit=edit)
        actual = harness.run(self.op, "xla", arguments, cotangents)
        loose = ["log_decay"] if log_decay < -12 else []
        harness.assert_results(self.op, "bfloat16", actual, expected, loose)

    def test_a_wide_range_of_decay(self, arguments):
        decay = arguments["log_decay"]
        decay[:] = -np.exp(np.random.default_rng(2).uniform(-8, 3, decay.shape))
        decay[:, [0, 31, 32, 77]] = -np.inf
        check(self.op, "xla", arguments)

    def test_one_strong_step_forgets_a_large_state(self, arguments):
        arguments["state"] *= 1000
        arguments["log_decay"][:], arguments["log_decay"][:, 21] = -0.01, -np.inf
        cotangents, ((expected, _), _) = harness.expect(self.op, arguments)
        (y, _), _ = harness.run(self.op, "xla", arguments, cotangents)
        harness.assert_close(y[:, 22:], expected[:, 22:], harness.BOUNDS["bfloat16"][0], "y")

    def test_a_repeated_key(self, arguments):
        arguments["a"][:] = arguments["a"][:, :1]
        arguments["b"][:], arguments["log_decay"][:] = -0.97 * arguments["a"], -0.01
        check(self.op, "xla", arguments, ["a", "b"])


@pytest.mark.parametrize("recurrence", [cases.wkv7, cases.wkv6], ids=lambda op: op.name)
@implementations("xla")
@unsampled_ops_only
def test_a_tiny_state_goes_by_tokens_only_on_a_cpu(recurrence, implementation, monkeypatch):
    monkeypatch.undo()
    arguments = recurrence.make(B=1, T=37, H=1, N=6)
    check(recurrence, implementation, arguments)
    function = harness.with_gradients(harness.bind(recurrence, implementation))
    traced = jax.jit(function).trace(arguments, harness.expect(recurrence, arguments)[0])
    for platform, by_tokens in (("cpu", True), ("tpu", False)):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (37 in harness.trip_counts(text)) == by_tokens


def test_xla_takes_a_symbolic_length():
    arguments = cases.wkv7.make(B=1, T=19, H=1)
    cotangents, expected = harness.expect(cases.wkv7, arguments)
    (time,) = jax.export.symbolic_shape("time")

    def open_ended(x):
        return jax.ShapeDtypeStruct([time if size == 19 else size for size in x.shape], x.dtype)

    function = jax.jit(harness.with_gradients(harness.bind(cases.wkv7, "xla")))
    with jax.default_device(jax.devices("cpu")[0]):
        export = jax.export.export(function, platforms=["cpu"])
        exported = export(*jax.tree.map(open_ended, (arguments, cotangents)))
        harness.assert_results(
            cases.wkv7, "float32", exported.call(arguments, cotangents), expected
        )


@sample(op=lambda op: op.own_kernels)
def test_xla_saves_one_state_per_chunk(recurrence):
    """There is room for what either schedule saves, and XLA drops the other's."""

    def saved(time):
        arguments = recurrence.make(without=FLAGS, B=1, T=time, H=1)
        function = harness.bind(recurrence, "xla")
        saved = jax.eval_shape(lambda arguments: jax.vjp(function, arguments)[1], arguments)
        inputs = sum(x.size for x in arguments.values())
        return sum(x.size for x in jax.tree.leaves(saved)) - inputs

    state = recurrence.make(B=1, H=1)["state"]
    assert saved(2048) - saved(1024) <= (1024 // 16 + 1024 // 256) * state.size
