"""Builds the real kernel and handler sources for the host, so that tests run them without a GPU."""

import ctypes
import fcntl
import functools
import hashlib
import itertools
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FFI = ROOT / "ffi"
CACHE = ROOT / "build" / "emulator"
RUNTIME = [HERE / "runtime.cc", HERE / "instructions.cc", HERE / "hopper.cc"]

# The twins come first on the include path, which is all that swaps them in.
FLAGS = [
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none"),
    *("-march=native", "-ffp-contract=off"),  # Quicker, with the same roundings everywhere.
    *("-Wall", "-Wno-unknown-pragmas", f"-I{HERE / 'include'}", f"-I{FFI}"),
]
# Fibres hide their stacks from AddressSanitizer; it still guards every buffer and shared memory.
ADDRESS_SANITIZER = ["-g1", "-fsanitize=address", "--param=asan-stack=0"]


def _flags_for(source, flags):
    if source.parent.name == "handlers":  # They touch no buffer, so all builds share them.
        return ["-O0", "-isystem", jax.ffi.include_dir(), "-include", "no_stream.h"]
    return [*flags, "-O3" if source in RUNTIME else "-O1"]


def _path_for(*recipe):
    """A file for each way to make one. A new twin would hide a header that the last build read."""
    twins = sorted((HERE / "include").rglob("*"))
    return CACHE / hashlib.sha256(repr((recipe, twins)).encode()).hexdigest()[:16]


def _is_current(product, inputs):
    try:
        return product.stat().st_mtime_ns >= max(path.stat().st_mtime_ns for path in inputs)
    except FileNotFoundError:
        return False


def _make(product, *arguments):
    unfinished = product.with_suffix(".unfinished")
    unfinished.touch()
    start = unfinished.stat().st_mtime_ns  # An edit during the compilation must outdate it.
    subprocess.run(["g++", *map(str, arguments), "-o", unfinished], check=True, cwd=ROOT)
    os.utime(unfinished, ns=(start, start))
    unfinished.rename(product)


def _compile(source, flags):
    arguments = [*FLAGS, *_flags_for(source, flags), "-x", "c++", "-c", source]
    product = _path_for(arguments, jax.__version__).with_suffix(".o")
    rule = product.with_suffix(".d")  # "object: source headers...", as for make.
    inputs = shlex.split(rule.read_text().replace("\\\n", " "))[1:] if rule.exists() else []
    if not (inputs and _is_current(product, [ROOT / path for path in inputs])):
        product.unlink(missing_ok=True)
        _make(product, *arguments, "-MMD", "-MT", "object", "-MF", rule)
    return product


def build(sources, *flags):
    """Links `sources` with the runtime, compiling those whose files changed; gives the result."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:  # Test workers start together.
        fcntl.flock(lock, fcntl.LOCK_EX)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(_compile, [*sources, *RUNTIME], itertools.repeat(flags)))
        product = _path_for(flags, objects)
        if not _is_current(product, objects):
            _make(product, *flags, *objects)
    return product


def library(*, sanitized=False):
    sources = [*sorted(FFI.glob("kernels/*/*.cu")), *sorted(FFI.glob("handlers/*.cc"))]
    return build([*sources, HERE / "exports.cc"], "-shared", *ADDRESS_SANITIZER * sanitized)


class _Target(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("handler", ctypes.CFUNCTYPE(None)))


@functools.cache
def targets():
    """What `jax_rwkv._ffi.targets()` gives, but for the CPU platform."""
    sanitized = "libasan" in os.environ.get("LD_PRELOAD", "")
    built_elsewhere = os.environ.get("JAX_RWKV_EMULATOR")  # Against another jaxlib's headers.
    get = ctypes.CDLL(built_elsewhere or library(sanitized=sanitized)).emulated_target
    get.restype = ctypes.POINTER(_Target)
    found = (pointer.contents for pointer in itertools.takewhile(bool, map(get, itertools.count())))
    return {target.name.decode(): jax.ffi.pycapsule(target.handler) for target in found}
