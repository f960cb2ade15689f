"""Sets up the devices for every test: a GPU if JAX has one, and always 8 host devices."""

import gc
import os
import sys
import types
from pathlib import Path

# Several workers share one GPU, and one of them tests tensors that take most of its memory.
# An allocation per buffer is returned at once, and shows compute-sanitizer where the buffer ends.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
os.environ["HF_HUB_OFFLINE"] = "1"

import jax
import pytest
import selection

from jax_rwkv._binding import dispatch, extension

jax.config.update("jax_num_cpu_devices", 8)

QUICK_CPU_COMPILER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def _emulator_targets():
    import emulator  # Builds on first use, which most narrow runs never reach.

    return emulator.targets()


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="every contract test for every op, on XLA as it is",
    )
    parser.addoption(
        "--binding", action="store_true", help="only the tests that show whether a new JAX works"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "sanitize: a few small launches, for compute-sanitizer")
    config.addinivalue_line("markers", "long: takes minutes, so it starts first")
    config.addinivalue_line("markers", "runs_sanitize_cases: so they need no run of their own")
    for marker in selection.MARKERS:
        config.addinivalue_line("markers", marker)
    # Compiling for the CPU is most of the suite's time, and the older emitters are far quicker.
    if jax.__version__.startswith("0.10.") and not config.getoption("--exhaustive"):
        os.environ["XLA_FLAGS"] = f"{QUICK_CPU_COMPILER} {os.environ.get('XLA_FLAGS', '')}"
    choose_kernels()


@pytest.hookimpl(trylast=True)  # After -k and -m.
def pytest_collection_modifyitems(config, items):
    def keep(chosen):
        config.hook.pytest_deselected(items=[item for item in items if not chosen(item)])
        items[:] = filter(chosen, items)

    if not config.getoption("--exhaustive"):
        keep(selection.is_binding if config.getoption("--binding") else selection.is_default)
        if extension.emulator and any(x.get_closest_marker("runs_sanitize_cases") for x in items):
            keep(lambda item: not item.get_closest_marker("sanitize"))
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    """JAX's caches hold millions of objects, and walking them took a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def choose_kernels():
    """Beside a GPU there is no emulator, so that nothing can pass in the kernels' place."""
    if jax.default_backend() == "cpu":
        extension.emulator = extension.Emulator(_emulator_targets)


def pytest_report_header():
    where = "the host emulator" if extension.emulator else jax.devices()[0].device_kind
    return f"jax {jax.__version__}; the CUDA kernels run on {where}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def kernels_by_default(monkeypatch):
    """Makes implementation=None take the kernels: on a GPU it does so already."""
    if extension.emulator is not None:
        monkeypatch.setattr(extension.emulator, "is_default", True)
    jax.clear_caches()  # The choice is made in lowering, which JAX caches.
    yield
    jax.clear_caches()


@pytest.fixture
def install(monkeypatch):
    """Pretends to an installation and a GPU. Programs can then be lowered for it, but not run."""

    def install(architectures, capability=90, jaxlib="0.10.2", driver=(13, 0)):
        module = types.SimpleNamespace(
            architectures=lambda: architectures,
            jaxlib_version=lambda: jaxlib,
            nvcc_version=lambda: "13.0.88",
        )
        monkeypatch.setitem(sys.modules, "jax_rwkv._ffi", module if architectures else None)
        monkeypatch.setattr(extension, "_compute_capabilities", lambda: [capability])
        monkeypatch.setattr(extension, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(extension, "register", lambda platform: None)
        monkeypatch.setattr(extension, "emulator", None)
        monkeypatch.setattr(dispatch, "_warned", set())
        extension.load.cache_clear()
        jax.clear_caches()

    yield install
    extension.load.cache_clear()
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compilation():
    """On a CPU, optimising a tiny model's programs takes far longer than running them does."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def reference_dir():
    """The folder of checkpoints and results from the official runtime."""
    beside_checkout = Path(__file__).resolve().parents[2] / "shared" / "reference"
    folder = Path(os.environ.get("JAX_RWKV_REFERENCE", beside_checkout))
    if not folder.is_dir():
        message = f"no reference data in {folder}; set JAX_RWKV_REFERENCE to its folder"
        if os.environ.get("CI") == "true":
            pytest.fail(message)
        pytest.skip(message)
    return folder
