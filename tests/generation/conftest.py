import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rwkv import checkpoint


@pytest.fixture(scope="session")
def case(reference_dir):
    """The model that compiles fastest, and what the official runtime gave for one prompt."""
    model = checkpoint.load(reference_dir / "checkpoints" / "random-v4.pth", jnp.float32)
    expected = np.load(reference_dir / "random-v4.npz")
    prompt, greedy = expected["tokens"].tolist(), expected["greedy"].tolist()
    return types.SimpleNamespace(model=model, prompt=prompt, greedy=greedy, expected=expected)


@pytest.fixture
def compilations():
    """The names of the programs that are compiled, or fetched from JAX's cache on disk."""
    names = []

    def record(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
