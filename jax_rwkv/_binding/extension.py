"""Loads the compiled kernels, on first use, and says why when they cannot run."""

import ctypes
import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

import jax
import jaxlib.version

from jax_rwkv._versions import release

_MODULE = "jax_rwkv._ffi"
_OLDEST_CAPABILITY, _HOPPER = 80, 90


@dataclasses.dataclass
class Emulator:
    """A host build of the kernels, which the tests put in a GPU's place."""

    targets: Callable[[], Mapping[str, object]]
    is_default: bool = False  # Whether implementation=None takes it too.


emulator: Emulator | None = None


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why the kernels cannot run, and what the user can do about it, if anything."""

    reason: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.reason} ({self.remedy})" if self.remedy else self.reason


def obstacle(platform: str, *, required: bool) -> Obstacle | None:
    """What keeps the kernels from running on `platform`, or None if they can."""
    if platform == "cpu" and emulator is not None and (required or emulator.is_default):
        return None
    if platform != "cuda":
        return Obstacle(f"the kernels need an NVIDIA GPU, and the computation is for {platform}")
    module = load()
    if isinstance(module, Obstacle):
        return module
    built = module.architectures()
    return _gpu_obstacle(built) or _driver_obstacle(built, module.nvcc_version())


def obstacle_everywhere(*, required: bool) -> Obstacle | None:
    """One that holds on every platform, and so is known before lowering."""
    if obstacle("cpu", required=required) is None:
        return None
    module = load()
    return module if isinstance(module, Obstacle) else None


def has_hopper() -> bool:
    """Whether the kernels that need sm_90 exactly can run, where the others can."""
    capabilities = set(_compute_capabilities())
    return capabilities == {_HOPPER} if capabilities else emulator is not None


def covers(architectures: Iterable[str], capability: int, *, with_ptx: bool = True) -> bool:
    """Whether code built for CMake's `architectures` runs on a GPU such as 86, for sm_86."""
    for architecture in architectures:
        match = re.fullmatch(r"(\d+)([af]?)(-real|-virtual)?", architecture)
        if match is None:
            raise ValueError(f"{_MODULE} names an unknown architecture: {architecture!r}.")
        built, suffix, form = int(match[1]), match[2], match[3]
        is_family = capability >= built and capability // 10 == built // 10
        # The driver compiles plain PTX for any later GPU.
        reaches = {"a": capability == built, "f": is_family, "": capability >= built}[suffix]
        if reaches and ((form != "-virtual" and is_family) or (form != "-real" and with_ptx)):
            return True
    return False


@functools.cache
def register(platform: str) -> None:
    """Hands the handlers to XLA. `obstacle(platform)` must be None."""
    source = emulator if platform == "cpu" else load()
    assert source is not None
    assert not isinstance(source, Obstacle)
    for name, handler in source.targets().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu" if platform == "cpu" else "CUDA")


@functools.cache
def load() -> ModuleType | Obstacle:
    """The extension, if it is there and this jaxlib can take its handlers."""
    rebuild = "reinstall jax-rwkv from source with JAX_RWKV_CUDA=1"
    try:
        module = importlib.import_module(_MODULE)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _MODULE:
            return Obstacle("jax-rwkv was installed without its CUDA kernels", rebuild)
        return Obstacle(f"the CUDA extension of jax-rwkv failed to load: {error}", rebuild)
    # Offering XLA a handler from newer headers than its own can take the whole backend down.
    built, installed = module.jaxlib_version(), jaxlib.version.__version__
    if release(installed) < release(built):
        return Obstacle(
            f"the kernels need jaxlib {built} or later, and this is {installed}",
            f"pip install 'jax>={built}' 'jaxlib>={built}', with JAX's CUDA plugin to match",
        )
    return module


@functools.cache
def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _gpu_obstacle(built: list[str]) -> Obstacle | None:
    for capability in _compute_capabilities():
        if capability < _OLDEST_CAPABILITY:
            return Obstacle(
                f"the kernels need sm_{_OLDEST_CAPABILITY} or later, and a GPU here is "
                f"sm_{capability}",
                "if there is a newer one too, choose it with CUDA_VISIBLE_DEVICES",
            )
        if not covers(built, capability):
            return Obstacle(
                f"the kernels were built for the architectures {', '.join(built)}, which do not "
                f"cover this GPU's sm_{capability}",
                f"reinstall jax-rwkv from source with JAX_RWKV_CUDA_ARCHITECTURES={capability}",
            )
    return None


def _driver_obstacle(built: list[str], nvcc_version: str) -> Obstacle | None:
    """JAX for CUDA 12 runs on drivers that the CUDA 13 runtime inside the extension refuses."""
    driver, needed = driver_cuda_version(), release(nvcc_version)[:2]
    if driver is None or driver >= needed:
        return None
    if driver[0] < needed[0]:
        return Obstacle(
            f"the kernels were built with CUDA {needed[0]}, and the driver supports CUDA "
            f"{driver[0]}",
            f"update the driver, or reinstall jax-rwkv from source with CUDA {driver[0]}'s nvcc",
        )
    # Machine code runs on any driver of its major version, but PTX only on one that is as new.
    for capability in _compute_capabilities():
        if not covers(built, capability, with_ptx=False):
            return Obstacle(
                f"this GPU's sm_{capability} runs the kernels from the PTX of CUDA {needed[0]}."
                f"{needed[1]}, and the driver supports CUDA {driver[0]}.{driver[1]}",
                "update the driver, or reinstall jax-rwkv from source with "
                f"JAX_RWKV_CUDA_ARCHITECTURES={capability}",
            )
    return None


def _compute_capabilities() -> list[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # Exporting for CUDA from a host that has no GPU.
        return []
    return [int(device.compute_capability.replace(".", "")) for device in devices]
