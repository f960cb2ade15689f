"""`jax-rwkv info`."""

import argparse
import collections
import importlib.metadata
import os
import platform

import jax

from jax_rwkv._binding import dispatch, extension
from jax_rwkv._binding.extension import Obstacle
from jax_rwkv._commands import _self_check
from jax_rwkv._commands.common import report

SUMMARY = "Show versions, devices and the implementation that each op uses, and check the ops."
PACKAGES = ("jax-rwkv", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "flax", "numpy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The status is 0 if every op passes, with or without the CUDA kernels."


def run(args: argparse.Namespace) -> int:
    # JAX would otherwise claim most of a GPU that may be in use.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    driver = extension.driver_cuda_version()
    report("python", f"{platform.python_version()} on {platform.platform()}")
    report("packages", _packages())
    report("kernels", _build())
    report("NVIDIA driver", f"for CUDA {driver[0]}.{driver[1]}" if driver else "none")
    report("devices", _devices())
    obstacle = extension.obstacle(dispatch.default_platform(), required=False)
    report("implementation", f"xla, since {obstacle.reason}" if obstacle else "cuda")
    for remedy in _remedies(obstacle, driver) if obstacle else ():
        report("remedy", remedy)
    return 0 if _check_ops(kernels_run=obstacle is None) else 1


def _packages() -> str:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES)
    return ", ".join(f"{package.name} {package.version}" for package in found if package)


def _build() -> str:
    module = extension.load()
    if isinstance(module, Obstacle):
        return module.reason
    code, ptx = [], []
    for architecture in module.architectures():
        name, _, form = architecture.partition("-")
        if form != "virtual":
            code.append(f"sm_{name}")
        if form != "real":
            ptx.append(f"PTX for sm_{name} and later")
    tools = f"nvcc {module.nvcc_version()} for jaxlib {module.jaxlib_version()} and later"
    return f"{', '.join(code + ptx)}; built with {tools}"


def _devices() -> str:
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise OSError(f"JAX cannot start: {error}") from error
    kinds = [device.device_kind for device in devices]
    if dispatch.default_platform() == "cuda":
        kinds = [f"{d.device_kind} (sm_{d.compute_capability.replace('.', '')})" for d in devices]
    return ", ".join(f"{count} x {kind}" for kind, count in collections.Counter(kinds).items())


def _remedies(obstacle: Obstacle, driver: tuple[int, int] | None) -> list[str]:
    if obstacle.remedy:
        return [obstacle.remedy]
    if driver is None:
        return ["none is needed without an NVIDIA GPU; with one, install its driver"]
    # There is a driver, yet JAX does not use its GPU.
    remedies = [
        f"unset {name}, which is {os.environ[name]!r}, if it hides the GPU"
        for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")
        if name in os.environ
    ]
    extra = "cuda13" if driver[0] >= 13 else "cuda12"
    remedies.append(f"see that JAX has its CUDA support: pip install 'jax[{extra}]'")
    if isinstance(module := extension.load(), Obstacle) and module.remedy:
        remedies.append(module.remedy)
    return remedies


def _check_ops(*, kernels_run: bool) -> bool:
    print(f"\n{'op':<24}{'uses':<6}error in bfloat16, at most {_self_check.BOUND:.0e}", flush=True)
    failed = []
    for outcome in _self_check.outcomes():
        result = outcome.failure or f"{outcome.error:.1e}"
        if not outcome.passed:
            failed.append(outcome.name)
            result = f"FAILED: {result}"
        elif kernels_run and not outcome.uses_kernel:
            result += "  (XLA is as fast as this op's kernel)"
        print(
            f"{outcome.name:<24}{'cuda' if outcome.uses_kernel else 'xla':<6}{result}", flush=True
        )
    print()
    report("self-check", f"FAILED for {', '.join(failed)}" if failed else "passed")
    return not failed
