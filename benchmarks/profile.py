"""Where a call's time on the GPU goes, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

# The first pattern that a kernel's name matches gives its part.
PARTS = {
    "Fused layer kernels": r"jax_rwkv::rwkv7_",
    "Optimiser": r"jax_rwkv::adamw",
    "Loss and embedding kernels": r"jax_rwkv::(cross_entropy|embedding)",
    "Sampling and copies": r"jax_rwkv::(sampler|copies)",
    "mm8": r"jax_rwkv::mm8",
    "WKV": r"^(?!.*squared_relu).*jax_rwkv",
    "Matrix products": r"squared_relu|gemm|gemv|nvjet|cublas|cutlass|xmma|splitK",
    "XLA's other kernels": "",
}


def kernel_times(call: Callable[[], Any]) -> dict[str, tuple[int, float]]:
    """The launches and milliseconds of each kernel in one call, the longest first."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    durations = collections.defaultdict(list)
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    durations[event.name].append(event.duration_ns / 1e6)
    ranked = sorted(durations.items(), key=lambda item: -sum(item[1]))
    return {name: (len(each), sum(each)) for name, each in ranked}


def breakdown(call: Callable[[], Any]) -> dict[str, float]:
    """The milliseconds of each part that ran."""
    parts: dict[str, float] = collections.defaultdict(float)
    for name, (_, ms) in kernel_times(call).items():
        parts[next(part for part, pattern in PARTS.items() if re.search(pattern, name))] += ms
    return dict(parts)
