"""What `jax.export` needs for a program that calls the CUDA kernels."""

import importlib

import jax

from jax_rwkv._binding import extension

__all__ = ["disabled_checks", "register_kernels"]


def disabled_checks() -> list[jax.export.DisabledSafetyCheck]:
    """For `jax.export.export(..., disabled_checks=)`, which refuses calls that it does not know.

    Run the exported program with the release of jax-rwkv that made it: the kernels' operands may
    change between releases.
    """
    if extension.obstacle_everywhere(required=True):  # No program can call them.
        return []
    kernels = extension.emulator or importlib.import_module("jax_rwkv._ffi")
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in kernels.targets()]


def register_kernels() -> None:
    """Lets a process run an exported program. One that calls the ops itself need not do this."""
    platform = "cuda" if extension.emulator is None else "cpu"
    if reason := extension.obstacle(platform, required=True):
        raise ValueError(f"export.register_kernels: {reason}.")
    extension.register(platform)
