"""Loads the compiled kernels, on first use, and says why when they cannot run."""

import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

import jax

_MODULE = "jax_rwkv._ffi"


@dataclasses.dataclass
class Emulator:
    """A host build of the kernels, which the tests put in a GPU's place."""

    targets: Callable[[], Mapping[str, object]]
    is_default: bool = False  # Whether implementation=None takes it too.


emulator: Emulator | None = None


def obstacle(platform: str, *, required: bool) -> str | None:
    """Why the kernels cannot run on `platform`, or None if they can."""
    if platform == "cpu" and emulator is not None and (required or emulator.is_default):
        return None
    if platform != "cuda":
        return f"the kernels need an NVIDIA GPU, and the computation is for {platform}"
    module = _load()
    if isinstance(module, str):
        return module
    built = module.architectures()
    for capability in _compute_capabilities():
        if not covers(built, capability):
            return (
                f"the kernels were built for the architectures {', '.join(built)}, which do not "
                f"cover this GPU's sm_{capability} (they can be built for sm_80 and later)"
            )
    return None


def obstacle_everywhere(*, required: bool) -> str | None:
    """A reason that holds on every platform, and so is known before lowering."""
    if obstacle("cpu", required=required) is None:
        return None
    module = _load()
    return module if isinstance(module, str) else None


def covers(architectures: Iterable[str], capability: int) -> bool:
    """Whether code built for CMake's `architectures` runs on a GPU such as 86, for sm_86."""
    for architecture in architectures:
        match = re.fullmatch(r"(\d+)([af]?)(-real|-virtual)?", architecture)
        if match is None:
            raise ValueError(f"{_MODULE} names an unknown architecture: {architecture!r}.")
        built, suffix, form = int(match[1]), match[2], match[3]
        if suffix == "a":
            runs = capability == built
        elif suffix == "f" or form == "-real":
            runs = capability >= built and capability // 10 == built // 10
        else:  # The driver compiles plain PTX for any later GPU.
            runs = capability >= built
        if runs:
            return True
    return False


@functools.cache
def register(platform: str) -> None:
    """Hands the handlers to XLA. `obstacle(platform)` must be None."""
    source = emulator if platform == "cpu" else _load()
    assert source is not None
    assert not isinstance(source, str)
    for name, handler in source.targets().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu" if platform == "cpu" else "CUDA")


@functools.cache
def _load() -> ModuleType | str:
    try:
        return importlib.import_module(_MODULE)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _MODULE:
            return (
                "jax-rwkv was installed without its CUDA kernels (reinstall it with nvcc present)"
            )
        return f"the CUDA extension of jax-rwkv failed to load ({error})"


def _compute_capabilities() -> list[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # Exporting for CUDA from a host that has no GPU.
        return []
    return [int(device.compute_capability.replace(".", "")) for device in devices]
