"""The emulator is held against real instructions, and runs the kernels under AddressSanitizer."""

import os
import re
import subprocess
import sys
from pathlib import Path

import emulator
import jax
import numpy as np
import pytest

PROBE = emulator.HERE / "probe.cu"


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_probe(program):
    exact, approximate = output_of(program).splitlines()
    return exact.split(), np.array(approximate.split(), float)


# PTX for sm_80 runs on every supported card, and has its own form of stmatrix.
@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["native", "compute_80"])
def test_each_twin_matches_its_cuda_instruction(architecture, tmp_path):
    program = tmp_path / "probe"
    output_of("nvcc", f"-arch={architecture}", f"-I{emulator.FFI}", PROBE, "-o", program)
    real, twin = read_probe(program), read_probe(emulator.build([PROBE]))
    assert twin[0] == real[0]
    np.testing.assert_allclose(twin[1], real[1], rtol=4e-7)


def test_the_probe_takes_every_branch_on_the_architecture():
    """Without a GPU, nothing else is compiled for sm_90."""
    ptx = emulator.FFI / "kernels/common/ptx.cuh"
    sources = [path for path in emulator.FFI.rglob("*") if path.is_file()]
    assert [path for path in sources if "__CUDA_ARCH__" in path.read_text()] == [ptx]
    for function in ptx.read_text().split("__device__")[1:]:
        if "__CUDA_ARCH__" in function:
            name = re.search(r"(\w+)\(", function)[1]
            assert f"ptx::{name}" in PROBE.read_text(), f"probe.cu must call {name}"


def test_a_build_repeats_only_what_a_change_reaches(tmp_path, monkeypatch):
    monkeypatch.setattr(emulator, "CACHE", tmp_path / "objects")
    monkeypatch.setattr(emulator, "RUNTIME", [])
    header, main, other = (tmp_path / name for name in ("a header.h", "main.cc", "other.cc"))
    main.write_text('#include "a header.h"\nint base();\nint main() { return base() + kMore; }')
    other.write_text("int base() { return 10; }")

    def status_with(more):
        header.write_text(f"constexpr int kMore = {more};")
        status = subprocess.run([emulator.build([main, other])]).returncode
        return status, {(path, path.stat().st_mtime_ns) for path in emulator.CACHE.glob("*.o")}

    (first, before), (second, after) = status_with(1), status_with(2)
    assert (first, second) == (11, 12)
    assert len(before & after) == 1


@pytest.mark.long
@pytest.mark.runs_sanitize_cases
def test_no_access_strays_under_address_sanitizer():
    if jax.default_backend() != "cpu":
        pytest.skip("compute-sanitizer does this on a GPU")
    runtimes = [
        output_of("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(path.strip() for path in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",
    }
    files = Path(__file__).parent.rglob("test_*.py")  # Importing the others would be slow here.
    marked = sorted(path for path in files if re.search(r"mark\.sanitize", path.read_text()))
    command = [sys.executable, "-m", "pytest", "-qs", "-m", "sanitize", *marked]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
