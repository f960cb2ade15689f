"""`jax-rwkv train` on many devices and in several processes, against one device."""

import contextlib
import io
import math
import os
import re
import signal
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoint.helpers import tensors_of
from flax import nnx
from jax.sharding import AxisType
from samples import cube

from jax_rwkv import checkpoint, sharding, training
from jax_rwkv._commands import train as train_command
from jax_rwkv.cli import main
from jax_rwkv.models import RWKV, Config
from jax_rwkv.training import Job, Output, Trainer, _devices

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses 8 host devices"),
]

STEPS = 6
FLAGS = (
    f"train --data text.txt --layers 1 --width 32 --head-size 16 --steps {STEPS} --batch-size 6 "
    "--sequence-length 8 --implementation reference --checkpoint-every 2"
).split()

# Runs the command once for each argument, and tells each step's loss and each status.
PROCESS = """
import os, signal, sys
from jax_rwkv.cli import main
from jax_rwkv.training import Trainer

step, losses = Trainer.step, []
def telling_step(self, tokens):
    losses.append(float(step(self, tokens)))
    print("exact loss", losses[-1], file=sys.stderr)
    if str(len(losses)) == os.environ["SIGNAL_AFTER"]:
        signal.raise_signal(signal.SIGTERM)
    return losses[-1]
Trainer.step = telling_step
for command in sys.argv[1:]:
    print("status", main(command.split()), file=sys.stderr)
"""


def train_here(folder, flags, *, sample=False):
    """Each step's loss, and what the command printed."""
    step, losses, output = Trainer.step, [], io.StringIO()

    def telling_step(self, tokens):
        losses.append(float(step(self, tokens)))
        return losses[-1]

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(output):
        patch.chdir(folder)
        patch.setattr(Trainer, "step", telling_step)
        if not sample:
            patch.setattr(train_command, "_print_sample", lambda *_: None)
        assert main([*FLAGS, *flags.split()]) == 0
    return losses, output.getvalue()


def train_in_two_processes(folder, *flags, signal_after=("", "")):
    """Each has 4 devices, and the flags of its runs. Returns (output, errors) for each."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    environment = {name: x for name, x in os.environ.items() if "_proxy" not in name.lower()} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for index, (first, *later) in enumerate(flags):
            joining = f"--coordinator {address} --processes 2 --process-id {index} {first}"
            commands = [" ".join([*FLAGS, own]) for own in (joining, *later)]
            process = subprocess.Popen(
                [sys.executable, "-c", PROCESS, *commands],
                cwd=folder,
                env=environment | {"SIGNAL_AFTER": signal_after[index]},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [process.communicate(timeout=300) for process in processes]


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss: +(\S+)", output)]


def assert_same_model(path, expected):
    actual, expected = tensors_of(path), tensors_of(expected)
    assert actual.keys() == expected.keys()
    difference, size = (
        math.hypot(*(np.linalg.norm(x - scale * actual[name]) for name, x in expected.items()))
        for scale in (1, 0)
    )
    assert difference < 1e-3 * size


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(200)))
    return tmp_path


def test_one_device_eight_devices_and_two_processes_learn_the_same(folder, capsys):
    """One test, since each part needs the run on one device, which takes a while to compile."""
    expected, output = train_here(folder, "--devices 1 --out one.pth")
    held_out = held_out_losses(output)
    assert held_out[1] < held_out[0] - 0.5

    losses, output = train_here(folder, "--out eight.pth", sample=True)
    assert re.search("device: +8 x cpu, parameters replicated.*sample:", output, re.DOTALL)
    assert "--batch-size 6 does not divide among 8 devices; 8 would" in capsys.readouterr().err
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    np.testing.assert_allclose(held_out_losses(output), held_out, rtol=1e-4)
    assert_same_model(folder / "eight.pth", folder / "one.pth")

    # The second process makes two mistakes. Then only it gets a signal; both stop, and one saves.
    flags = "--mesh data=2,fsdp=2,model=2 --accumulate 2 --checkpoints run --out two.pth"
    first, second = train_in_two_processes(
        folder, ["", "", flags], ["--data absent.txt", "--seed 1", flags], signal_after=("", "3")
    )
    assert "Process 1 failed" in first[1]
    assert "absent.txt: there is no such file" in second[1]
    for _, errors in (first, second):
        assert re.findall(r"status (\d+)", errors) == ["1", "1", str(128 + signal.SIGTERM)], errors
        assert "The processes differ in their --seed" in errors
        losses = [float(loss) for loss in re.findall(r"exact loss (\S+)", errors)]
        np.testing.assert_allclose(losses, expected[:3], rtol=1e-4)
    assert "8 x cpu in 2 processes, parameters sharded" in first[0]
    np.testing.assert_allclose(held_out_losses(first[0]), held_out[:1], rtol=1e-4)
    assert "loss" not in second[0]
    assert [path.name for path in folder.glob("two*")] == ["two-step3.pth"]

    losses, output = train_here(folder, "--devices 1 --checkpoints run --out two.pth")
    np.testing.assert_allclose(losses, expected[3:], rtol=1e-4)
    assert_same_model(folder / "two.pth", folder / "one.pth")

    # Nothing is left to learn: this only takes one device's checkpoint onto 8.
    flags = "--shard-parameters --checkpoints run --out again.pth"
    assert train_here(folder, flags)[0] == []
    assert (folder / "again.pth").read_bytes() == (folder / "two.pth").read_bytes()


def test_sharded_training_on_the_kernels_moves_parameters_and_no_activations():
    config = Config(version=7, vocab_size=64, num_layers=1, width=32, head_size=32)
    model = RWKV(config, implementation="cuda", rngs=nnx.Rngs(0))
    trainer = Trainer(model, training.optimizer(1e-3), mesh=sharding.make_mesh(fsdp=8))
    arrays = jax.tree.leaves(trainer.learned)
    assert sum(x.addressable_data(0).nbytes for x in arrays) < sum(x.nbytes for x in arrays) / 6

    text = trainer.compile(np.ones((24, 20), np.int32)).as_text()
    for kernel in ("wkv7", "block_mix", "block_gates", "block_output"):
        assert f'target="jax_rwkv_{kernel}_backward"' in text
    assert not re.search("all-to-all|collective-permute", text)
    moved = "".join(re.findall(r"= (.*?) (?:all-gather|all-reduce|reduce-scatter)\S*\(", text))
    shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", moved)}
    # The low-rank paths' first matrices are joined for use: once, and twice with the norm's bias.
    rank = config.decay_rank + config.rate_rank + config.gate_rank
    joined = {(32, rank), (32, 2 * rank), (rank,)}
    sizes = {math.prod(shape) for shape in shapes if tuple(sorted(shape)) not in joined}
    assert sizes
    assert sizes <= {x.size for x in arrays}


@pytest.mark.parametrize("remat", [False, True])
def test_no_device_keeps_every_blocks_gathered_matrices(remat):
    """With few tokens, what a step needs beside its arguments is mostly weights."""
    config = Config(version=4, vocab_size=8, num_layers=8, width=64)
    options = {"param_dtype": jnp.float32, "implementation": "reference"}
    model = checkpoint.abstract_model(config, options | {"scan_layers": True, "remat": remat})
    size = sum(4 * x.size for x in jax.tree.leaves(model))
    trainer = Trainer(model, optax.sgd(0.1), mesh=sharding.make_mesh(fsdp=8))
    plan = trainer.compile(np.ones((8, 3), np.int32)).memory_analysis()
    assert plan.temp_size_in_bytes < 0.8 * size


def test_8_bit_lora_on_a_mesh_has_one_devices_losses(reference_dir):
    tokens, losses = np.random.default_rng(0).integers(256, size=(4, 9)), []
    for mesh in (None, cube(AxisType.Explicit)):
        path = reference_dir / "checkpoints/random-v4.pth"
        model = checkpoint.load(path, jnp.float32, True, implementation="xla", mesh=mesh)
        model.scan_layers = True
        trainer = Trainer(model, optax.sgd(1.0), training.add_lora(model, 2, rngs=nnx.Rngs(0)))
        losses.append([float(trainer.step(tokens)) for _ in range(3)])
    assert losses[0][2] < losses[0][0] - 0.1
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize(
    ("environment", "expected", "warns"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,3,6"}, [0, 1, 2], False),
        ({"SLURM_GPUS_ON_NODE": "2"}, [0, 1], False),
        ({}, None, True),
        ({"JAX_LOCAL_DEVICE_IDS": "1"}, None, False),
        ({"SLURM_NTASKS": "8", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None, False),
    ],
)
def test_a_slurm_task_alone_on_its_node_takes_all_its_gpus(
    monkeypatch, environment, expected, warns
):
    calls, warnings = [], []
    two_nodes = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    monkeypatch.setattr(os, "environ", two_nodes | environment)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: calls.append(given))
    _devices.connect(Job(distributed=True), Output(warn=warnings.append))
    assert (calls[0]["local_device_ids"], bool(warnings)) == (expected, warns)
