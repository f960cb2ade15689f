"""Generation with the weights in 8 bits, on a mesh, or on a device that is not the default."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from generation.helpers import GREEDY, assert_greedy, drain, run
from jax_rwkv import checkpoint, sharding
from jax_rwkv.generation import Engine, Session, rollout, score

pytestmark = pytest.mark.usefixtures("quick_compilation")

FEW_PROGRAMS = {"slots": 2, "batch_sizes": [], "piece_shapes": [(2, 1)]}


def test_8_bit_weights(reference_dir):
    model = checkpoint.load(reference_dir / "checkpoints" / "random-v4.pth", jnp.float32, True)
    assert_greedy(model, [1, 2], run(Engine(model, **FEW_PROGRAMS), [1, 2], 20, GREEDY).tokens)


@pytest.mark.parametrize(
    ("name", "kind"), [("random-v7", AxisType.Auto), ("random-v4", AxisType.Explicit)]
)
def test_a_model_on_a_mesh(reference_dir, compilations, name, kind):
    devices = jax.devices("cpu")[4:]
    mesh = jax.make_mesh((2, 2), ("fsdp", "model"), (kind,) * 2, devices=devices)
    model = checkpoint.load(reference_dir / "checkpoints" / f"{name}.pth", jnp.float32)
    sharding.place(model, mesh)
    expected = np.load(reference_dir / f"{name}.npz")
    prompt, greedy = expected["tokens"].tolist(), expected["greedy"].tolist()
    compilations.clear()
    engine = Engine(model, **FEW_PROGRAMS)
    kept = run(engine, prompt, 4, GREEDY, keep_state=True)
    with jax.set_mesh(mesh):
        requests = [
            engine.submit(prompt + greedy[:5], 4, GREEDY),
            engine.submit(greedy[4:5], 4, GREEDY, state=kept.state),
        ]
        drain(engine)
    assert [r.tokens for r in (kept, *requests)] == [greedy[:4], greedy[5:9], greedy[5:9]]
    assert compilations.count("jit(read)") == 1 >= compilations.count("jit(draw_into)")
    assert kept.state[0].wkv.sharding.mesh == mesh
    if kind == AxisType.Explicit:
        with jax.set_mesh(mesh):
            session = Session(model, kept.state, prefill_size=1)
            assert session.generate([greedy[4:5]], 2, GREEDY) == [greedy[5:7]]
            assert list(session.stream([[]], 1, GREEDY)) == [greedy[7:8]]
            assert score(model, [prompt], [greedy], batch_size=1, piece_size=16)[1].all()
            rows = jax.device_put(np.array([greedy[4:5]] * 2), jax.P("fsdp"))
            continued = jax.jit(
                lambda m, x, s: rollout(m, x, 2, jax.random.key(0), GREEDY, state=s)
            )
            assert continued(model, rows, kept.state).tokens.tolist() == [greedy[5:7]] * 2


def test_an_engine_stays_on_its_models_device(case):
    device = jax.devices("cpu")[1]
    model = jax.device_put(nnx.clone(case.model), device)
    request = run(Engine(model, **FEW_PROGRAMS), case.prompt, 3, GREEDY, keep_state=True)
    assert (request.tokens, request.state[0].wkv.devices()) == (case.greedy[:3], {device})
