"""scikit-build-core, after one decision: whether to build the CUDA kernels, and with which nvcc.

The environment variable JAX_RWKV_CUDA is 1 to insist on the kernels and 0 to leave them out. Unset,
they are built where there is a C++ compiler and either nvcc or an NVIDIA driver. An nvcc that is
needed and missing comes from NVIDIA's wheels.

JAX_RWKV_CUDA_ARCHITECTURES lists the GPUs to build for, as in "80,90". Unset, it is this machine's
GPUs, or without any, CMakeLists.txt's default.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build as scikit
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = dict[str, str | list[str]]

# A handler built on newer headers than the runtime's fails to register: build on the oldest.
_BINDING_REQUIREMENTS = ["jaxlib==0.10.2", "nanobind>=2.4"]
_NVCC_WHEELS = ["cuda-nvcc", "cuda-crt", "nvvm", "cuda-runtime", "cuda-cccl"]


def _installed_nvcc() -> str | None:
    return os.environ.get("CUDACXX") or shutil.which("nvcc")


def _nvcc() -> str:
    if installed := _installed_nvcc():
        return installed
    for folder in sys.path:
        if (nvcc := Path(folder, "nvidia/cu13/bin/nvcc")).exists():
            return str(nvcc)
    raise FileNotFoundError("jax-rwkv: nvcc is missing. Put it on the PATH, or set CUDACXX to it.")


def _architectures() -> str:
    if chosen := os.environ.get("JAX_RWKV_CUDA_ARCHITECTURES"):
        return chosen
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    found = {line.strip().replace(".", "") for line in lines}
    return ",".join(sorted(sm for sm in found if sm.isdigit() and int(sm) >= 80))


def _reason_to_skip_kernels() -> str | None:
    setting = os.environ.get("JAX_RWKV_CUDA", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAX_RWKV_CUDA must be 0, 1 or unset; got {setting!r}.")
    if setting:
        return "JAX_RWKV_CUDA is 0" if setting == "0" else None
    if sys.platform != "linux":
        return "JAX supports CUDA only on Linux"
    if not (_installed_nvcc() or shutil.which("nvidia-smi")):
        return "there is neither nvcc nor an NVIDIA driver"
    if not (os.environ.get("CXX") or shutil.which("c++")):
        return "there is no C++ compiler"
    return None


def _with_decision(settings: Settings | None) -> Settings:
    if reason := _reason_to_skip_kernels():
        print(f"jax-rwkv: installing as pure JAX, since {reason}.", file=sys.stderr)
        return {"wheel.cmake": "false", "wheel.py-api": "py3", **(settings or {})}
    return {
        "cmake.define.CMAKE_CUDA_COMPILER": _nvcc(),
        "cmake.define.JAX_RWKV_CUDA_ARCHITECTURES": _architectures(),
        **(settings or {}),
    }


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    if _reason_to_skip_kernels():
        return []
    nvcc = [] if _installed_nvcc() else [f"nvidia-{name}==13.0.*" for name in _NVCC_WHEELS]
    return [*scikit.get_requires_for_build_wheel(config_settings), *_BINDING_REQUIREMENTS, *nvcc]


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return scikit.build_wheel(wheel_directory, _with_decision(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = _with_decision(config_settings)
    return scikit.build_editable(wheel_directory, settings, metadata_directory)
