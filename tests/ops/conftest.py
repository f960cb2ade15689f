import cases
import jax
import pytest

from jax_rwkv.ops.recurrence import chunk_loop


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True)
def _chunks_at_any_size(monkeypatch):
    """The sizes that keep these tests quick would send "xla" through the token scan on a CPU."""
    monkeypatch.setattr(chunk_loop, "_is_tiny", lambda x: False)


@pytest.fixture(params=["cuda", "xla", "reference"])
def implementation(request):
    """Only the kernels use a GPU: compiling the others for it would take most of a run."""
    with jax.default_device(None if request.param == "cuda" else jax.devices("cpu")[0]):
        yield request.param


@pytest.fixture(params=cases.OPS, ids=lambda op: op.name)
def op(request):
    return request.param


@pytest.fixture(params=cases.EVERY_FUNCTION, ids=lambda op: op.name)
def any_op(request):
    """As `op`, with the parts of the fused mHC ops too."""
    return request.param


@pytest.fixture(params=cases.RECURRENCES, ids=lambda op: op.name)
def recurrence(request):
    return request.param


@pytest.fixture(params=cases.POOLED, ids=lambda op: op.name)
def pooled(request):
    return request.param
