"""What one process compiles or exports, a second one can use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cases
import jax
from jax.sharding import NamedSharding
from selection import binding

import jax_rwkv

from . import harness
from .harness import bind, with_gradients
from .meshes import SIZES, make_mesh, spec_of


def gradients_of_every_op(calls):
    return {
        op.name: with_gradients(bind(op, "cuda"))(*calls[op.name]) for op in cases.EVERY_FUNCTION
    }


def small_calls():
    """By op, (arguments, cotangents) and the oracle's results."""
    calls, expected = {}, {}
    for op in cases.EVERY_FUNCTION:
        arguments = op.make(B=2, T=2, H=1, N=8, C=8)
        cotangents, expected[op.name] = harness.expect(op, arguments)
        calls[op.name] = (arguments, cotangents)
    return calls, expected


def check_all(actual, expected):
    for op in cases.EVERY_FUNCTION:
        harness.assert_results(op, "float32", actual[op.name], expected[op.name])


def run_split(op, split):
    arguments, mesh = op.make(**SIZES | {"N": 8}), make_mesh("cuda", "auto")
    shardings = {name: NamedSharding(mesh, spec_of(op.inputs[name], split)) for name in arguments}
    placed = jax.device_put(arguments, shardings)
    actual = harness.compile_for(bind(op, "cuda"), placed)(placed)
    harness.assert_outputs(op, "float32", actual, op.oracle(**harness.widen(arguments))[0])


def run_with_cache():
    """Prints, for each program, what the persistent cache did."""
    events, (calls, expected) = [], small_calls()
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    check_all(harness.compile_for(gradients_of_every_op, calls)(calls), expected)
    run_split(cases.wkv7, "BH")
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    run_split(cases.mm8, "BO")
    print(json.dumps([e.rsplit("_", 1)[1] for e in events if e.endswith(("_hits", "_misses"))]))


def run_exported(path):
    jax_rwkv.export.register_kernels()
    arguments = cases.wkv7.make(T=2)
    actual = jax.export.deserialize(bytearray(Path(path).read_bytes())).call(arguments)
    expected, _ = cases.wkv7.oracle(**harness.widen(arguments))
    harness.assert_outputs(cases.wkv7, "float32", actual, expected)


def in_another_process(statement, **environment):
    script = (
        "import conftest; conftest.choose_kernels()\n"
        f"from ops.test_other_processes import *; {statement}"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        json.loads(in_another_process("run_with_cache()", PYTHONHASHSEED=seed, **settings))
        for seed in "12"
    )
    assert first.count("misses") >= 3
    assert second == ["hits"] * len(first)


@binding
def test_a_second_process_runs_an_exported_kernel(tmp_path):
    function, checks = jax.jit(bind(cases.wkv7, "cuda")), jax_rwkv.export.disabled_checks()
    exported = jax.export.export(function, disabled_checks=checks)(cases.wkv7.make(T=2))
    assert "@jax_rwkv_wkv7_forward" in exported.mlir_module()
    (tmp_path / "wkv7").write_bytes(exported.serialize())
    in_another_process(f"run_exported({str(tmp_path / 'wkv7')!r})")
