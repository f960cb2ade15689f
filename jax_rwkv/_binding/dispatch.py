"""The meaning of the `implementation` argument.

A kernel can be ruled out at two moments. The call's dtype and sizes, and a missing extension, are
known while tracing: `plan` deals with those. The platform is known only when the computation is
lowered: `use_kernel` deals with that.
"""

import warnings
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rwkv._binding import _internals, extension

Implementation = Literal["cuda", "xla", "reference"]
GPU_PLATFORMS = ("cuda", "rocm")
MAX_HEAD_SIZE = 128


class Plan(NamedTuple):
    """What a call will run, as far as tracing can tell. Hashable, so `jax.jit` can key on it."""

    implementation: Implementation
    required: bool = False  # With "cuda": fail, rather than fall back, where it cannot run.
    reason: str | None = None  # With "xla": what ruled the kernel out.


def dtype_limit(*dtypes: DTypeLike) -> str | None:
    """The limit of every kernel that such a call breaks, if there is one."""
    if any(np.dtype(dtype) == np.float64 for dtype in dtypes):
        return "the CUDA kernel takes bfloat16, float16 and float32; got float64"
    return None


def head_limit(head_size: int, dtype: DTypeLike) -> str | None:
    """The limit of the WKV kernels that such a call breaks, if there is one."""
    if limit := dtype_limit(dtype):
        return limit
    if head_size > MAX_HEAD_SIZE:
        return f"the CUDA kernel takes head sizes up to {MAX_HEAD_SIZE}; got {head_size}"
    return None


def check_name(op: str, implementation: Implementation | None) -> None:
    if implementation is not None and implementation not in get_args(Implementation):
        raise ValueError(
            f'{op}: implementation must be None, "cuda", "xla" or "reference"; '
            f"got {implementation!r}."
        )


def plan(op: str, implementation: Implementation | None, limit: str | None) -> Plan:
    """`limit` is the limit of the op's kernel that this call breaks, if there is one."""
    check_name(op, implementation)
    if implementation in ("xla", "reference"):
        return Plan(implementation)
    required = implementation == "cuda"
    reason = limit or extension.obstacle_everywhere(required=required)
    if reason is None:
        return Plan("cuda", required)
    if required:
        raise _refusal(op, str(reason))
    return Plan("xla", reason=str(reason))


def use_kernel(op: str, platform: str, *, required: bool) -> bool:
    """Settles a "cuda" plan while it is lowered for `platform`."""
    obstacle = extension.obstacle(platform, required=required)
    if obstacle is None:
        extension.register(platform)
    elif required:
        raise _refusal(op, str(obstacle))
    elif platform in GPU_PLATFORMS:
        _warn_once(op, str(obstacle))
    return obstacle is None


def default_device() -> Any:
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def default_platform() -> str:
    """The default device's platform, as lowering names it."""
    device = default_device()
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def default_implementation(limit: str | None) -> tuple[Implementation, str]:
    """What `implementation=None` runs on the default device, and why, for display."""
    if reason := extension.obstacle(default_platform(), required=False) or limit:
        return "xla", str(reason)
    return "cuda", f"the kernels run on {default_device().device_kind}"


def warn_on_gpu(op: str, plan: Plan, x: Array) -> Array:
    """Returns `x`, marked so that lowering it for a GPU reports a fallback planned earlier."""
    if plan.reason is None:
        return x
    marked: Array = _notice_p.bind(x, op=op, reason=plan.reason)[0]
    return marked


def _refusal(op: str, reason: str) -> ValueError:
    return ValueError(f'{op}: {reason}. Use implementation="xla".')


_warned: set[tuple[str, str]] = set()


def _warn_once(op: str, reason: str) -> None:
    if (op, reason) not in _warned:
        _warned.add((op, reason))
        warnings.warn(
            f'{op}: falling back to the slower "xla" implementation: {reason}. '
            'Pass implementation="xla" to silence this.',
            RuntimeWarning,
            stacklevel=1,  # Lowering runs far from the caller's frame.
        )


def _lower_notice(on_gpu: bool, lowering: _internals.Lowering, *, op: str, reason: str) -> Any:
    if on_gpu:
        _warn_once(op, reason)
    return lowering.operands


_notice_p = _internals.new_primitive("fallback_notice", lambda x, **_: [x], lambda x, **_: [x])
_internals.set_jvp(_notice_p, lambda xs, tangents, **why: (_notice_p.bind(*xs, **why), tangents))
_internals.set_transpose(_notice_p, lambda cotangents, _, **why: _notice_p.bind(*cotangents, **why))
_internals.set_vmap(_notice_p, lambda _, xs, axes, **why: (_notice_p.bind(*xs, **why), axes))
_internals.set_lowering(_notice_p, partial(_lower_notice, False))
for _platform in GPU_PLATFORMS:
    _internals.set_lowering(_notice_p, partial(_lower_notice, True), _platform)
