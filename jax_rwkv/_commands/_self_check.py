"""Runs each op on small bfloat16 inputs, and compares it with its definition in float32."""

import functools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_rwkv
from jax_rwkv import mhc
from jax_rwkv._binding.dispatch import default_platform

BOUND = 8e-3  # That of 16-bit gradients, in docs/numerics.md.
# On inputs this small, optimising and tuning take far longer than running.
_QUICK_COMPILATION: dict[str, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},
    "cuda": {"xla_gpu_autotune_level": 0},
}


class Case(NamedTuple):
    op: Callable[..., Any]
    inputs: tuple[Any, ...]
    with_gradients: bool = True


class Outcome(NamedTuple):
    name: str
    uses_kernel: bool
    error: float  # The largest relative error of any output or gradient.
    failure: str | None = None  # What was raised, if the op did not run.

    @property
    def passed(self) -> bool:
        return self.error <= BOUND


def cases() -> dict[str, Case]:
    rng = np.random.default_rng(0)

    def draw(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
        return rng.normal(size=shape).astype(dtype)

    wide = functools.partial(draw, dtype=np.float32)
    r, k, v, key = draw(4, 2, 20, 2, 64)
    w, u, state = -np.exp(wide(*r.shape) - 2), wide(2, 64), wide(2, 2, 64, 64)
    a, b = ((key * scale).astype(r.dtype) for scale in (-1 / 8, 1 / 16))
    beta = np.exp(w[..., 1])
    flat_k, flat_v = k[:, :, 0], v[:, :, 0]
    streams, h, matrix = draw(8, 4, 64), wide(8, 4), wide(8, 4, 4)
    weights = jax_rwkv.QuantizedMatrix(
        jnp.asarray(rng.integers(256, size=(64, 32), dtype=np.uint8)),
        *(wide(32), wide(32) / 16, wide(64), wide(64) / 16),
    )

    def step(op: Callable[..., Any], *inputs: Any) -> Case:
        return Case(op, inputs, with_gradients=False)  # No kernel computes a step's gradient.

    r0, w0, k0, v0, a0, b0 = (x[:, 0] for x in (r, w, k, v, a, b))
    return {
        "wkv7": Case(jax_rwkv.wkv7, (r, w, k, v, a, b, state)),
        "wkv6": Case(jax_rwkv.wkv6, (r, w, k, v, u, state)),
        "wkv5": Case(jax_rwkv.wkv5, (r, w0[0], k, v, u, state)),
        "wkv4": Case(jax_rwkv.wkv4, (w0[0, 0], flat_k, flat_v, u[0])),
        "delta_rule": Case(jax_rwkv.delta_rule, (r, a, v, w[..., 0], beta, state)),
        "wkv7_step": step(jax_rwkv.wkv7_step, r0, w0, k0, v0, a0, b0, state),
        "wkv6_step": step(jax_rwkv.wkv6_step, r0, w0, k0, v0, u, state),
        "wkv5_step": step(jax_rwkv.wkv5_step, r0, w0[0], k0, v0, u, state),
        "wkv4_step": step(
            jax_rwkv.wkv4_step, w0[0, 0], k0[0], v0[0], u[0], 1 + wide(2, 3, 64) ** 2
        ),
        "delta_rule_step": step(jax_rwkv.delta_rule_step, r0, a0, v0, w0, beta[:, 0], state),
        "mm8": Case(functools.partial(jax_rwkv.mm8, q=weights), (flat_k,)),
        "rope": Case(jax_rwkv.rope, (r,)),
        "mhc.pre_op": Case(mhc.pre_op, (streams, h, -h, matrix)),
        "mhc.post_op": Case(mhc.post_op, (draw(8, 64), streams, h, matrix)),
        "mhc.sinkhorn_knopp": Case(mhc.sinkhorn_knopp, (matrix,)),
        "mhc.rmsnorm": Case(mhc.rmsnorm, (streams,)),
        "mhc.stream_aggregate": Case(mhc.stream_aggregate, (streams, h)),
        "mhc.stream_distribute": Case(mhc.stream_distribute, (draw(8, 64), h)),
        "mhc.stream_mix": Case(mhc.stream_mix, (streams, matrix)),
    }


def outcomes() -> Iterator[Outcome]:
    """Checks what `implementation=None` runs on the default device."""
    quickly = _QUICK_COMPILATION.get(default_platform(), {})
    with ThreadPoolExecutor() as pool:
        started = []
        for name, case in cases().items():
            with warnings.catch_warnings():  # The command reports a fallback itself.
                warnings.filterwarnings("ignore", ".*falling back", RuntimeWarning)
                lowered = jax.jit(functools.partial(_both_ways, case)).lower(*case.inputs)
            uses_kernel = "custom_call @jax_rwkv_" in lowered.as_text()
            started.append((name, case, uses_kernel, pool.submit(lowered.compile, quickly)))
        for name, case, uses_kernel, compiling in started:
            try:
                actual, expected = jax.device_get(compiling.result()(*case.inputs))
            except jax.errors.JaxRuntimeError as error:
                yield Outcome(name, uses_kernel, np.nan, str(error))
            else:
                errors = list(map(_relative_error, actual, expected))
                yield Outcome(name, uses_kernel, float(np.max(errors)))


def _both_ways(case: Case, *inputs: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
    def results(implementation: str | None, *inputs: jax.Array) -> list[jax.Array]:
        op = functools.partial(case.op, implementation=implementation)
        if not case.with_gradients:
            return jax.tree.leaves(op(*inputs))
        outputs, pull_back = jax.vjp(op, *inputs)
        return jax.tree.leaves((outputs, pull_back(jax.tree.map(_cotangent, outputs))))

    return results(None, *inputs), results("reference", *(x.astype(jnp.float32) for x in inputs))


def _cotangent(output: jax.Array) -> Any:
    """Random, yet the same for an output in either dtype."""
    values = np.random.default_rng(1).normal(size=output.shape)
    return values.astype(jnp.bfloat16).astype(output.dtype)


def _relative_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected))
