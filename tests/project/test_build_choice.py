"""An install builds the kernels only where it can, and fetches nvcc only where it must."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def backend(monkeypatch, tmp_path):
    root = Path(__file__).parents[2]
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(root / "build_backend")
    for name in ("JAX_RWKV_CUDA", "JAX_RWKV_CUDA_ARCHITECTURES", "CUDACXX", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return importlib.import_module("choose_build")


def provide(folder, *programs):
    for name in programs:
        (folder / name).write_text("#!/bin/sh\necho 8.6; echo 7.5; echo 8.6\n")
        (folder / name).chmod(0o755)


@pytest.mark.parametrize("programs", [(), ("c++",), ("nvcc", "nvidia-smi")])
def test_without_a_compiler_the_wheel_is_pure(backend, tmp_path, programs):
    provide(tmp_path, *programs)
    assert backend.get_requires_for_build_wheel() == []
    assert backend.build_wheel(str(tmp_path)).endswith("-py3-none-any.whl")


@pytest.mark.parametrize(("program", "fetched"), [("nvidia-smi", True), ("nvcc", False)])
def test_nvcc_is_fetched_for_a_gpu_without_one(backend, tmp_path, program, fetched):
    provide(tmp_path, "c++", program)
    requirements = backend.get_requires_for_build_wheel()
    assert "jaxlib==0.10.2" in requirements
    assert ("nvidia-cuda-nvcc==13.0.*" in requirements) == fetched


def test_the_architectures_are_the_supported_gpus_or_the_setting(backend, tmp_path, monkeypatch):
    provide(tmp_path, "nvidia-smi")
    assert backend._architectures() == "86"
    monkeypatch.setenv("JAX_RWKV_CUDA_ARCHITECTURES", "80,90")
    assert backend._architectures() == "80,90"


def test_a_bad_setting_is_named(backend, monkeypatch):
    monkeypatch.setenv("JAX_RWKV_CUDA", "yes")
    with pytest.raises(ValueError, match="JAX_RWKV_CUDA must be 0, 1 or unset; got 'yes'"):
        backend.get_requires_for_build_wheel()
