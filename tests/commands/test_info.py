"""`jax-rwkv info`, and what a user is told about an installation that cannot run the kernels."""

import ctypes
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rwkv
from jax_rwkv import _versions
from jax_rwkv._binding import dispatch, extension
from jax_rwkv._commands import _self_check, info
from jax_rwkv.cli import main

UNUSABLE = {
    "no kernels": ({"architectures": []}, "without its CUDA kernels", "JAX_RWKV_CUDA=1"),
    "uncovered GPU": (
        {"architectures": ["80-real", "90-real"], "capability": 120},
        "do not cover this GPU's sm_120",
        "JAX_RWKV_CUDA_ARCHITECTURES=120",
    ),
    "old GPU": (
        {"architectures": ["80"], "capability": 75},
        "need sm_80 or later, and a GPU here is sm_75",
        "CUDA_VISIBLE_DEVICES",
    ),
    "old jaxlib": (
        {"architectures": ["90"], "jaxlib": "0.100.0"},
        f"need jaxlib 0.100.0 or later, and this is {jax.lib.__version__}",
        "'jaxlib>=0.100.0'",
    ),
    "old driver": (
        {"architectures": ["90"], "driver": (12, 8)},
        "built with CUDA 13, and the driver supports CUDA 12",
        "update the driver",
    ),
}


@pytest.fixture
def run(capsys, monkeypatch):
    """Gives the status and the output. `cases` take the place of the self-check's own."""

    def run(cases=None):
        if cases is not None:
            monkeypatch.setattr(_self_check, "cases", lambda: cases)
        return main(["info"]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def gpu(monkeypatch):
    device = types.SimpleNamespace(device_kind="Test GPU", compute_capability="9.0")
    monkeypatch.setattr(dispatch, "default_platform", lambda: "cuda")
    monkeypatch.setattr(info, "jax", types.SimpleNamespace(local_devices=lambda: [device] * 2))


@pytest.mark.usefixtures("kernels_by_default")
def test_every_op_is_listed_and_passes_on_the_kernels(run):
    status, text = run()
    assert status == 0, text
    assert f"jax {jax.__version__}, jaxlib" in text
    assert re.search(r"implementation: +cuda\n.*self-check: +passed", text, re.DOTALL)
    ops = {*jax_rwkv.__all__, *(f"mhc.{name}" for name in jax_rwkv.mhc.__all__)}
    ops -= {"QuantizedMatrix", "quantize", "dequantize", "mhc", "parallel", "export"}
    ops -= {"Implementation", "cross_entropy"}  # Neither has a kernel.
    listed = dict(re.findall(r"^([\w.]+) +(cuda|xla) ", text, re.MULTILINE))
    assert listed == dict.fromkeys(ops, "cuda") | {"mhc.stream_aggregate": "xla"}


def test_a_wrong_value_a_wrong_gradient_and_a_crash_each_fail_the_check(run):
    def crash(x):
        def fail(x):
            raise RuntimeError("no kernel image")

        return jax.pure_callback(fail, x, jax.lax.stop_gradient(x)) * x

    def case(default):
        def op(x, implementation):
            return x if implementation == "reference" else default(x)

        return _self_check.Case(op, (np.arange(4, dtype=np.float32),))

    status, text = run(
        {
            "value": case(lambda x: x + 0.1),
            "gradient": case(jax.lax.stop_gradient),
            "nan": case(lambda x: x * jnp.nan),
            "crash": case(crash),
            "right": case(lambda x: x),
        }
    )
    assert status == 1
    assert "no kernel image" in text
    assert text.endswith("FAILED for value, gradient, nan, crash\n")


@pytest.mark.usefixtures("gpu")
def test_the_build_and_the_devices_are_described(run, install):
    install(["80-real", "90", "120-virtual"])
    _, text = run({})
    assert "sm_80, sm_90, PTX for sm_90 and later, PTX for sm_120 and later; built with" in text
    assert "2 x Test GPU (sm_90)" in text
    assert "for CUDA 13.0" in text
    assert "remedy" not in text


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("setup", "reason", "remedy"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_build_is_explained_and_never_offered_to_xla(
    run, install, monkeypatch, setup, reason, remedy
):
    install(**setup)
    monkeypatch.setattr(extension, "register", lambda platform: pytest.fail("registered"))
    reason, remedy = re.escape(reason), re.escape(remedy)
    assert re.search(f"implementation: xla, since .*{reason}.*\nremedy: .*{remedy}", run({})[1])

    def lower(implementation):
        norm = jax.jit(lambda x: jax_rwkv.mhc.rmsnorm(x, implementation=implementation))
        return norm.trace(np.ones(8, np.float32)).lower(lowering_platforms=("cuda",)).as_text()

    with pytest.warns(RuntimeWarning, match=f"{reason}.*{remedy}"):
        assert "custom_call @jax_rwkv" not in lower(None)
    with pytest.raises(ValueError, match=f"{reason}.*{remedy}"):
        lower("cuda")


@pytest.mark.parametrize(
    ("driver", "remedies"),
    [
        (None, ["none is needed"]),
        ((12, 4), ["unset JAX_PLATFORMS, which is 'cpu'", "'jax[cuda12]'", "JAX_RWKV_CUDA=1"]),
        ((13, 0), ["'jax[cuda13]'"]),
    ],
)
def test_on_a_cpu_the_remedy_depends_on_the_driver(run, install, monkeypatch, driver, remedies):
    install([], driver=driver)
    monkeypatch.setitem(sys.modules, "flax", None)  # The command needs no extra.
    with jax.default_device(jax.devices("cpu")[0]):
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        status, text = run({"rmsnorm": _self_check.cases()["mhc.rmsnorm"]})
    assert status == 0
    assert re.search(r"^rmsnorm +xla ", text, re.MULTILINE)
    assert all(remedy in text for remedy in remedies), text


def test_a_backend_that_cannot_start_is_reported_after_the_versions(run, monkeypatch):
    def refuse():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    monkeypatch.setattr(info, "jax", types.SimpleNamespace(local_devices=refuse))
    status, text = run()
    assert status == 1
    assert re.search("jaxlib.*JAX cannot start: Unable to initialize", text, re.DOTALL)


def test_the_drivers_version_is_read_from_its_library(monkeypatch, tmp_path):
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12080; return 0; }'
    library = tmp_path / "driver.so"
    subprocess.run(
        ["g++", "-shared", "-xc++", "-", "-o", library], input=source, text=True, check=True
    )
    driver = ctypes.CDLL(library)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert extension.driver_cuda_version.__wrapped__() == (12, 8)


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.9.2.dev1")
    with pytest.raises(ImportError, match=r"needs jax 0\.10\.2 or later; this is 0\.9\.2"):
        _versions.require_jax()
