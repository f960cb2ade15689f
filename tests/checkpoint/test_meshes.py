"""Loading onto a mesh and saving from one, in one process and in two."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from checkpoint.helpers import tensors_of, write
from jax_rwkv import checkpoint, sharding

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses 8 host devices"),
    pytest.mark.filterwarnings("ignore:.* holds a tuned state"),
]


@pytest.fixture
def adapter(tmp_path):
    shapes = {"blocks.1.ffn.key.lora_A": (2, 64), "blocks.1.ffn.key.lora_B": (96, 2)}
    shapes |= {f"blocks.{layer}.att.time_state": (2, 32, 32) for layer in range(3)}
    rng = np.random.default_rng(0)
    return write({n: rng.random(s, np.float32) for n, s in shapes.items()}, tmp_path / "lora.pth")


def assert_same_files(first, second):
    jax.tree.map(np.testing.assert_array_equal, tensors_of(first), tensors_of(second))


@pytest.mark.parametrize(("kind", "quantize"), [(AxisType.Auto, False), (AxisType.Explicit, True)])
def test_a_model_is_spread_as_it_loads_and_saves_whole(original, adapter, tmp_path, kind, quantize):
    mesh = jax.make_mesh((4, 2), ("fsdp", "model"), (kind, kind))
    options = {"adapter": adapter, "lora_alpha": 3}
    with jax.set_mesh(mesh if kind == AxisType.Explicit else None):
        model = checkpoint.load(original, jnp.float32, quantize, **options, mesh=mesh)
        checkpoint.save(model, tmp_path / "spread.pth")
    nodes = dict(nnx.iter_graph(model))
    for path, expected in sharding.shardings(model, mesh).items():
        assert nodes[path].get_value().sharding == expected, path
    arrays = jax.tree.leaves(model)
    held = sum(x.addressable_shards[0].data.nbytes for x in arrays)
    assert held < 0.4 * sum(x.nbytes for x in arrays)

    checkpoint.save(checkpoint.load(original, jnp.float32, quantize, **options), tmp_path / "a.pth")
    assert_same_files(tmp_path / "spread.pth", tmp_path / "a.pth")


PROCESS = """
import sys
from pathlib import Path
import jax

address, index, source, adapter = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
from jax_rwkv import checkpoint, sharding

mesh = sharding.make_mesh(fsdp=2)
model = checkpoint.load(source, quantize=True, adapter=adapter, lora_alpha=3, mesh=mesh)
checkpoint.save(model, "model.safetensors")
checkpoint.save_adapter(model, "adapter.pth")
print("place:", checkpoint.save_somewhere(model, Path("absent/model.pth"), False, print))
try:
    checkpoint.save(model, "absent/model.pth")
except OSError as error:
    print(error)
"""


def test_two_processes_save_one_file_and_fail_together(original, adapter, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folders, processes = [tmp_path / "0", tmp_path / "1"], []
    for folder in folders:
        folder.mkdir()
        command = [sys.executable, "-c", PROCESS, address, folder.name, original, adapter]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "TMPDIR": str(tmp_path)}
        processes.append(
            subprocess.Popen(
                command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
            )
        )
    try:
        first, second = (process.communicate(timeout=600)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "Cannot save to absent/model.pth" in first.splitlines()[-1]
    assert "Process 0 could not save the model" in second
    assert not os.listdir(folders[1])

    model = checkpoint.load(original, quantize=True, adapter=adapter, lora_alpha=3)
    checkpoint.save(model, tmp_path / "alone.pth")
    assert_same_files(folders[0] / "model.safetensors", tmp_path / "alone.pth")
    assert_same_files(next(tmp_path.glob("jax-rwkv-*/model.pth")), tmp_path / "alone.pth")
    assert_same_files(folders[0] / "adapter.pth", adapter)
